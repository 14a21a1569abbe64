import math

import pytest
import torch
from sick import Apply, fit, network, places
from torch import nn

import samerun


@pytest.fixture
def check(folder):
    return lambda *arguments, **options: samerun.health(fit(folder(), *arguments, **options))


def leaky_root(x):
    return torch.where(x > 0, x.sqrt(), x)


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(
    ("function", "reason", "phase"),
    [
        (torch.sqrt, "computed", "forward"),
        (lambda x: x.relu().log(), "computed", "forward"),
        (lambda x: (x * 100).exp(), "overflow", "forward"),
        (leaky_root, "derivative", "backward"),
    ],
)
def test_it_names_the_birth_and_no_arrival(check, function, reason, phase, step):
    result = check(network(function, range(step, 9)), 5)

    assert places(result.symptoms) == [("nonfinite", reason, step, phase, "site")]
    assert (result.exit_status, result.symptoms[0].steps) == (1, 5 - step)


def test_a_healthy_run_has_no_symptom(check):
    result = check(network())

    assert (result.symptoms, result.not_checked, result.exit_status) == ((), {}, 0)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.other(self.one(x).log())


def test_code_between_children_is_the_parents(check):
    result = check(nn.Sequential(nn.Linear(8, 8), Parent()), 2)

    assert places(result.symptoms) == [("nonfinite", "computed", 0, "forward", "1")]


def test_data_loss_clipping_and_optimizer_are_told_apart(check):
    def spoil_gradient(step):
        clipped.last.bias.grad /= step != 2

    clipped, half = network(), network().half()
    half.last.weight.data[:, 0] = 0  # a gradient of 0 over an eps of 0
    results = [
        check(network(), 4, data=lambda x, step: x / (step != 2)),
        check(network(), 4, loss=lambda y, step: (y.abs() * (step != 2)).log().mean()),
        check(clipped, 4, between=spoil_gradient),
        check(half, 2),
    ]

    assert [places(result.faults)[0][1:4] for result in results] == [
        ("data", 2, "forward"),
        ("loss", 2, "forward"),
        ("clipping", 2, "update"),
        ("optimizer", 0, "update"),
    ]
    assert [len(result.faults) for result in results] == [1] * 4


@pytest.mark.parametrize(
    ("step", "reason", "phase"), [(0, "weight", "forward"), (2, "outside", "update")]
)
def test_a_damaged_weight(check, step, reason, phase):
    def damage(now):
        model.last.weight.data[0, 0] /= now != step

    result = check(model := network(), 4, before=damage)

    assert places(result.symptoms) == [("nonfinite", reason, step, phase, "last")]


def test_a_hand_written_update_is_blamed_in_its_own_step(watched):
    def program(model):
        for step in range(4):
            model(torch.ones(2, 8)).square().sum().backward()
            model.last.bias.data -= model.last.bias.grad * (math.inf if step == 1 else 0.01)
            samerun.step()

    result = samerun.health(watched(network(), program))

    assert places(result.faults) == [("nonfinite", "outside", 1, "update", "last")]


class Attention(nn.Module):
    """Its first row is masked throughout in the step `broken`."""

    def __init__(self, broken=None):
        super().__init__()
        self.scores, self.softmax = nn.Linear(8, 6), nn.Softmax(-1)
        self.register_buffer("mask", torch.full((6, 6), -math.inf).triu(1))
        self.broken, self.step = broken, -1

    def forward(self, x):
        self.step += 1
        scores = self.scores(x) + self.mask
        scores[0] -= math.inf if self.step == self.broken else 0
        return (self.softmax(scores) @ x).masked_fill(torch.arange(8) == 7, -math.inf)


def cross_entropy(logits, step):
    return nn.functional.cross_entropy(logits, torch.arange(6))


def test_masks_are_healthy(check, watched):
    inference = watched(Attention(), lambda model: model(torch.ones(6, 8)), level="digest")

    assert check(Attention(), loss=cross_entropy).symptoms == ()
    assert samerun.health(inference).symptoms == ()


@pytest.mark.parametrize("step", [0, 2])
def test_a_row_that_is_masked_throughout_is_blamed_on_the_softmax(check, step):
    result = check(Attention(step), 4, loss=cross_entropy)

    assert places(result.symptoms) == [("nonfinite", "masked", step, "forward", "softmax")]


def test_missing_values_that_the_model_drops_hide_no_later_birth(check):
    def missing(x, step):
        return x.masked_fill(x > 1, math.nan)

    def model(when):
        return nn.Sequential(Apply(torch.nan_to_num), network(torch.sqrt, when))

    healthy = check(model([]), data=missing)

    assert (healthy.exit_status, places(healthy.symptoms)[0][:3]) == (
        0,
        ("nonfinite", "harmless", 0),
    )
    for step in (0, 3):
        faults = check(model([step]), data=missing).faults
        assert places(faults) == [("nonfinite", "computed", step, "forward", "1.site")]


def test_a_nan_that_the_loss_leaves_out_is_led_back_from_the_gradient(check):
    result = check(network(torch.sqrt), 2, loss=lambda y, step: y.nan_to_num().sum())

    assert places(result.symptoms) == [("nonfinite", "computed", 0, "forward", "site")]


@pytest.mark.parametrize("scale", [2.0**22, 2.0**127])
def test_steps_that_a_scaler_skips_are_healthy(check, scale):
    result = check(network(), 10, scale=scale, loss=lambda y, step: y.float().square().sum() / 8)

    assert result.skipped_steps >= 3
    assert result.exit_status == 0


def test_a_scaler_hides_neither_a_forward_nan_nor_an_infinite_slope(check):
    forward = check(network(torch.sqrt, [7]), 9, scale=2.0**20)
    backward = check(network(leaky_root, range(2, 9)), 8, scale=8.0)
    early = check(network(leaky_root), 4, scale=1024.0)

    assert places(forward.symptoms) == [("nonfinite", "computed", 7, "forward", "site")]
    assert places(backward.faults) == [("nonfinite", "derivative", 2, "backward", "site")]
    assert places(early.symptoms) == [("nonfinite", "skipping", 0, "backward", "site")]
    assert early.exit_status == 0


def test_gradients_that_the_script_cleans_are_a_note(check):
    def clean(step):
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()

    result = check(model := network(leaky_root, [2]), between=clean)

    assert places(result.symptoms) == [("nonfinite", "harmless", 2, "backward", "site")]
    assert result.exit_status == 0


def test_an_overflow_says_how_the_values_grew_over_the_steps(check):
    def grow(step):
        model.first.weight.data *= 4

    result = check(model := network(), 12, before=grow, scale=1.5)

    (fault,) = result.faults
    assert (fault.reason, fault.module) == ("overflow", "first")
    assert fault.growth[0].places[0] == "step 0"
    assert fault.growth[0].peaks[0] < 10 < 10_000 < max(fault.growth[0].peaks)
    assert "float16 ends at 65504" in fault.seen
    assert "first.output grew: " in str(result)


def test_an_overflow_says_how_the_values_grew_along_the_pass(watched):
    model = nn.Sequential(*(Apply(lambda x: x * 20) for _ in range(5)))

    (fault,) = samerun.health(watched(model, lambda m: m(torch.ones(4).half()))).symptoms

    assert (fault.reason, fault.module) == ("overflow", "3")
    assert fault.growth[0].peaks == (20, 400, 8000)


def test_a_nan_in_an_evaluation_is_not_cleared_by_the_training_before_it(watched):
    def program(model):
        model(torch.ones(2, 8)).sum().backward()
        model(torch.ones(2, 8))

    (fault,) = samerun.health(watched(network(torch.sqrt, [1]), program)).faults

    assert (fault.module, fault.call) == ("site", 1)


def test_a_recording_that_left_entries_out(check):
    result = check(network(torch.sqrt), 2, include=["site.*", "last.*"])

    assert places(result.faults) == [("nonfinite", "computed", 0, "forward", "site")]
    assert "site.*" in result.not_covered[0]


@pytest.mark.parametrize(("faulty", "late"), [(0, 1), (1, 0)])
def test_a_nan_from_another_rank_is_not_born_here(tmp_path, monkeypatch, faulty, late):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        model = network(torch.sqrt, [2] if rank == faulty else [])
        steps = iter(range(9))
        # What an all-reduce does to the gradient.
        model.last.bias.register_hook(lambda g, steps=steps: g / (next(steps) < 2))
        fit(tmp_path / "job", model, 4)

    result = samerun.health(tmp_path / "job")

    assert [(s.ranks, s.step, s.module) for s in result.symptoms] == [((faulty,), 2, "site")]
    assert f"step 2, rank {faulty}," in str(result)


def test_an_infinite_loss_is_not_the_scalers_doing(check):
    result = check(network(), 4, scale=1024.0, loss=lambda y, n: y.float().mean() / (n != 2))

    assert places(result.faults) == [("nonfinite", "loss", 2, "forward", "")]
