"""What holds for every kind of page."""

import os
import subprocess
import sys

import pytest
from browsers import FITS_THE_WINDOW

LIGHT = ["rgb(255, 255, 255)", "rgb(89, 99, 110)"]
DARK = ["rgb(15, 19, 24)", "rgb(154, 165, 177)"]
COLOURS = "text => [getComputedStyle(document.body).backgroundColor, getComputedStyle(text).fill]"


@pytest.mark.parametrize("name", ["failing", "explained", "aligned", "sick", "trained"])
def test_dark_mode_reaches_the_charts_in_a_narrow_window(visit, page, name):
    tab = visit(page(name), dark=True, width=360)

    assert tab.one("figure svg text:not(.pin *)", COLOURS) == DARK
    assert tab.run(FITS_THE_WINDOW)


def test_a_page_is_light_by_default_and_may_fetch_nothing(visit, page):
    tab = visit(page("digests"))

    assert tab.one("figure svg text", COLOURS) == LIGHT
    tab.expected.add("data:,probe")
    assert tab.run("() => fetch('data:,probe').then(() => 'sent', () => 'refused')") == "refused"


PROGRAM = f"{sys.executable} script.py"


@pytest.mark.parametrize(
    ("words", "written"),
    [
        (["diff", "run0", "run1", "--json", "--html", "out"], "out"),
        (["diff", "run0", "run1", "--markdown", "--save-alignment", "out"], "out"),
        (["explain", "--html", "out", PROGRAM, PROGRAM], "out"),
        (["health", "--json", "--html", "out", PROGRAM], "out"),
        (["precision", "-o", "out", PROGRAM], "out/*/rank-0"),
        (["check", "-o", "out", "script.py"], "out/second/rank-0"),
        (["across", "-o", "out", "step.py:step", *["--env", sys.prefix] * 2], "out/second/rank-0"),
        (["report", "run0", "-o", "out.html"], "out.html"),
    ],
    ids=lambda words: words[0] if isinstance(words, list) else "",
)
def test_files_are_written_though_the_pipe_has_closed(logged, script, tmp_path, words, written):
    logged(1.0), logged(2.0)
    script("import samerun; samerun.log('x', 1.0)")
    script("def step() -> float:\n    return 1.0", "step.py")
    reader, writer = os.pipe()
    os.close(reader)

    with open(writer) as closed:
        command = [sys.executable, "-m", "samerun", *words]
        done = subprocess.run(command, cwd=tmp_path, stdout=closed, stderr=closed, timeout=600)

    assert done.returncode == (0 if words[0] == "report" else 2)
    assert list(tmp_path.glob(written))
    if "--html" in words:
        assert (tmp_path / written).read_text().rstrip().endswith("</html>")
