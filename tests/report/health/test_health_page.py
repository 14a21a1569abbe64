import math

import torch
from sample_pages import RESULTS
from torch import nn

import samerun
from samerun.core.text import plain
from samerun.report.health.page import _curve
from samerun.symptoms.result import TOTAL


def test_the_page_charts_the_run_and_marks_the_symptoms(visit, page):
    tab, result = visit(page("sick")), RESULTS["sick"]

    assert tab.text("h1").startswith("FAULT at step 0, weight update, in <img src=x")
    assert "*.norm.* were not recorded" in tab.text("header .caveat")
    assert tab.each("#curves .title") == ["Loss", "Gradient norm", "Update over weight"]
    pin, cross = tab.box("#curves .pin:nth-child(2) circle"), tab.box("#curves .cross")
    assert abs(pin["left"] + pin["right"] - cross["left"] - cross["right"]) < 4
    tab.click("#curves .pin:nth-child(2) circle")
    assert "NaN or infinity" in tab.text("details[open]:target")
    assert "\x1b" not in str(result)
    assert "<img" not in result._repr_html_()

    tab.hover(".by-step > svg", at=(0.25, 0.5))
    assert tab.text("#tip") == f"Step 1, loss: {result.history.loss[1]:.4g}"
    name, norms = next(iter(result.history.gradient_norms.items()))
    tab.hover(".map .row rect", at=(0.4, 0.5))
    assert tab.text("#tip") == f"Step 2, {plain(name)}: {norms[2]:.2g}"
    tab.hover(".map .row rect", at=(0.9, 0.5))
    assert tab.text("#tip").endswith(": NaN or infinity")
    assert len(tab.each("#curves + .map .row.fault")) == 1


def test_a_curve_passes_over_steps_with_no_figure_and_ends_at_a_nan():
    assert _curve("", [1, None, 2, None, math.nan, 3]).path.count("M") == 2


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
