import torch
from jobs import as_rank
from models import Net, batch

import samerun


def job(path, steps, drifted=None, **options):
    """Record a rank for each count of steps. One weight of the `drifted` rank moves by an ulp."""
    for rank, count in enumerate(steps):
        model = Net()
        model.register_buffer("own", torch.tensor(rank))
        with as_rank(rank, len(steps)), samerun.record(path, **options) as run:
            for step in range(count):
                if (rank, step) == (drifted, 1):
                    weight = model.head.weight.data
                    weight[1, 3] = weight[1, 3].nextafter(torch.tensor(9.0))
                run.watch(model)(batch(rank))
                samerun.step()
    return path


def test_the_odd_one_out_is_named_even_from_digests(folder):
    for level in ("full", "digest"):
        culprit = samerun.compare_ranks(job(folder(), [3] * 3, 0, level=level)).culprit

        assert (culprit.step, culprit.rank, culprit.module, culprit.cause) == (
            1,
            0,
            "head",
            "update",
        )


def test_a_tolerance_allows_drift(folder):
    assert samerun.compare_ranks(job(folder(), [2, 2], 1), rtol=1e-5).verdict == "close"


def test_a_rank_may_evaluate_alone_but_not_leave_early(folder):
    verdicts = [samerun.compare_ranks(job(folder(), steps)).verdict for steps in ([3, 2], [3, 1])]

    assert verdicts == ["identical", "inconclusive"]


def test_a_rank_whose_weights_pair_with_none_is_not_vouched_for(folder):
    path = folder()
    for rank, name in enumerate(["model_1", "model", "model"]):
        with as_rank(rank, 3), samerun.record(path) as run:
            run.watch(Net(), name=name)(batch(rank))

    assert samerun.compare_ranks(path).verdict == "inconclusive"
