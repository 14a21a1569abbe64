"""A component computes what its function does, or is refused when it is built."""

import numpy as np
import pytest

from samerun import BuildError, InputFile, component


def test_globals_is_refused(modules):
    user = modules("""
        def double(x): return 2 * x
        def f() -> int: return globals().get("double", abs)(1)
    """)

    with pytest.raises(BuildError, match=r"user\.py:\d: globals"):
        component(user.f).build()


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_an_array_keeps_its_mask_class_and_layout(modules):
    user = modules("""
        import numpy as np
        MASKED, MATRIX = np.ma.array([1, 2], mask=[0, 1]), np.array([[1, 2], [3, 4]]).view(np.matrix)
        COLUMNS, WORDS = np.arange(6).reshape(2, 3).T, np.array(["a", None])
        def f() -> str: return repr((MASKED.sum(), MATRIX * MATRIX, COLUMNS.ravel("K"), WORDS))
    """)

    assert component(user.f).run() == user.f()


def test_a_masked_argument_does_not_lose_its_mask():
    def f(x: np.ndarray) -> int:
        return int(x.sum())

    with pytest.raises(ValueError, match="MaskedArray"):
        component(f).run(np.ma.array([1, 2], mask=[0, 1]))


def test_the_standard_librarys_own_objects_are_not_copied(modules):
    user = modules("""
        import os, random, sys, types
        draw, ENV, FROZEN = random.random, os.environ, types.MappingProxyType({"a": (..., type(None))})
        def f() -> str:
            random.seed(1)
            return repr((draw(), ENV is os.environ, FROZEN, is_stderr()))
        def is_stderr(file=sys.stderr): return file is sys.stderr
    """)

    assert component(user.f).run() == user.f()


def test_a_list_inside_another_value_stays_one_list(modules):
    user = modules("""
        SIZES = [1]
        CONFIG = {"sizes": SIZES}
        def f() -> int:
            CONFIG["sizes"].append(2)
            return len(SIZES)
    """)

    assert component(user.f).run() == user.f()


def test_wrappers_travel_as_they_are_now(modules):
    user = modules("""
        import contextlib, functools
        def times(k):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(*args): return k * function(*args)
                return wrapper
            return decorate
        class Plus:
            def __init__(self, function): functools.update_wrapper(self, function); self.k = 1
            def __call__(self, x): return self.__wrapped__(x) + self.k
        @functools.singledispatch
        def kind(x): return "object"
        @kind.register
        def _(x: int): return "int"
        @functools.cache
        def cached(x): return x
        @Plus
        def plus(x): return x
        def again(x): return x
        @contextlib.contextmanager
        def quiet(): yield
        @quiet()
        def managed(x): return x
        plus.k, again, doubled, tripled = 10, functools.cache(again), times(2)(cached), 0
        tripled = times(3)(managed)
        def f() -> list: return [kind(1), kind(""), plus(1), again(1), doubled(1), tripled(1)]
    """)

    assert component(user.f).run() == user.f()


def test_a_class_is_defined_once_and_under_its_own_name(modules):
    user = modules("""
        NAMES, MODELS = [], {}
        def register(cls):
            NAMES.append(cls.__name__)
            MODELS[cls.__name__] = cls
            return cls
        @register
        class Model:
            class Part: pass
        if True:
            class Indented: pass
        part = Model.Part()
        def f() -> list:
            return [list(MODELS), NAMES, isinstance(part, Model.Part), Indented.__qualname__]
    """)

    assert component(user.f).run() == user.f()


def test_class_attributes_travel_as_they_are_now(modules):
    user = modules("""
        import threading
        import numpy as np
        class Model:
            _scale, lock = 1, None
            seen = set()
            guard = threading.Lock()
            weights = np.random.rand(2)
            def size(self): return 1
        Model._scale = 5
        Model.seen.add(3)
        Model.size = lambda self: 2
        def f() -> str: return repr((Model._scale, Model.seen, Model.weights, Model().size()))
    """)

    assert component(user.f).run() == user.f()


def test_a_default_whose_global_was_assigned_again_is_refused(modules):
    user = modules("""
        RATE = 1
        class Model:
            def rate(self, rate=RATE): return rate
        RATE = 2
        def f() -> int: return Model().rate()
    """)

    with pytest.raises(BuildError, match=r"RATE had here is gone"):
        component(user.f).build()


def test_a_global_does_not_stand_in_for_a_local(modules):
    user = modules("""
        k = 9
        def make(k):
            class Model:
                def size(self, size=k): return size
            return Model
        Made = make(3)
        def f() -> int: return Made().size()
    """)

    with pytest.raises(BuildError, match=r"local variable k"):
        component(user.f).build()


def test_a_local_class_may_use_its_functions_imports(modules):
    user = modules("""
        def make():
            import dataclasses
            from typing import NamedTuple
            @dataclasses.dataclass
            class Config:
                rate: int = 1
            class Pair(NamedTuple):
                a: int
            def f() -> int: return Config().rate + Pair(1).a
            return f
        f = make()
    """)

    assert component(user.f).run() == user.f()


def test_a_dataclass_inside_the_function_reads_its_annotations(modules):
    user = modules("""
        import dataclasses
        from typing import ClassVar
        def f() -> str:
            @dataclasses.dataclass
            class Config:
                count: ClassVar[int] = 1
                size: int = 2
            return repr((dataclasses.astuple(Config(3)), dataclasses.fields(Config)[0].type("4")))
    """)

    assert component(user.f).run() == user.f()


def test_a_fields_type_is_a_class(modules):
    user = modules("""
        import dataclasses
        @dataclasses.dataclass
        class Config:
            size: int = 2
            rate: float | None = None
        def f() -> bool: return dataclasses.fields(Config)[0].type is int
    """)

    assert component(user.f).run() == user.f()


def test_a_method_taken_from_its_class_and_a_new_type(modules):
    user = modules("""
        from typing import NewType
        Size = NewType("Size", int)
        class Model:
            def __size(self): return 1
            def size(self): return self.__size()
        size = Model.size
        def f() -> int: return Size(size(Model()))
    """)

    assert component(user.f).run() == user.f()


def test_an_omitted_positional_argument_keeps_its_place():
    def f(tens: int = 1, ones: int = 2, /) -> int:
        return 10 * tens + ones

    assert component(f).run(ones=5) == 15


def test_the_cache_sees_a_change_in_a_linked_folder(tmp_path):
    def f(data: InputFile) -> str:
        with open(f"{data}/train/a") as file:
            return file.read()

    (tmp_path / "data").mkdir()
    (tmp_path / "shard").mkdir()
    (tmp_path / "data" / "train").symlink_to(tmp_path / "shard")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")

    for text in ("old", "new"):
        (tmp_path / "shard" / "a").write_text(text)
        assert component(f).using(cache=True).run(tmp_path / "data") == text
