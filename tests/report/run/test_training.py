import re

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import samerun
from samerun.report.run.overview import overview
from samerun.report.run.training import read_rates


def shown(run):
    return overview(samerun.load(run))


def rows(table):
    return {name: "".join(span.text for span in spans) for name, spans in table.rows}


def stepping(optimizers, schedulers=(), steps=4):
    def program(model):
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            for one in (*optimizers, *schedulers):
                one.step()
            samerun.step()

    return program


@pytest.mark.parametrize("level", ["full", "digest"])
def test_groups_that_start_at_zero_get_a_line_each(watched, level):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    groups = [
        {"params": m.parameters(), "lr": r} for m, r in zip(model, (0.5, 1, 0.5), strict=True)
    ]
    optimizer = torch.optim.SGD(groups)
    program = stepping([optimizer], [LambdaLR(optimizer, lambda step: step / 64)])

    run = watched(model, program, level=level)

    rates = read_rates(samerun.load(run))
    assert [[rate * 128 for *_, rate in one.points] for one in rates] == [
        [0, 1, 2, 3],
        [0, 2, 4, 6],
    ]
    loss, schedule = shown(run).training
    assert loss.name == "Loss at backward()" and loss.svg
    assert schedule.caption.splitlines()[1:] == [
        "A: 0.weight and 3 more (SGD)",
        "B: 1.weight and 1 more (SGD)",
    ]


def test_twin_optimizers_stay_two_and_each_keeps_its_scheduler(watched):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizers = [torch.optim.SGD(layer.parameters(), torch.tensor(0.1)) for layer in model]
    schedulers = [LambdaLR(one, lambda step: 1 / (1 + step)) for one in optimizers]

    groups = dict(shown(watched(model, stepping(optimizers, schedulers))).groups)

    names = ["optimizer", "optimizer_1"]
    assert [table.id for table in groups["Optimizers"]] == names
    assert [rows(table)["optimizer"] for table in groups["Schedulers"]] == names


def test_a_constant_rate_is_a_fact_and_no_chart(watched):
    model = nn.Linear(2, 2)
    result = shown(watched(model, stepping([torch.optim.SGD(model.parameters(), 0.25)])))

    assert dict(result.facts)["Learning rate"] == "0.25"
    assert [curve.name for curve in result.training] == ["Loss at backward()"]
    assert rows(dict(result.groups)["Optimizers"][0])["lr"] == "0.25"


def test_a_description_does_not_pass_off_zero_as_the_rate():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.25)
    result = overview(samerun.describe(LambdaLR(optimizer, lambda step: step / 10)))

    table = rows(dict(result.groups)["Optimizers"][0])
    assert re.match("0.0 when first seen; .* initial_lr", table["lr"])
    assert table["initial_lr"] == "0.25"


def test_a_run_without_a_loss_says_why_it_has_no_curve(watched):
    run = watched(nn.Tanh(), lambda model: [(model(torch.ones(2)), samerun.step()) for _ in "ab"])

    assert shown(run).notes[0].startswith("There is no loss curve")
