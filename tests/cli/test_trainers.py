import pytest
from jobs import TESTS

import samerun

SCRIPT = TESTS / "scripts" / "trainers.py"


@pytest.mark.parametrize(
    ("words", "module", "calls"),
    [
        (["trainer"], "transformer.h.1.ln_2", [2, 2, 2]),
        (["lightning", "self"], "body.1", [3, 2, 3, 2, 1]),  # with its validation passes
        (["generate"], "transformer.h.1.ln_2", [4]),
    ],
)
@pytest.mark.framework
def test_an_unchanged_script_is_recorded_and_its_fault_found(
    cli, python, tmp_path, words, module, calls
):
    plain = python(SCRIPT, *words, env={"PYTHONHASHSEED": "0"})
    good = cli("record", "-o", "good", SCRIPT, *words, env={"PYTHONHASHSEED": "0"})
    cli("record", "-o", "bad", SCRIPT, *words, "fault", env={"PYTHONHASHSEED": "1"})

    comparison = samerun.compare(tmp_path / "good", tmp_path / "bad")
    run = samerun.load(tmp_path / "good")
    steps = [
        entry.step
        for entry in run.entries
        if (entry.kind, entry.name) == ("output", f"{module}.output")
    ]

    assert good.stdout.splitlines()[-1] == plain.stdout.splitlines()[-1], good.stderr
    assert "samerun" not in good.stderr.replace(str(TESTS.parent), "")
    assert [steps.count(step) for step in run.steps[0]] == calls
    assert (comparison.culprit.module, comparison.culprit.cause) == (module, "forward")
    assert [c.path for c in comparison.setup if "environment" not in c.path] == [
        f"model.{module}.eps"
    ]
    assert samerun.compare(run, run).verdict == "identical"


@pytest.mark.parametrize("trainer", ["trainer", "lightning"])
@pytest.mark.framework
def test_a_changed_setting_is_named_as_such(cli, tmp_path, trainer):
    cli("record", "-o", "good", SCRIPT, trainer)
    for change, step, reason, words in [
        ("decay", 1, "settings", "weight_decay=0.01 -> weight_decay=0.1"),
        ("warmup", 2, "settings", "lr="),
        ("clip", 1, "gradient", "constant factor, 2"),
    ]:
        cli("record", "-o", change, SCRIPT, trainer, change)
        result = samerun.compare(tmp_path / "good", tmp_path / change)

        assert (result.culprit.step, result.culprit.model, result.culprit.reason) == (
            step,
            "model",
            reason,
        )
        assert words in str(result)
