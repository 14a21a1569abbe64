import linecache
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml
from pythons import find_python

import samerun
from samerun import BuildError, component

RICH = r'''
    from __future__ import annotations
    import collections, contextlib, dataclasses, enum, functools, logging, pathlib, re
    import xml.etree.ElementTree
    from math import sqrt as root
    from typing import ClassVar, Generic, NamedTuple, TypeVar
    import helpers, samerun
    from pkg.inner import shift as moved

    UNUSED = "never shipped"
    T = TypeVar("T")
    LOG, PATTERN, HOME = logging.getLogger("x"), re.compile(r"\d+"), pathlib.Path("a/b")
    REGISTRY, SIZES = {}, [1]
    ALIAS = SIZES
    SIZES.append(float("inf"))
    Pair = collections.namedtuple("Pair", "a b", defaults=[5])
    TEXT = """first $$ $(HOME) {{ x }}<space>
        second é \\ \t"""

    def register(function):
        REGISTRY[function.__name__] = function
        return function

    def twice(
        factor,
    ):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(*args):
                return factor * function(*args)
            return wrapper
        return decorate

    @register
    def one(): return 1

    @twice(
        factor=2,
    )
    @functools.lru_cache(maxsize=SIZES[0])
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

    @contextlib.contextmanager
    def managed(): yield "inside"

    class Mode(enum.Enum):
        FAST = "fast"

    class Base(Generic[T]):
        limit = 1
        def size(self): return self.limit

    @dataclasses.dataclass(frozen=True)
    class Config(Base[int]):
        count: ClassVar[int] = 0
        rate: float | None = 0.5
        mode: Mode = Mode.FAST
        def size(self): return super().size() + DEFAULT.rate

    Base.limit = 7
    DEFAULT = Config(2.0)
    steps = [lambda x, n=n: x + n for n in range(2)]
    cached = functools.cache(one)

    def counter():
        total = 0
        def add(n):
            nonlocal total
            total += n
        return add, lambda: total
    add, read = counter()

    @samerun.component
    def other(x: int) -> int: return -x

    @samerun.component
    def f(x: int | None = None) -> str:
        from helpers import late
        import pkg.inner
        samerun.log("x", x)
        LOG.debug("called")
        add(3)
        with managed() as word:
            raw = f"""{{{word}}} $$
  keep"""
        return ascii([
            helpers.scale(2), moved(1), pkg.inner.shift(2), late(), root(4), fib(4), raw, TEXT,
            REGISTRY["one"](), Config().size(), Config(), Pair(1), ALIAS is SIZES, SIZES, read(),
            [step(1) for step in steps], PATTERN.findall("a1"), HOME.name, cached(), other(1),
            xml.etree.ElementTree.fromstring("<a/>").tag, defined_later(),
        ])

    def defined_later(): return "later"
'''.replace("\n  keep", "\n      keep").replace("<space>", " ")
OTHERS = {
    "helpers": (
        "SCALE = 3\ndef scale(x): return SCALE * x\ndef late(): return SCALE\ndef spare(): pass\n"
    ),
    "pkg__inner": "from .values import SCALE\ndef shift(x): return x + SCALE\n",
    "pkg__values": "SCALE = 100\n",
}


def program(made):
    return yaml.safe_load(made.to_yaml())["implementation"]["container"]["command"][-1]


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_the_program_holds_what_is_reached_and_runs_on_a_bare_python(modules, tmp_path, version):
    user = modules(RICH, **OTHERS)
    text, result = program(user.f), tmp_path / "new" / "result"

    done = subprocess.run(
        [find_python(version), "-I", "-c", text, "----output-paths", result],
        cwd="/",
        capture_output=True,
    )

    assert done.stderr == b""
    assert text == program(user.f)
    assert result.read_text() == user.f.run() == user.f()
    assert "def scale(x): return SCALE * x" in text
    for absent in ("never shipped", "spare", "$$", "$(", "{{", str(tmp_path)):
        assert absent not in text


def test_closures_local_classes_and_lambdas():
    offset = np.float32([1, 2])

    class Adder:
        def __call__(self, x):
            return x + float(offset.sum())

    def f(x: int) -> float:
        return Adder()(x) if x else f(1) * 2

    assert component(f).run(0) == 8
    assert component(lambda x: x).run(1) is None
    assert f"numpy=={np.__version__}" in component(f).to_yaml()


def test_a_notebook_cell():
    scope = {"__name__": "notebook"}
    for number, text in enumerate(
        ["class Box:\n    size = 2\n", "def f() -> int:\n    return Box.size\n"]
    ):
        linecache.cache[f"<input-{number}>"] = (
            len(text),
            None,
            text.splitlines(True),
            f"<input-{number}>",
        )
        exec(compile(text, f"<input-{number}>", "exec"), scope)

    assert component(scope["f"]).run() == 2


def test_extra_code_defines_names(modules):
    user = modules("def f() -> int:\n    return math.floor(LIMIT)\n")

    assert component(user.f, extra_code="import math\nLIMIT = 2.5").run() == 2


@pytest.mark.parametrize(
    ("head", "body", "words"),
    [
        ("", "missing", "missing is not defined"),
        ("import threading; LOCK = threading.Lock()", "LOCK", "LOCK cannot be captured"),
        ("ITEMS = {'k': (n for n in [])}", "ITEMS", "generator"),
        ("LOOP = []; LOOP.append(LOOP)", "LOOP", "contains itself"),
        ("API_KEY = 'abc123'", "API_KEY", "secret"),
        ("", "dict(password='abcd1234')", "secret"),
        ("import helpers", "helpers.nothing", "helpers.nothing is not defined"),
        ("import helpers", "vars(helpers)", "as a whole"),
        ("import samerun", "samerun.compare", "only samerun's log"),
        ("DATA = list(range(10**6))", "DATA", "131,071"),
    ],
)
def test_what_cannot_travel_fails_at_build_time_with_its_line(modules, head, body, words):
    user = modules(f"{head}\ndef f():\n    pass\n    return {body}\n", helpers="")

    with pytest.raises(BuildError, match=rf"user\.py:4: .*{words}"):
        component(user.f).to_yaml()


def test_a_large_literal_is_refused_with_its_size(modules):
    with pytest.raises(BuildError, match=r"1\d\d,\d\d\d bytes"):
        component(modules(f"def f():\n    return '{'x' * 140_000}'\n").f).run()


def test_a_file_edited_since_import_is_refused(modules, script):
    user = modules("def f() -> int:\n    return 1\n")
    script("def f() -> int:\n    return 22\n", "user.py")
    linecache.clearcache()

    with pytest.raises(BuildError, match="edited"):
        component(user.f).run()


def test_pickling_is_the_opt_in_and_refuses_another_python(modules):
    user = modules(
        "import helpers, samerun\nf = eval('lambda: "
        "helpers.scale(2)')\nf.__annotations__['return'] = int",
        **OTHERS,
    )
    made = component(user.f, use_code_pickling=True, modules_to_capture=["user", "helpers"])
    other = "3.13" if sys.version_info[:2] == (3, 12) else "3.12"

    done = subprocess.run(
        [find_python(other), "-c", program(made), "----output-paths", "x"],
        capture_output=True,
        text=True,
    )

    assert made.run() == 6
    assert "cloudpickle==" in made.to_yaml()
    assert (
        done.returncode,
        f"cannot run on {other}" in done.stderr,
        "Traceback" in done.stderr,
    ) == (
        1,
        True,
        False,
    )
    lock = threading.Lock()
    with pytest.raises(BuildError, match="pickled"):
        samerun.func_to_component_text(lambda: lock, use_code_pickling=True)
