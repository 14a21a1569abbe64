"""A very long step is compared a stretch at a time, which must not change the result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import Net, train
from torch import nn

import samerun
from samerun.recording import numbering
from samerun.storage import layout, run_folder


@pytest.fixture
def both_ways(monkeypatch):
    monkeypatch.setattr(layout, "PART_ENTRIES", 4)

    def compare(*runs, **options):
        for parts in (10**6, 1):
            monkeypatch.setattr(run_folder, "_PARTS_AT_ONCE", parts)
            yield samerun.compare(*runs, **options)

    return compare


ITEMS = st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from([1, 1, 1, 2])), max_size=30)


@given(ITEMS, ITEMS)
def test_entries_pair_in_any_order(both_ways, folder, one, other):
    runs = []
    for items in (one, other):
        with samerun.record(folder()) as run:
            for item in items:
                samerun.log(*item)
        runs.append(run.path)

    whole, stretched = both_ways(*runs)

    assert (stretched.verdict, stretched.counts) == (whole.verdict, whole.counts)
    assert set(stretched.findings) == set(whole.findings)
    ordered = ([f for f in c.findings if f.status != "extra"] for c in (whole, stretched))
    assert next(ordered) == next(ordered)


def test_the_culprit_is_the_same(both_ways, watched):
    faulty = Net()
    faulty.blocks[1].norm.eps = 1e-2
    faulty.blocks[0].act = nn.Sequential(nn.ReLU(), nn.Identity())

    whole, stretched = both_ways(watched(Net(), train), watched(faulty, train), rename={"x": "y"})

    assert (stretched.counts, stretched.culprit.finding) == (whole.counts, whole.culprit.finding)
    assert stretched.culprit.module == "blocks.1.norm"


def test_a_name_is_counted_after_it_was_packed_away(folder, monkeypatch):
    monkeypatch.setattr(numbering, "_NAMES_HELD", 3)
    with samerun.record(folder()) as run:
        for _ in range(3):
            samerun.log("x", list(range(50)))

    assert [entry.call for entry in samerun.load(run.path).entries] == sorted([0, 1, 2] * 50)
