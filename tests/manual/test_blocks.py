import os
import sys

import pytest
from manual.blocks import matches, run_page


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("a\nb\n", "a\nb\n", True),
        ("a\n", "a\nb\n", False),
        ("b\n", "a\nb\n", False),
        ("", "a\n", False),
        ("a\n  ...\nd\n", "a\nb\nc\nd\n", True),
        ("a\n...\n", "a\n", True),
        ("...\nb\n...\na\n", "a\nb\n", False),
        ("a ... d\n", "a b c d\n", True),
        ("a ... d\n", "a b\nc d\n", False),
        ("0.707 times\n", "0.71 times\n", True),
        ("0.707 times\n", "0.75 times\n", False),
        ("is 0.5\n", "is -0.5\n", False),
        ("error 1.2e-7\n", "error 9e-8\n", True),
        ("error 1.2e-7\n", "error 1.2e-3\n", False),
        ("step 1317\n", "step 1318\n", False),
    ],
)
def test_what_is_shown_is_held_against_what_is_printed(shown, printed, expected):
    assert matches(shown, printed) == expected


@pytest.mark.parametrize(
    ("page", "passes"),
    [
        ("```sh\ntrue\n```", True),
        ("```sh\nfalse | cat\ntrue\n```", False),
        ("<!-- not run: needs a GPU -->\n```sh\nfalse\n```", True),
        ("```console\n$ echo no; false\nno\n```", True),
        ("```console\n$ echo no; false\n...\n```", False),
        ("```console\n$ echo no\nyes\n```", False),
        ("```python\nassert False\n```", False),
        ("```python\nprint(1)\n```\n\n```text\n1\n```", True),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", False),
        ("```python\n# a.py\nprint(1)\n```\n```console\n$ python a.py\n1\n```", True),
    ],
)
def test_a_wrong_page_fails(page, passes, script, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    arguments = script(page + "\n", "page.md"), tmp_path, {**os.environ, "PATH": path}

    if passes:
        run_page(*arguments)
    else:
        with pytest.raises(AssertionError, match=r"page\.md:1"):
            run_page(*arguments)
