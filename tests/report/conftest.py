import os
from functools import cache

import pytest

NAMES = ["chromium", "firefox"]
_running = {}


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """The browsers last while tests of pages follow each other."""
    if nextitem is None or "tests/report" not in nextitem.path.as_posix():
        while _running:
            _running.popitem()[1].close()


# With xdist, one worker gets them all, so that each browser starts once.
@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.xdist_group("pages")) for n in NAMES])
def visit(request):
    """Open a file in each browser. The test fails if the page complains, opens a dialog or asks
    for anything."""
    import browsers

    name = request.param
    if browsers.programs(name) is None:
        needed = os.environ.get("CI") and name == "chromium"
        (pytest.fail if needed else pytest.skip)(f"{name} is missing: run make browser")

    def open_file(path, fragment="", dark=False, **size):
        if (name, dark) not in _running:
            _running[name, dark] = browsers.Browser(name, dark)
        return _running[name, dark].open(path, fragment, **size)

    yield open_file
    assert [event for browser in _running.values() for event in browser.take_trouble()] == []


@pytest.fixture(scope="session")
def page(tmp_path_factory):
    """Return the file of a page in `sample_pages`, which is made when it is first asked for."""
    import sample_pages

    return cache(lambda name: sample_pages.write(name, tmp_path_factory.mktemp(name)))
