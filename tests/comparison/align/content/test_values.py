"""Alignment of logged values and of files, which needs no framework."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import samerun

rng = np.random.default_rng(0)
TABLE = rng.normal(size=(6, 16)).astype("f4")


def model(ids):
    """Each token's result depends on all the tokens before it."""
    return np.tanh(
        np.cumsum(TABLE[ids] * (1 + np.arange(ids.shape[-1], dtype="f4"))[:, None], axis=-2) / 9
    )


@pytest.fixture
def calls(folder):
    def record(*passes, names=("ids", "y")):
        with samerun.record(folder()) as run:
            for values in passes:
                for name, value in zip(names, values, strict=True):
                    samerun.log(name, value)
        return run.path

    return record


def verdict(*runs):
    return samerun.compare(*runs, align=True).verdict


@settings(max_examples=25)
@given(seed=st.integers(0, 999), samples=st.integers(2, 4), prefill=st.integers(1, 8))
def test_any_order_and_chunking_passes_until_two_samples_are_swapped(calls, seed, samples, prefill):
    own = np.random.default_rng(seed)
    ids, order = own.integers(6, size=(samples, 9)), own.permutation(samples)
    ids[:, 0] = np.arange(samples)
    cuts = list(range(prefill, 9))
    reference, y = calls((ids, model(ids))), model(ids[order])
    chunks = [np.split(array, cuts, axis=1) for array in (ids[order], y)]

    assert verdict(reference, calls(*zip(*chunks, strict=True), names=("t", "out"))) == "close"
    chunks[1][-1] = chunks[1][-1][::-1]
    assert verdict(reference, calls(*zip(*chunks, strict=True), names=("t", "out"))) == "different"


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y[::-1],
        lambda y: y[:, ::-1],
        lambda y: y.T,
        lambda y: rng.permutation(y.ravel()).reshape(y.shape),
        np.zeros_like,
        np.ones_like,
    ],
)
@pytest.mark.parametrize("with_input", [True, False])
def test_nothing_passes_by_chance(calls, change, with_input):
    x, y = rng.normal(size=(2, 16, 16)).astype("f4")
    part = slice(not with_input, 2)

    reference = calls((x, y)[part], names=("x", "y")[part])

    assert verdict(reference, calls((x, change(y))[part], names=("a", "b")[part])) != "close"


def test_constant_results_are_no_evidence(calls):
    x, zeros = rng.normal(size=(4, 16)), np.zeros((4, 16))

    result = samerun.compare(calls((x, zeros)), calls((x, zeros), names="ab"), align=True)

    assert result.verdict == "inconclusive" and "constant" in str(result)


def test_equally_good_pairings_are_said(calls):
    ids = np.array([[1, 2, 3, 4], [5, 4, 3, 2], [1, 2, 3, 4]])
    other = ids[[1, 0, 2]]

    result = samerun.compare(calls((ids, model(ids))), calls((other, model(other))), align=True)

    assert result.verdict == "close" and "8 rows have several equally good partners" in str(result)


def test_twins_stay_identical(calls):
    ids = np.arange(6)[None]

    assert verdict(calls((ids, model(ids))), calls((ids, model(ids)))) == "identical"


@pytest.fixture
def files(tmp_path):
    shapes = {"q.weight": (8, 12), "k.weight": (4, 12), "q.bias": (8,), "k.bias": (4,)}
    shapes |= {"conv.weight": (6, 5, 3, 3), "rope.weight": (10, 12)}
    w = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}

    def compare(candidate, **options):
        for name, tensors in (("a", w), ("b", candidate)):
            save_file(
                {k: np.ascontiguousarray(v) for k, v in tensors.items()},
                tmp_path / f"{name}.safetensors",
            )
        return samerun.compare(tmp_path / "a.safetensors", tmp_path / "b.safetensors", **options)

    converted = {
        "qk.kernel": np.concatenate([w["q.weight"], w["k.weight"]]).T,
        "qk.bias": np.concatenate([w["q.bias"], w["k.bias"]]),
        "filter": w["conv.weight"].transpose(2, 3, 1, 0),
        "wq": w["rope.weight"][[0, 2, 4, 6, 8, 1, 3, 5, 7, 9]],
    }
    return w, converted, compare


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_files_say_how_each_tensor_lies(files, dtype):
    _, converted, compare = files

    result = compare({k: v.astype(dtype) for k, v in converted.items()}, align=True)

    how = {paired.reference: paired.how.split(", cast")[0] for paired in result.alignment.weights}
    assert result.verdict == "close"
    assert how["k.weight"] == "transposed, fused, as rows 8:12 of 12"
    assert how["conv.weight"] == "transposed by [3, 2, 0, 1]"
    assert how["rope.weight"] == "rows permuted (0, 5, 1, 6, 2, 7, ...)"


def test_files_that_differ_do_not_pass(files):
    w, converted, compare = files
    spoilt = converted["qk.kernel"].copy()
    spoilt[3, 9] += 1

    assert compare({**converted, "qk.kernel": spoilt}, align=True).first.name == "k.weight"
    assert (
        compare(
            {**converted, "filter": converted["filter"] * np.float32(1.01)}, align=True
        ).first.name
        == "conv.weight"
    )
    assert compare({**converted, "wq": converted["wq"] * 0}, align=True).verdict == "inconclusive"
    for align in (False, True):  # it would be loaded into the same place
        result = compare({**w, "rope.weight": converted["wq"]}, align=align)
        assert result.verdict == "different" and "same rows in another order" in str(result)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"samerun_alignment": 2}, "version 1"),
        ({"samerun_alignment": 1, "tensor": {}}, "no 'tensor'"),
        ({"samerun_alignment": 1, "tensors": ["y"]}, "must map"),
        ({"samerun_alignment": 1, "tensors": {"y": 0.1}}, "quoted"),
        ({"samerun_alignment": 1, "weights": {"w": "w"}}, "reference lacks: w"),
    ],
)
def test_a_bad_alignment_file_is_refused(calls, contents, words):
    run = calls((np.arange(4), TABLE[:4]))

    with pytest.raises(samerun.SamerunError, match=words):
        samerun.compare(run, run, rename=contents)


def test_a_live_check_takes_renames(calls, folder):
    reference = calls((np.arange(6), TABLE))

    def check(table):
        rename = {"t": "ids", "out": {"to": "y", "axes": [1, 0]}}
        with samerun.record(folder(), against=reference, rename=rename) as run:
            samerun.log("t", np.arange(6))
            samerun.log("out", table.T)
        return run.comparison.verdict

    assert check(TABLE) == "identical"
    with pytest.raises(samerun.Mismatch, match="in y"):
        check(TABLE * 2)
