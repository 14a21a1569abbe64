"""`health` on a command. Each run of one costs a Python with torch, so these tests are few."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import samerun

ROOT = Path(__file__).parents[2]
PYTHON = shlex.quote(sys.executable)


@pytest.mark.framework
def test_health_goes_from_the_command_to_the_line(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)

    result = samerun.health(f"{PYTHON} examples/nan_loss.py", output=tmp_path / "run")

    (fault,) = result.faults
    assert (fault.step, fault.phase, fault.module, fault.kept) == (37, "backward", "distance", True)
    assert [(line.file, line.text) for line in fault.lines] == [
        ("examples/nan_loss.py", "return (squares + EPSILON).sqrt()")
    ]
    assert result.not_covered == [
        "It was stopped after 57 steps, as its weights had been NaN for 20."
    ]


CRASHES = """
    import os, samerun
    first = not os.path.exists("ran")
    open("ran", "w")
    for loss in [0.5, 0.25, float("nan" if first else 0)]:
        samerun.log("loss", loss)
        samerun.step()
    raise RuntimeError("the loss is bad")
"""


def test_a_command_that_crashes_and_does_not_repeat_itself(script, cli):
    script(CRASHES)

    done = cli("health", f"{PYTHON} script.py", "--json")

    result = json.loads(done.stdout)
    assert (done.returncode, result["cut_short"]) == (1, "the command failed with exit status 1")
    assert [(s["step"], s["lines"]) for s in result["symptoms"]] == [(2, [])]
    assert result["output"].endswith("RuntimeError: the loss is bad")
    assert "did not show the same fault" in result["not_covered"][-1]


def test_ctrl_c_reports_the_steps_so_far(script, cli):
    script(
        """
        import os, signal, time, samerun
        samerun.log("loss", float("nan"))
        samerun.step()
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
        """
    )

    done = cli("health", f"{PYTHON} script.py")

    assert (done.returncode, done.stdout[:15]) == (130, "FAULT at step 0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runs/nowhere", "runs/nowhere does not exist"),
        ("script.py", 'Give its command: "python script.py"'),
        ("", "the command is empty"),
        (f"{PYTHON} -c 'print(1 / 0)'", "ZeroDivisionError"),
        (f"{PYTHON} -c pass", "called no model"),
    ],
)
def test_what_is_neither_a_run_nor_a_training(text, message, script, tmp_path, monkeypatch):
    script("")
    monkeypatch.chdir(tmp_path)

    with pytest.raises(samerun.SamerunError, match=re.escape(message)):
        samerun.health(text)


def test_a_diff_mentions_a_fault_that_both_runs_share(logged, cli):
    broken, twin, healthy = logged(0.5, float("nan")), logged(0.5, float("nan")), logged(0.5, 0.25)

    shared, alone = cli("diff", broken, twin), cli("diff", broken, healthy, "--json")

    assert shared.returncode == 0
    assert "Both runs have a fault at step 1, forward pass, in x: NaN" in shared.stdout
    assert json.loads(alone.stdout)["shared_faults"] == []
