import math

import torch
from sick import fit, network
from torch import nn

import samerun
from samerun.symptoms.result import TOTAL

HOSTILE = "<img src=x onerror=alert(1)>\x1b[31m"


def test_the_page_charts_the_run_and_marks_the_symptoms(folder, tmp_path, visit):
    model = nn.Sequential()
    model.add_module(HOSTILE, network(torch.sqrt, [4]))
    optimizer = torch.optim.SGD(model[0].last.parameters(), 0.1)
    result = samerun.health(fit(folder(), model, 6, optimizer))
    result.save(tmp_path / "health.html")

    page = visit(tmp_path / "health.html")

    assert page.inner_text("h1").startswith("FAULT at step 0, weight update, in <img src=x")
    assert page.locator("#curves .title").all_text_contents() == [
        "Loss", "Gradient norm", "Update over weight",
    ]  # fmt: skip
    assert page.locator(".map").first.locator(".row.fault").count() == 2
    pin = page.locator("#curves .pin").nth(1)
    crosses = page.locator("#curves .cross").first.bounding_box()
    assert abs(pin.bounding_box()["x"] - crosses["x"]) < 10
    pin.click()
    assert "NaN or infinity" in page.inner_text("details:target")
    assert "\x1b" not in str(result)
    assert "<img" not in result._repr_html_()


def test_the_history_holds_the_runs_own_figures(watched, monkeypatch):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(12):
            optimizer.zero_grad()
            model(torch.tensor([3.0, 4.0]) * (100 if step == 7 else 1)).sum().backward()
            optimizer.step()
            samerun.step()

    monkeypatch.setattr("samerun.symptoms.history.COLUMNS", 4)
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[60.0, 80.0]])

    history = samerun.health(watched(model, program, level="digest")).history

    assert (history.steps, history.loss[0]) == ((0, 3, 6, 9), 500)
    assert [round(norm) for norm in history.gradient_norms[TOTAL]] == [5, 5, 500, 5]
    assert math.isclose(history.update_sizes["model"][0], 5e-3 / 100, rel_tol=0.01)
