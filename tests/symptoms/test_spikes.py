import pytest
import torch
from models import ScaleGradient
from sick import fit, network, places, squared_error
from torch import nn

import samerun


@pytest.fixture
def check(folder):
    return lambda *arguments, **options: samerun.health(fit(folder(), *arguments, **options))


@pytest.mark.parametrize(
    ("function", "reason", "phase"),
    [
        (lambda x: x * 30, "activation", "forward"),
        (lambda x: ScaleGradient.apply(x, 100), "gradient", "backward"),
    ],
)
def test_a_spike_is_a_note_at_its_source(check, function, reason, phase):
    result = check(network(function, [4, 7]), 9)

    assert places(result.symptoms) == [("spike", reason, 4, phase, "site")]
    assert (result.exit_status, result.symptoms[0].steps) == (0, 2)


def test_a_rise_of_three_times_is_none(check):
    assert check(network(lambda x: x * 3, [4])).symptoms == ()


def test_a_batch_and_a_loss_are_the_scripts(check):
    data = check(network(), data=lambda x, step: x * (100 if step == 4 else 1))
    loss = check(network(), loss=lambda y, n: squared_error(y, n) * (100 if n == 4 else 1))

    assert places(data.symptoms) == [("spike", "data", 4, "forward", "")]
    assert places(loss.symptoms) == [("spike", "gradient", 4, "backward", "")]


def test_a_loss_that_never_comes_back_is_a_fault(check):
    def raise_rate(step):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 4 else 20

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := nn.Sequential(nn.Linear(8, 8))).parameters())

    (fault,) = check(model, 11, optimizer, before=raise_rate).symptoms

    assert (fault.severity, fault.reason, fault.module) == ("fault", "diverged", "0")
    assert fault.step in (5, 6)
