import numpy as np
import pandas as pd
import pytest
import torch

from samerun import describe, split

KINDS = {
    "list": (list, list),
    "array": (np.array, np.ndarray.tolist),
    "tensor": (torch.tensor, torch.Tensor.tolist),
    "frame": (lambda v: pd.DataFrame({"n": v}), lambda frame: frame["n"].tolist()),
    "dataset": (
        lambda v: torch.utils.data.TensorDataset(torch.tensor(v)),
        lambda d: [int(n) for (n,) in d],
    ),
}


def root(obj):
    setup = describe(obj)
    return setup, setup[setup.roots[0]]


@pytest.mark.parametrize("kind", KINDS)
def test_parts_cover_the_data_and_know_their_lineage(kind):
    make, listed = KINDS[kind]

    rest, *parts = split(make(range(100)), 0.07, 5, [9, 3], seed=1)
    _, again = split(parts[0], 2, seed=2)

    assert [len(part) for part in (rest, *parts)] == [86, 7, 5, 2]
    assert sorted(n for part in (rest, *parts) for n in listed(part)) == list(range(100))
    assert listed(parts[2]) == [9, 3]
    setup, table = root(again)
    parent = setup[table.arguments["parent"]["$ref"]]
    assert [(t.arguments["fraction"], t.arguments["seed"]) for t in (table, parent)] == [
        (2, 2),
        (0.07, 1),
    ]
    assert [share["length"] for share in root(rest)[1].arguments["taken"]] == [7, 5, 2]


def test_the_seed_decides_and_global_state_is_untouched():
    before = np.random.get_state()[1].copy()

    parts = [split(range(100), 0.5, seed=seed)[1] for seed in (1, 1, 2)]

    assert parts[0] == parts[1] != parts[2]
    assert np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize("stratify", ["y", lambda sample: sample["y"]])
@pytest.mark.parametrize("make", [list, pd.DataFrame])
def test_stratified_parts_keep_the_proportions(make, stratify):
    parts = split(make([{"y": int(n < 20)} for n in range(200)]), 0.1, 0.25, stratify=stratify)

    assert [pd.DataFrame(part)["y"].sum() for part in parts] == [13, 2, 5]


@pytest.mark.parametrize(
    "fractions", [(), (1.5,), (-1,), (0.7, 0.7), ([1, 1],), ([10],), ("a",), (True,)]
)
def test_impossible_splits_are_refused(fractions):
    with pytest.raises(ValueError, match=r"split|index"):
        split(list(range(10)), *fractions)


def test_many_tiny_classes_do_not_skew_a_large_one():
    _, part = split([(max(n - 499, 0),) for n in range(1000)], 0.2, stratify=0)

    assert 90 <= part.count((0,)) <= 110
