import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import samerun
from samerun import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@samerun.traceable("value")
class Holder:
    value = None


class Name(str):
    pass


class Rate(float):
    def __new__(cls, number, unit):
        made = super().__new__(cls, number)
        made.unit = unit
        return made

    def __repr__(self):
        return f"{float(self)} {self.unit}"


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
VALUES = {
    "objects": lambda n: np.array([[None, [n]], ["a", np.ones(2)]], object),
    "structured": lambda n: np.array([(n, [n, 2], "a")], [("i", "i2"), ("v", "f4", 2), ("o", "O")]),
    "masked": lambda n: np.ma.array([n, 5], mask=[0, n], fill_value=n + 7, hard_mask=True),
    "longer": lambda n: np.array(["a"] * (n + 1), object),
    "str": Name,
    "float": lambda n: Rate(n, f"unit {n}"),
    "moment": lambda n: datetime.datetime(2020, 10, 25, 2, 30, tzinfo=PARIS, fold=n),
    "others": lambda n: [datetime.timedelta(n, 0, 1), decimal.Decimal(n) / 3, range(n, 9, 2)],
    "cells": lambda n: pd.DataFrame(
        {"a": [datetime.date(2020, 1, n + 1), pd.Timestamp(n, tz=PARIS), pd.NaT, pd.Timedelta(n)]}
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back(tmp_path, name):
    saved, live = Holder(), Holder()
    saved.value, live.value = VALUES[name](1), (before := VALUES[name](0))
    Checkpoint(tmp_path, holder=saved).save(1)

    Checkpoint(tmp_path, holder=live).restore()

    assert (type(live.value), repr(live.value)) == (type(saved.value), repr(saved.value))
    assert (live.value is before) == (
        name in ("objects", "structured", "masked", "others", "cells")
    )


def as_buffer(tensor):
    module = torch.nn.Module()
    module.register_buffer("v", tensor)
    return module


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("holder", [lambda t: t, lambda t: {"v": t}, as_buffer])
@pytest.mark.parametrize("trainable", [False, True])
def test_a_sparse_tensor_is_restored_in_place(tmp_path, layout, holder, trainable):
    options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": (1, 2) * ("b" in layout)}
    options = {name: value for name, value in options.items() if value}
    dense = torch.tensor([[0, 2.0], [3, 4]])
    live = torch.tensor([[1.0, 0], [0, 0]]).to_sparse(**options).requires_grad_(trainable)
    for step, saved in enumerate([dense.to_sparse(**options), dense + 1, (dense * 0).to_sparse()]):
        Checkpoint(tmp_path, s=holder(saved)).save(step)

        assert Checkpoint(tmp_path, s=holder(live)).restore() == step

        assert (live.layout, live.requires_grad) == (options["layout"], trainable)
        assert torch.equal(live.detach().to_dense(), saved.to_dense())


def test_a_sparse_tensor_is_never_made_dense(tmp_path):
    saved, live = (torch.sparse_coo_tensor([[n, 9]], [0.0, n], (10**14,)) for n in (1, 2))
    Checkpoint(tmp_path, s=saved).save(1)

    Checkpoint(tmp_path, s=live).restore()

    assert (live.indices().tolist(), live.values().tolist()) == ([[1, 9]], [0, 1])


class Prefetching(DataLoader):
    """Drops a batch, stays one ahead, and draws random numbers."""

    def __iter__(self):
        held = None
        for number, batch in enumerate(super().__iter__()):
            if held is not None and number != 2:
                yield held
            held = batch * 100 + torch.rand(())
        yield held


@pytest.mark.parametrize("stop", range(1, 6))
def test_a_loader_s_own_iter_is_honoured_and_resumed(stop):
    def start():
        return samerun.resumable(Prefetching(torch.arange(1.0, 9), 2, shuffle=True))

    def taken(loader, count):
        return [next(iter(loader)).tolist() for _ in range(count)]

    state = torch.get_rng_state()
    whole = [batch.tolist() for loader in [start()] * 2 for batch in loader]
    first, second = start(), start()
    batches = taken(first, stop)
    second.load_state_dict(first.state_dict())

    assert batches + taken(second, 6 - stop) == whole
    assert min(map(min, whole)) >= 100 and whole[:3] != whole[3:]
    assert torch.equal(state, torch.get_rng_state())
