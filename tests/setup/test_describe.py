import enum
import functools
import json
import pathlib
import threading

import numpy as np
import pytest

from samerun import InputSpec, describe, traceable

SCALE = 3


def helper(x, offset=7, unused=None):
    return x + offset


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_plain_values_stand_inline():
    Mode = enum.Enum("Mode", "FAST")
    bag = Bag(
        n=np.int8(1),
        m=Mode.FAST,
        p=pathlib.PurePosixPath("a/b"),
        d=np.dtype("f4"),
        t=np.float16,
        _hidden=1,
    )

    (table,) = describe(bag).tables

    assert table.arguments == {"n": 1, "m": "Mode.FAST", "p": "a/b", "d": "float32", "t": "float16"}
    assert (table.name, table.kind, table.approximate) == ("Bag", "other", True)


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        set,
        lambda v: dict(enumerate(v)),
        lambda v: [Bag(n=n) for n in v],
        np.array,
        str,
    ],
)
def test_a_change_in_entry_1000_shows(make):
    texts = [describe(Bag(v=make([*range(1000), last]))).to_json() for last in (1000, 1000, 5000)]

    assert texts[0] == texts[1] != texts[2]
    assert len(texts[0]) < 15_000


def test_a_lambda_shows_what_it_uses():
    factor = 0.5

    (table,) = (
        t for t in describe(lambda x: helper(x * factor, unused=SCALE)).tables if t.type == "lambda"
    )

    assert table.arguments["source"] == "lambda x: helper(x * factor, unused=SCALE)"
    assert table.arguments["closure"] == {"factor": 0.5}
    assert table.arguments["globals"]["SCALE"] == 3
    assert table.arguments["calls"] == {"helper": {"offset": 7}}


def test_functions_classes_methods_and_partials():
    setup = describe(
        Bag(p=functools.partial(helper, 1, offset=2), c=Bag, m=Bag(n=1).__init__, u=np.tanh, b=len)
    )

    assert {key: setup["Bag.p"].arguments[key] for key in ("x", "offset")} == {"x": 1, "offset": 2}
    assert setup["Bag.p.function"].arguments["import_path"].endswith("test_describe.helper")
    assert setup["Bag.m.self"].arguments == {"n": 1}
    assert [setup[f"Bag.{name}"].name for name in "cub"] == ["Bag", "tanh", "len"]


def test_awkward_values_are_named_and_never_run():
    class Hostile:
        __repr__ = __getattr__ = __iter__ = __len__ = __eq__ = lambda *_: pytest.fail("was run")
        __class__ = size = property(lambda _: pytest.fail("was run"))

    @traceable
    class Taker:
        def __init__(self, **values):
            self.ok = True

    cycle, deep, wide, numbers = [], [], [1], (n for n in range(3))
    cycle.append(Bag(back=cycle))
    for _ in range(5000):
        deep = [deep]
    for _ in range(30):
        wide = [wide, wide]
    taker = Taker(
        h=Hostile(), c=cycle, g=numbers, lock=threading.Lock(), o=object(), n=np.nan, d=deep, w=wide
    )

    text = describe(taker).to_json()

    assert (taker.ok, next(numbers)) == (True, 0)
    assert describe(taker)["Taker.h"].unread == ("size",)
    for words in (
        "<cycle>",
        "a generator",
        "lock>",
        "a object",
        "nested more than 32",
        "past 50,000",
    ):
        assert words in text
    json.loads(text, parse_constant=pytest.fail)


def test_the_same_program_gives_the_same_bytes(script, python):
    source = """
        import samerun
        class Thing:
            def __init__(self):
                self.names = {f"name{n}" for n in range(99)}
                self.by_object = {object(): 1, (1, "a"): lambda: 2}
        print(samerun.describe(Thing()).to_json())
    """

    texts = {python(script(source), env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}

    assert len(texts) == 1
    assert "name10" in texts.pop()


def test_markup_stays_text_in_a_notebook():
    setup = describe(Bag(**{"<b>": "<script>\x1b"}))

    assert "<script>" not in setup._repr_html_()
    assert r"<b> = <script>\x1b" in str(setup)


def test_an_input_spec_makes_ones_in_the_same_containers():
    spec = InputSpec.of({"x": [np.zeros((2, 3), np.int16)], "flag": True})

    dummy = spec.dummy()

    assert (spec.shape["x"], spec.dtype["x"], dummy["flag"]) == ([(2, 3)], ["int16"], True)
    assert (dummy["x"][0].dtype, dummy["x"][0].sum()) == (np.int16, 6)
