import shlex
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

import samerun
from samerun.core.errors import CommandError
from samerun.recording.processes import Command
from samerun.workflows.commands import record_command

PYTHON = shlex.quote(sys.executable)
ENDLESS = """
    import itertools, samerun
    for number in itertools.count():
        try:
            samerun.log("number", number)
            samerun.step()
        except {caught}:
            pass
"""


def values(path):
    return [(entry.step, entry.array().item()) for entry in samerun.load(path).entries]


@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
def test_a_shell_script_s_python_is_recorded_and_stopped(cli, script, tmp_path, caught):
    script(ENDLESS.format(caught=caught))
    script(f"{PYTHON} script.py && echo after", "my job.sh")

    done = cli("record", "-o", "run", "--stop-after", 2, "--exec", "sh 'my job.sh'")

    run = samerun.load(tmp_path / "run")
    assert (done.returncode, done.stdout, done.stderr) == (0, "after\n", "")
    assert values(run.path) == [(0, 0), (1, 1)]
    assert (run.complete, run.coverage.stopped_at) == (True, 2)
    assert "stopped after 2 steps" in cli("show", "run").stdout


def test_the_keywords_run_a_command_and_end_a_block(script, folder, logged):
    samerun.record(
        path := folder(), exec=[sys.executable, script(ENDLESS.format(caught="()"))], stop_after=1
    )

    assert values(path) == [(0, 0)]
    assert values(logged(5, 6, 7, stop_after=2)) == [(0, 5), (1, 6)]


def test_commands_are_split_as_a_shell_would_and_run_without_one():
    command = Command.parse("env A=1 B='x y' python \"a b.py\" '&&' $HOME")

    assert command.words == ("python", "a b.py", "&&", "$HOME")
    assert command.variables == {"A": "1", "B": "x y"}
    for text, message in [("a && b", "without a shell"), ("'a", "split"), (" ", "empty")]:
        with pytest.raises(samerun.SamerunError, match=message):
            Command.parse(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('loading'); 1 / 0", r"exit status 1. Its last output:\n.*loading(.|\n)*ZeroDiv"),
        ("print('done')", r"called no model(.|\n)*done"),
        ("import time; print('waits', flush=True); time.sleep(60)", r"still running(.|\n)*waits"),
    ],
)
def test_a_command_that_gives_no_run_is_quoted(script, folder, source, message):
    with pytest.raises(CommandError, match=message):
        record_command([sys.executable, script(source)], folder(), timeout=3)


def test_an_environment_that_lacks_a_package_is_told_what_to_install(script, folder, tmp_path):
    venv.create(tmp_path / "bare")
    command = [tmp_path / "bare/bin/python", script(ENDLESS.format(caught="()"))]

    with pytest.raises(CommandError, match=r"bare/bin/python -m pip install ml_dtypes msgspec"):
        record_command(command, folder(), stop_after=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_every_process(script, tmp_path, number):
    script("""
        import pathlib, subprocess, time
        worker = subprocess.Popen(["sleep", "60"], start_new_session=True)
        print("epoch 1", flush=True)
        pathlib.Path("started").touch()
        time.sleep(60)
    """)
    program = f"""if True:
        import pathlib, signal
        from samerun.workflows.commands import record_command
        signal.signal(signal.SIGINT, signal.default_int_handler)
        record_command([{sys.executable!r}, "script.py"], pathlib.Path("run"))
    """
    with psutil.Popen([sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.PIPE) as job:
        while not (tmp_path / "started").exists() and job.poll() is None:
            time.sleep(0.05)
        family = job.children(recursive=True)
        job.send_signal(number)

        assert b"| epoch 1" in job.communicate()[1]
    assert len(family) == 2
    assert not [one for one in family if one.is_running() and one.status() != "zombie"]


@pytest.mark.parametrize("how", [("script.py",), ("--exec", f"{PYTHON} script.py")])
def test_a_script_that_records_for_itself_fills_both_runs(cli, script, tmp_path, how):
    script("""
        import samerun
        with samerun.record("inner"):
            samerun.log("a", 1)
    """)

    assert cli("record", "-o", "outer", *how).returncode == 0
    assert values(tmp_path / "inner") == values(tmp_path / "outer") == [(0, 1)]
    assert samerun.load(tmp_path / "outer").complete


def test_a_step_that_never_ends_survives_a_kill(python, script, tmp_path):
    source = """
        import glob, os, time, numpy, samerun
        with samerun.record("run"):
            for number in range(2):
                samerun.log("x", numpy.full(200, number))
                while not glob.glob(f"run/rank-0/tensors/sketches-*-{number}.safetensors"):
                    time.sleep(0.05)
            time.sleep(0.5)
            os.kill(os.getpid(), 9)
    """
    python(script(source))

    run = samerun.load(tmp_path / "run")
    assert [entry.array().sum() for entry in run.entries] == [0, 200]
    assert not run.complete


def test_steps_that_a_run_was_stopped_before_are_no_difference(logged):
    stopped = logged(5, 6, 7, stop_after=2)

    result = samerun.compare(logged(5, 6, 7), stopped)

    assert result.verdict == "identical"
    assert "Steps from 2 on, where one run was stopped." in result.not_covered
    assert samerun.compare(logged(5), stopped).verdict == "different"
    assert samerun.compare(logged(5, 0, 7), stopped).verdict == "different"
