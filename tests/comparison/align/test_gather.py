"""Jobs against the one process that they stand for. Their ranks run one after another here."""

import numpy as np
import pytest
from jobs import as_rank
from models import Net, batch

import samerun


def job(path, steps, frozen=None):
    """Record a rank for each count of steps, all on the same data."""
    for rank, count in enumerate(steps):
        model = Net()
        model.head.requires_grad_(rank != frozen)
        with as_rank(rank, len(steps)), samerun.record(path) as run:
            for step in range(count):
                run.watch(model)(batch(step)).sum().backward()
                samerun.step()
            if rank == 0:
                model(batch(9))
    return path


@pytest.mark.parametrize(("steps", "frozen"), [([2, 1], None), ([2, 0], None), ([2, 2], 1)])
def test_a_rank_that_trains_less_is_not_covered_by_the_others(folder, steps, frozen):
    one, two = job(folder(), [2]), job(folder(), steps, frozen)

    for runs, status in [((one, two), "missing"), ((two, one), "extra")]:
        first = samerun.compare(*runs, gather=True).first
        assert (first.rank, first.kind, first.status) == (1, "parameter_gradient", status)


def test_a_rank_may_evaluate_alone(folder):
    comparison = samerun.compare(job(folder(), [2]), job(folder(), [2, 2]), gather=True)

    assert comparison.verdict == "identical"


@pytest.mark.parametrize(("halves", "verdict"), [("0101", "identical"), ("0100", "different")])
def test_tensor_parallel_groups_may_repeat_each_other(folder, halves, verdict):
    whole, one, four = np.arange(12.0).reshape(3, 4), folder(), folder()
    with samerun.record(one):
        samerun.log("x", whole)
    for rank, half in enumerate(halves):
        with as_rank(rank, 4), samerun.record(four):
            samerun.log("x", np.hsplit(whole, 2)[int(half)])

    assert samerun.compare(one, four, gather=True).verdict == verdict
