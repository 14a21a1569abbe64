import re
import shlex
import sys
from pathlib import Path

import pytest

import samerun

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def examples(page):
    """Return a page's Python blocks. One that is marked `python fragment` does not stand alone."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
@pytest.mark.framework
def test_the_examples_run(page, script, python):
    done = python(script("\n".join(examples(page))))

    assert done.returncode == 0, done.stderr


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)

    for name in samerun.__all__:
        assert getattr(samerun, name).__doc__
        assert re.search(rf"[`.@]{name}\b", manual), name


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.framework
def test_the_readme_opens_with_the_demo(monkeypatch):
    command, *shown, _ = re.findall(r"```console\n(.*?)```", PAGES[0].read_text(), re.S)[
        0
    ].splitlines()
    *start, old, new = shlex.split(command)
    monkeypatch.chdir(ROOT)

    result = samerun.explain(*([sys.executable, *one.split()[1:]] for one in (old, new)))

    assert start == ["$", "samerun", "explain"]
    assert str(result).splitlines()[: len(shown)] == shown
    assert all(one.removeprefix("python") in (ROOT / "Makefile").read_text() for one in (old, new))
