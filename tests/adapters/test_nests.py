import collections
import dataclasses
import enum
import pathlib

import ml_dtypes
import numpy as np
import pytest

import samerun

DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *[
        "float16",
        "float32",
        "float64",
        "longdouble",
        "complex64",
        "complex128",
        "U3",
        "S2",
        "M8[ms]",
        "m8[D]",
    ],
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.int4),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 5), (700, 400)], ids=str)
def test_every_dtype_reads_back_and_one_change_is_found(logged, dtype, shape):
    array = (np.arange(np.prod(shape, dtype=int)) % 3).reshape(shape).astype(dtype)
    run = logged(array)

    (entry,) = samerun.load(run).entries
    stored = entry.array()
    assert (stored.dtype, stored.shape, stored.tobytes()) == (array.dtype, shape, array.tobytes())

    if array.size:
        changed = array.copy()
        changed.reshape(-1)[0] = np.array(2).astype(dtype)
        assert samerun.compare(run, logged(changed)).first.index == (0,) * len(shape)
        assert samerun.compare(run, logged(changed, level="digest")).verdict != "identical"


@pytest.mark.parametrize("size", [4, 300, 3000])
@pytest.mark.parametrize(
    "view", [np.transpose, np.flipud, lambda a: a[::2, 1:], lambda a: a.astype(">f8")]
)
def test_layout_does_not_change_the_value(logged, view, size):
    array = view(np.arange(size * size, dtype=np.float64).reshape(size, size))

    assert np.array_equal(samerun.load(logged(array)).entries[0].array(), array)


def test_a_value_is_copied_when_it_is_logged(folder):
    arrays = [np.zeros(size, np.float32) for size in (4, 100_000, 20_000_000)]
    with samerun.record(folder()) as run:
        for array in arrays:
            samerun.log("x", array)
            array += 1

    assert not any(entry.array().any() for entry in samerun.load(run.path).entries)


def test_leaves_are_named_by_their_path(logged):
    Point = collections.namedtuple("Point", "u v")
    Box = dataclasses.make_dataclass("Box", ["side"])
    Colour = enum.Enum("Colour", "RED")
    nest = {"a": [1, Point(2.5, None)], 3: Box("text"), "e": {}, "c": Colour.RED, "big": 2**80}
    nest["p"] = pathlib.PurePosixPath("a/b")

    entries = samerun.load(logged(nest)).entries

    assert {entry.name: entry.array().item() for entry in entries} == {
        "x.a.0": 1,
        "x.a.1.u": 2.5,
        "x.a.1.v": None,
        "x.3.side": "text",
        "x.e": "",
        "x.c": "Colour.RED",
        "x.big": 2**80,
        "x.p": "a/b",
    }
    assert {(entry.kind, entry.model, entry.module) for entry in entries} == {("value", None, None)}


def test_names_that_collide_keep_both_values(logged):
    entries = samerun.load(logged({"a.b": 1, "a": {"b": 2}})).entries

    assert [(e.name, e.call, e.array().item()) for e in entries] == [
        ("x.a.b", 0, 1),
        ("x.a.b", 1, 2),
    ]


@pytest.mark.parametrize("name", ["../../up", "__metadata__", "a\x00\n", "é" * 500, "\udcff"])
def test_any_name_is_only_a_name(tmp_path, name):
    with samerun.record(tmp_path / "run"):
        samerun.log(name, np.arange(5))

    assert samerun.load(tmp_path / "run").entries[0].array().tolist() == [0, 1, 2, 3, 4]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_what_cannot_be_captured_is_unchecked(logged):
    cycle, deep = [], [1]
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]

    for value in (object(), cycle, deep, (n for n in range(3))):
        result = samerun.compare(logged(value), logged(value))
        assert (result.verdict, result.counts["unchecked"]) == ("inconclusive", 1)


def test_masked_object_and_structured_arrays_are_taken_apart(logged):
    nest = [
        np.ma.array([1, 2], mask=[False, True], fill_value=0),
        np.array([np.arange(2), "text"], dtype=object),
        np.array([(1, 2.0)], dtype=[("i", "i4"), ("f", "f8")]),
    ]

    names = [entry.name for entry in samerun.load(logged(nest)).entries]

    assert names == ["x.0.data", "x.0.mask", "x.1.0", "x.1.1", "x.2.i", "x.2.f"]
