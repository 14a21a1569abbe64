import linecache
import subprocess
from pathlib import Path

import pytest
from pythons import find_python

import samerun
from samerun.source.functions import find_source, tree_hash


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_hard_lambdas(version):
    done = subprocess.run(
        [find_python(version), "-B", Path(__file__).with_name("lambda_cases.py")],
        env={"PYTHONPATH": str(Path(samerun.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )

    assert done.stdout == "22 passed\n", done.stderr


def cell(text):
    """Run text as a notebook would, and return its `f`."""
    name, namespace = f"<cell {hash(text)}>", {}
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), namespace)
    return namespace["f"]


def test_comments_and_docstrings_are_not_code():
    texts = [
        "def f(x):\n  return x+1\n",
        'def f(x):\n    "Doc."\n    return (x + 1)  # why\n',
        "def f(x):\n  return x+2\n",
    ]

    plain, commented, other = (tree_hash(find_source(cell(text)).node) for text in texts)

    assert plain == commented != other
