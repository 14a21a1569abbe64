import os
import shutil

import pytest

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (path := next(found, None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is missing")
    with sync_playwright() as playwright:
        yield (started := playwright.chromium.launch(executable_path=path, args=QUIET))
        started.close()


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if the page complains, opens a dialog or asks for anything."""
    trouble, pages = [], []

    def open_file(path, **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(30_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        own = (path.as_uri(), "data:")
        page.on("request", lambda r: r.url.startswith(own) or trouble.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    for page in pages:
        page.close()
    assert trouble == []
