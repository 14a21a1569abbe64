import pytest
import torch
from sick import fit, network, places
from torch import nn

import samerun


@pytest.fixture
def check(folder):
    return lambda *arguments, **options: samerun.health(fit(folder(), *arguments, **options))


def without(model, name):
    return torch.optim.AdamW(p for key, p in model.named_parameters() if not key.startswith(name))


def test_a_weight_that_no_optimizer_holds(check):
    result = check(model := network(), 2, without(model, "norm"))

    assert places(result.faults) == [("not_optimized", "left_out", 0, "update", "norm")]
    assert result.faults[0].names == ("norm.bias", "norm.weight")


def test_frozen_weights_and_weights_moved_by_hand_are_healthy(check):
    def by_hand(step):
        model.norm.weight.data -= 0.01 * model.norm.weight.grad
        model.norm.bias.data -= 0.01 * model.norm.bias.grad

    model = network()
    model.first.requires_grad_(False)

    assert check(model, 4, without(model, "norm"), between=by_hand).symptoms == ()


def test_a_backward_pass_with_no_optimizer_is_a_note(watched):
    result = samerun.health(watched(network(), lambda m: m(torch.ones(2, 8)).sum().backward()))

    assert {(s.reason, s.severity) for s in result.symptoms} == {("no_step", "note")}
    assert "lost_update" in result.not_checked


def test_a_cut_names_the_module_that_it_starves(check):
    result = check(network(torch.detach), 3)

    assert places(result.symptoms) == [("no_gradient", "cut", 0, "backward", "first")]
    assert result.exit_status == 1


class Pooled(nn.Module):
    """Like BERT, it returns a pooled output and keeps a token that the task may not use."""

    def __init__(self, dropped):
        super().__init__()
        self.body, self.pooler, self.spare = (nn.Linear(8, 8) for _ in range(3))
        self.token, self.dropped = nn.Parameter(torch.ones(8)), dropped

    def forward(self, x):
        hidden = self.body(x)
        pooled = self.pooler(hidden).tanh()
        return (hidden,) if self.dropped else (hidden, pooled)


@pytest.mark.parametrize("dropped", [False, True])
def test_an_unused_output_is_a_note_and_a_dropped_result_a_fault(check, dropped):
    result = check(Pooled(dropped), 3, loss=lambda outputs, step: outputs[0].square().mean())

    assert {s.module: s.severity for s in result.symptoms} == {
        "": "note",
        "spare": "note",
        "pooler": "fault" if dropped else "note",
    }


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.busy, self.empty, self.rare = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.busy(x) if self.training else self.rare(x), self.empty(x[:0])])


def test_experts_that_get_no_token_in_training_are_notes(check):
    def evaluate(step):
        with torch.no_grad():
            model.eval()(torch.ones(2, 8))
        model.train()

    result = check(model := Experts(), between=evaluate)

    assert {s.module: s.reason for s in result.symptoms} == {"empty": "zero", "rare": "unused"}
    assert result.exit_status == 0


def test_a_layer_that_uses_a_copy_of_its_weight(check):
    model = network()
    model.norm.forward = lambda x: x * model.norm.weight.data

    assert places(check(model, 2).faults) == [("no_gradient", "bypassed", 0, "backward", "norm")]


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_are_cleared_before_the_step(check, to_none):
    result = check(model := network(), 3, between=lambda step: model.zero_grad(to_none))

    assert {(s.reason, s.phase) for s in result.faults} == {("cleared", "update")}
    assert "and 2 more modules" in str(result).splitlines()[0]


@pytest.mark.parametrize(("dtype", "lost"), [(torch.bfloat16, True), (torch.float32, False)])
def test_updates_that_are_too_small_for_the_dtype(check, dtype, lost):
    model = network().to(dtype)
    model.first.weight.data[0, :4] = 0  # these move, so the weight's hash changes

    result = check(model, 4, torch.optim.AdamW(model.parameters(), lr=1e-5))

    expected = [("lost_update", "rounded", 0, "update", name) for name in ("first", "norm", "last")]
    assert places(result.symptoms) == places(result.faults) == expected * lost


def test_a_group_whose_rate_is_too_small_even_for_float32(check):
    model = network()
    rest = [*model.first.parameters(), *model.norm.parameters()]
    groups = [{"params": model.last.parameters(), "lr": 1e-13}, {"params": rest}]

    result = check(model, 3, torch.optim.AdamW(groups))

    assert places(result.faults) == [("lost_update", "tiny", 0, "update", "last")]


def test_a_bias_whose_gradient_is_only_rounding_is_no_fault(check):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))

    result = check(model, 6, torch.optim.SGD(model.parameters(), lr=1e-3))

    assert "0.bias" in [name for s in result.symptoms for name in s.names]
    assert result.exit_status == 0


@pytest.mark.parametrize(
    ("rate", "status", "reasons"),
    [
        (lambda step: step * 1e-12, 0, {"tiny"}),
        (lambda step: step * 1e-3, 0, set()),
        (lambda step: 1e-3 if step == 0 else 1e-14, 0, {"stalled"}),
        (lambda step: 0.0, 1, {"zero_rate"}),
    ],
)
def test_schedules(check, rate, status, reasons):
    optimizer = torch.optim.AdamW((model := network()).parameters())

    result = check(
        model, 6, optimizer, before=lambda n: optimizer.param_groups[0].update(lr=rate(n))
    )

    assert (result.exit_status, {s.reason for s in result.symptoms}) == (status, reasons)


def test_a_running_average_that_the_optimizer_holds_is_healthy(check):
    def average(step):
        for parameter in model.first.parameters():
            parameter.data *= 0.99

    model = network(torch.detach)

    assert check(model, 3, between=average).symptoms == ()
