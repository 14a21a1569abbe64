"""Runs that cannot be checked in full. These tests need no framework."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import samerun

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
OF_WEIGHTS = {"not_optimized", "lost_update", "no_gradient"}


def test_a_run_with_no_model_has_its_logged_values_checked(logged):
    healthy, broken = samerun.health(logged(0.5, 0.25)), samerun.health(logged(0.5, 9e30, math.inf))

    assert (healthy.exit_status, healthy.checked) == (0, ("nonfinite",))
    assert set(healthy.not_checked) == OF_WEIGHTS | {"spike"}
    assert "no watched model" in str(healthy)
    assert [(s.kind, s.step, s.names) for s in broken.faults] == [("nonfinite", 2, ("x",))]


def test_a_mask_and_a_best_loss_so_far_are_healthy(logged):
    assert samerun.health(logged(np.array([0, 1.0]), np.array([0, -np.inf]))).symptoms == ()
    assert samerun.health(logged(math.inf, math.inf, 0.5)).symptoms == ()


@pytest.mark.parametrize("values", [(), ("text", 3)])
def test_nothing_to_check(logged, values):
    result = samerun.health(logged(*values))

    assert (result.exit_status, result.checked, len(result.not_checked)) == (2, (), 5)
    assert str(result).startswith("INCONCLUSIVE")


@pytest.mark.parametrize("name", ["training-run", "ranks-run", "run"])
def test_a_run_of_an_early_release_says_what_it_lacks(name):
    result = samerun.health(FIXTURES / name)

    assert "nonfinite" in result.checked
    assert set(result.not_checked) >= OF_WEIGHTS
    assert name != "training-run" or (result.symptoms, "early release" in str(result)) == ((), True)


def test_a_killed_run_is_read_as_far_as_it_goes(logged):
    run = logged(0.5, math.nan, 0.5)
    (run / "rank-0" / "end.json").unlink()
    max((run / "rank-0" / "steps").iterdir()).unlink()

    result = samerun.health(run)

    assert (result.steps, [s.step for s in result.faults]) == (2, [1])
    assert "cut short: it was killed" in str(result)


def test_the_command(logged, cli, tmp_path):
    run = logged(0.5, math.nan)

    text, data = cli("health", run), cli("health", run, "--json", "--html", "page.html")

    assert (text.returncode, data.returncode) == (1, 1)
    assert text.stdout.startswith("FAULT at step 1")
    (symptom,) = json.loads(data.stdout)["symptoms"]
    assert symptom.keys() >= {"kind", "severity", "step", "module", "phase", "lines"}
    assert "FAULT at step 1" in (tmp_path / "page.html").read_text()


def test_a_damaged_run_is_an_error(logged):
    run = logged(0.5, 0.25)
    shutil.rmtree(run / "rank-0" / "steps")

    with pytest.raises(samerun.SamerunError, match="truncated"):
        samerun.health(run)


def test_a_file_of_tensors_is_not_called_healthy(tmp_path):
    np.save(tmp_path / "weights.npy", np.full(3, np.nan))

    for path in (tmp_path / "weights.npy", FIXTURES / "checkpoint"):
        with pytest.raises(samerun.SamerunError, match="not a recorded run"):
            samerun.health(path)
