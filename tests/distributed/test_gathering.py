"""Jobs against the one process that they stand for. Their ranks run one after another here."""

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
