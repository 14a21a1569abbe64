import json

import numpy as np
import pytest

import samerun


def test_exit_statuses(cli, logged):
    one = logged(np.float32([1, 2]))
    others = [one, logged(np.float32([1, 2.0000002])), logged(np.float32([1, 3])), logged(object())]

    results = [cli("diff", one, other) for other in others]

    assert [(done.returncode, done.stdout.split()[0].strip(":")) for done in results] == [
        (0, "IDENTICAL"), (0, "CLOSE"), (1, "DIFFERENT"), (2, "INCONCLUSIVE"),
    ]  # fmt: skip
    assert cli("diff", one, others[1], "--exact").returncode == 1
    assert (
        json.loads(cli("diff", one, others[2], "--atol", "1", "--json").stdout)["verdict"]
        == "close"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("diff run0 nowhere", "nowhere does not exist"),
        ("diff run0 .", "not a samerun run"),
        ("diff run0 run0 --rtol much", "--rtol"),
        ("diff run0 run0 --frobnicate", "--frobnicate"),
        ("show nowhere", "nowhere does not exist"),
        ("record -o run0 script.py", "not empty"),
        ("record -o run0 --overwrite nowhere.py", "nowhere.py does not exist"),
        ("record -o run0 --overwrite -m json.nowhere", "no module named json.nowhere"),
        ("record -o run0 --overwrite --budget lots script.py", "budget"),
        ("record -o run0 --overwrite", "name a script"),
        ("record -o . --overwrite script.py", "will not be replaced"),
        ("record -o script.py/run script.py", "Not a directory"),
    ],
)
def test_bad_input_gives_one_line_and_loses_nothing(cli, logged, script, words, cause):
    run = logged(1)
    script("print('ran')")

    done = cli(*words.split())

    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr
    assert len(samerun.load(run).entries) == 1


def test_show_lists_steps_and_entries(cli, logged):
    run = logged({"loss": 0.5, "note": "\x1b[31mé"}, np.arange(6).reshape(2, 3), level="digest")

    shown = cli("show", run, env={"PYTHONIOENCODING": "ascii"}).stdout

    assert "2 steps, 3 entries, complete" in shown
    assert "int64[2, 3]  0 to 5 (digest)" in shown
    assert "\x1b" not in shown
    assert "x.loss" not in cli("show", run, "--steps", "1").stdout


def test_debug_shows_the_traceback_and_the_cause(cli, tmp_path):
    (tmp_path / "bad.npz").write_text("not an archive")
    quiet, loud = (cli("show", "bad.npz", env={"SAMERUN_DEBUG": flag}) for flag in ("", "1"))

    assert (quiet.returncode, loud.returncode, quiet.stderr.count("\n")) == (2, 2, 1)
    assert "BadZipFile" in loud.stderr
    assert "direct cause" in loud.stderr
    assert loud.stderr.endswith(quiet.stderr)
