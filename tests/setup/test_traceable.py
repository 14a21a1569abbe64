import copy
import dataclasses
import gc
import inspect
import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

from samerun import describe, traceable


def arguments(obj):
    setup = describe(obj)
    return setup[setup.roots[0]].arguments


@traceable
class Parent:
    def __init__(self, foo, size=3):
        self.foo = foo


class Child(Parent):
    def __init__(self, bar):
        super().__init__(foo=1)


@traceable
class Anything:
    def __init__(self, a=None, *rest, **kwargs):
        pass


@traceable
@dataclasses.dataclass(frozen=True)
class Frozen:
    x: int
    tags: tuple = ("a",)


@traceable
class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def test_only_the_outermost_call_counts():
    assert arguments(Child(bar=2)) == {"bar": 2}
    assert arguments(Parent(5)) == {"foo": 5, "size": 3}
    assert arguments(Anything(1, 2, extra=3)) == {"a": 1, "rest": (2,), "extra": 3}


def test_nested_objects_each_have_their_own():
    @traceable
    class Outer:
        def __init__(self, x):
            self.inner = Parent(foo=2)

    assert [(t.id, t.arguments, t.approximate) for t in Outer(x=1).fe_summary()] == [
        ("Outer", {"x": 1}, False),
        ("Outer.inner", {"foo": 2, "size": 3}, False),
    ]


def test_arguments_are_kept_as_they_were():
    nest, array = {"sizes": [1, 2]}, np.zeros(2)
    obj = Anything(nest, flat=nest["sizes"], array=array)
    nest["sizes"].append(3)
    array += 1

    assert (arguments(obj)["a"], arguments(obj)["flat"]) == ({"sizes": [1, 2]}, [1, 2])
    assert describe(obj)["Anything.array"].arguments["values"] == [0, 0]


def test_one_table_however_often_it_is_referred_to():
    shared = Parent(1)
    obj = Anything([shared, shared], other=Anything(shared))
    del shared

    assert [table.name for table in describe(obj).tables].count("Parent") == 1


@pytest.mark.parametrize("make", [lambda: Parent(1), lambda: Frozen(1), lambda: Slotted(1)])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_copies_and_pickles_keep_their_arguments(make, clone):
    twin = clone(make())

    assert describe(twin).to_json() == describe(make()).to_json()
    assert getattr(twin, "x", None) or twin.foo == 1


def test_the_class_behaves_as_before():
    @dataclasses.dataclass
    @traceable
    class Late:
        x: int = 4

    assert str(inspect.signature(Parent)) == "(foo, size=3)"
    assert vars(Parent(1)) == {"foo": 1}
    assert Frozen(1) == dataclasses.replace(Frozen(2), x=1)
    assert arguments(Late(5)) == {"x": 5}
    assert isinstance(pickle.loads(pickle.dumps(Anything(lambda: 0, threading.Lock()))), Anything)
    with pytest.raises(TypeError, match="foo"):
        Parent()


def test_a_reused_address_gets_its_own_arguments():
    assert [arguments(Slotted(n))["x"] for n in range(20)] == list(range(20))


def test_large_arguments_are_neither_copied_nor_kept_alive():
    class Listing(list):
        pass

    array, listing = np.ones((4000, 4000)).T, Listing(range(1_000_000))
    references = [weakref.ref(array), weakref.ref(listing)]
    tracemalloc.start()
    obj = Anything(array, listing=listing)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del array, listing
    gc.collect()

    assert [reference() for reference in references] == [None, None]
    assert held < 2**20
    assert peak < 20 * 2**20
    assert "1000000 entries" in arguments(obj)["listing"][-1]


def test_both_lists_are_refused():
    with pytest.raises(ValueError, match="not both"):
        traceable(whitelist="a", blacklist="b")


def test_a_traceable_mixin_does_not_hide_its_siblings_constructor():
    @traceable
    class Mixin:
        pass

    class Base:
        def __init__(self, x=1):
            self.x = x

    class Both(Mixin, Base):
        pass

    class Calling(Mixin, Base):
        def __init__(self, y):
            super().__init__(y + 1)

    assert (Both().x, Both(2).x, Calling(2).x) == (1, 2, 3)
    assert (arguments(Both(2)), arguments(Calling(2))) == ({"x": 2}, {"y": 2})


def test_a_class_that_a_later_decorator_rebuilds_can_be_subclassed():
    @dataclasses.dataclass(slots=True)
    @traceable
    class Point:
        x: int

    class Named(Point):
        pass

    assert arguments(Named(3)) == {"x": 3}


def test_secrets_among_star_arguments_are_masked():
    made = Anything(1, "https://user:SECRET@host/x", "--hub_token", "SECRET", 2)

    assert arguments(made)["rest"] == ("https://***@host/x", "--hub_token", "***", 2)
