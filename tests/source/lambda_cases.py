"""Hard cases for finding a lambda's source. Run by each Python, with nothing else installed."""

import importlib
import linecache
import pathlib
import sys
import tempfile

from samerun.source.functions import NoSourceError, find_source

MODULE = """\
import math
one, two = lambda x: x + 1, lambda x: x + 2
constants = [lambda: 1, lambda: 2, lambda: None, lambda: "é"]
nested = lambda a: lambda b: (lambda: a + b)
multi = (lambda x,
                y=2: (x +   # why
    math.sqrt(y)))
def takes(f=lambda v: -v, *, g=lambda v: +v): return f, g
größe = {"日本": lambda ä: ä * "ü", "b": lambda ä: ä * "ö"}
made = [lambda x, n=n: x * n for n in range(2)]
by_default = (lambda x=1: 0, lambda x=2: 0)
class Holder:
    key = staticmethod(lambda item: item[0])
"""


def text(function):
    try:
        return find_source(function).text
    except NoSourceError as error:
        return f"<{error}>"


def check(folder):
    path = pathlib.Path(folder, "lambdas.py")
    path.write_text(MODULE, encoding="utf-8")
    sys.path.insert(0, folder)
    m = importlib.import_module("lambdas")
    expected = [
        (m.one, "lambda x: x + 1"),
        (m.two, "lambda x: x + 2"),
        *zip(m.constants, ["lambda: 1", "lambda: 2", "lambda: None", 'lambda: "é"'], strict=True),
        (m.nested, "lambda a: lambda b: (lambda: a + b)"),
        (m.nested(1), "lambda b: (lambda: a + b)"),
        (m.nested(1)(2), "lambda: a + b"),
        (m.multi, "lambda x,\n                y=2: (x +   # why\n    math.sqrt(y))"),
        *zip(m.takes(), ["lambda v: -v", "lambda v: +v"], strict=True),
        (m.größe["日本"], 'lambda ä: ä * "ü"'),
        (m.größe["b"], 'lambda ä: ä * "ö"'),
        (m.made[1], "lambda x, n=n: x * n"),
        *zip(m.by_default, ["lambda x=1: 0", "lambda x=2: 0"], strict=True),
        (m.Holder.key, "lambda item: item[0]"),
        (eval("lambda: 0"), "<its source is not available>"),
    ]
    for function, source in expected:
        assert text(function) == source, (text(function), source)

    edited = "<its file has been edited since it was imported>"
    for function, before, after in [
        (m.two, "x + 2", "x + 3"),
        (m.multi, "y=2", "y=3"),
        (m.one, "one,", "("),
    ]:
        path.write_text(MODULE.replace(before, after), encoding="utf-8")
        linecache.clearcache()
        assert text(function) == edited, text(function)
    return len(expected) + 3


with tempfile.TemporaryDirectory() as folder:
    print(check(folder), "passed")
