import math

import pytest
import torch
from sick import Apply, fit, network
from torch import nn

import samerun
from samerun.report.run.isolate import write_case


def kept(path):
    return {(e.step, e.name) for e in samerun.load(path).entries if e.file}


@pytest.mark.parametrize("function", [torch.sqrt_, lambda x: torch.where(x > 0, x.sqrt(), x)])
def test_it_keeps_the_call_where_a_nan_is_born_as_it_was_given(folder, function):
    full = fit(folder(), network(function, [3]), level="full")

    run = fit(folder(), network(function, [3]), flight_recorder=True)

    assert kept(run) == {(3, "site.input.x"), (3, "site.output")}
    assert samerun.health(run).faults[0].kept
    assert samerun.compare(full, run).verdict == "identical"
    (given,) = (e for e in samerun.load(run).entries if e.file and e.kind == "input")
    assert given.array().min() < 0


def test_masks_and_skipped_steps_do_not_set_it_off(folder):
    mask = Apply(lambda x: x.masked_fill(torch.arange(8) == 0, -math.inf))
    model = nn.Sequential(network(torch.sqrt, [7]), mask, nn.Softmax(-1))

    run = fit(folder(), model, 9, scale=2.0**26, flight_recorder=True)

    assert samerun.health(run).skipped_steps > 3
    assert kept(run) == {(7, "0.site.input.x"), (7, "0.site.output")}


def test_a_step_that_is_larger_than_the_budget_keeps_what_came_just_before(folder):
    before, after = ([nn.Linear(8, 8) for _ in range(30)] for _ in range(2))
    model = nn.Sequential(*before, network(torch.sqrt, [1]), *after)

    run = fit(folder(), model, 2, flight_recorder=True, budget=4096)

    assert kept(run) == {(1, "30.site.input.x"), (1, "30.site.output")}


def test_isolate_makes_the_nan_again(folder, tmp_path, python):
    def grow(x, step):
        return (x * 1e5).clamp(-6e4, 6e4) if step == 2 else x

    model = network().half()
    model.first.weight.data *= 4
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = fit(folder(), model, 4, optimizer, data=grow, flight_recorder=True)

    result = samerun.health(run)
    assert "samerun isolate" in str(result)
    write_case(samerun.load(run), "model", "first", 2, 0, tmp_path / "case")
    done = python("case/run.py")

    assert (done.returncode, "NaN or infinity in the recorded places" in done.stdout) == (0, True)


def test_it_does_not_go_with_every_tensor(folder):
    with pytest.raises(samerun.SamerunError, match="level full"):
        samerun.record(folder(), level="full", flight_recorder=True)
