import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import samerun
from samerun import ComponentError, InputFile, OutputFile, component

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(max_size=4)
NESTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=12,
)


@component
def echo(value, y: bool = True, maybe: int | None = 3) -> list:
    return [value, y, maybe]


@given(NESTS, st.booleans(), st.none() | st.integers())
@example(
    ["$$", "$(HOME)", "{{ x }}", "-x", "`id`", "\ud800", 2**53 + 1, "x" * 200_000], False, None
)
def test_running_equals_calling(value, y, maybe):
    assert ascii(echo.run(value, y=y, maybe=maybe)) == ascii(echo(value, y=y, maybe=maybe))


def test_arrays_and_tensors_travel():
    values = [
        np.arange(6).reshape(2, 3).T,
        np.float32(1.5),
        np.ones(2, ml_dtypes.bfloat16),
        torch.ones(2, 0),
        torch.eye(2).bfloat16().t(),
    ]

    back = echo.run(values)[0]

    assert list(map(type, back)) == list(map(type, values))
    samerun.assert_same(values, back, exact=True)


class Stats(NamedTuple):
    text: str
    size: int


@component
def copy(text: InputFile["Text"], out: OutputFile, die: Any = None) -> Stats:  # noqa: F821
    Path(out).write_text(Path(text).read_text().upper())
    if die:
        raise KeyError(die)
    return Stats(Path(out).suffix, os.getpid())


def test_files_named_results_and_the_cache(tmp_path):
    source, out, cached = tmp_path / "in", tmp_path / "new" / "out.txt", copy.using(cache=True)
    source.write_text("a")
    first = cached.run(source, out)
    out.unlink()

    assert cached.run(source, out) == first
    assert (first.text, out.read_text()) == (".txt", "A")
    source.write_text("b")
    with pytest.raises(ComponentError):
        cached.run(source, out, die=1)
    assert out.read_text() == "A"
    assert cached.run(source, out).size != first.size
    assert len(list(tmp_path.glob("cache/results/*"))) == 2


def test_the_cache_follows_the_reached_code_only(modules):
    source = "import os\nN = 1\ndef f() -> list:\n    return [N, os.getpid()]\n"

    first, moved, changed = (
        component(modules(text).f).using(cache=True).run()
        for text in (source, f"OTHER = 2\n{source}", source.replace("1", "22"))
    )

    assert first == moved
    assert changed[0] == 22


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: echo.run(), "needs value"),
        (lambda: echo.run(1, y=1), "y must be of type bool"),
        (lambda: echo.run(1, maybe=True), "maybe must be of type int"),
        (lambda: echo.run(1, other=1), "other is not one of"),
        (lambda: echo.run(object()), "value: a object cannot be passed"),
        (lambda: echo.map([1, 2], y=[True]), "equal length"),
        (lambda: echo.map("ab"), "a list for value"),
        (lambda: echo.using(runner="cloud"), "runner"),
        (lambda: echo.using(packages=["x; rm -r y"]), "not a requirement"),
        (lambda: copy.run("nowhere", "out"), "text: nowhere does not exist"),
    ],
)
def test_bad_arguments_name_their_port(call, words):
    with pytest.raises(samerun.SamerunError, match=words):
        call()


@component
def misbehave(how: str, note: str = "") -> int:
    if note:
        Path(note).write_text(str(subprocess.Popen(["sleep", "60"]).pid))
    if how == "raise":
        return 1 // 0
    {
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: os._exit(0),
        "hang": lambda: time.sleep(60),
        "fine": int,
    }[how]()
    return 1


def has_ended(pid):
    for _ in range(100):
        state = subprocess.run(
            ["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True
        ).stdout
        if state[:1] in ("", "Z"):
            return True
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", rf'File "{__file__}", line \d+, in misbehave\n +return 1 // 0'),
        ("kill", "SIGKILL"),
        ("exit", "no result"),
        ("hang", "timed out"),
    ],
)
def test_a_failure_leaves_no_process_and_caches_nothing(tmp_path, how, words):
    with pytest.raises(ComponentError, match=words):
        misbehave.using(timeout=3, cache=True).run(how, str(tmp_path / "pid"))

    assert has_ended((tmp_path / "pid").read_text())
    assert not (tmp_path / "cache").exists()


def test_a_task_ends_with_a_killed_parent(python, script, tmp_path):
    source = """
        import os, pathlib, time, samerun
        @samerun.component
        def f():
            pathlib.Path("pid").write_text(str(os.getpid()))
            os.kill(os.getppid(), 9)
            time.sleep(60)
        f.run()
    """
    python(script(source))

    assert has_ended((tmp_path / "pid").read_text())


def test_a_map_keeps_order_and_the_other_results():
    assert [row[0] for row in echo.map(range(7))] == list(range(7))
    with pytest.raises(ComponentError, match="1 of 3 tasks failed") as caught:
        misbehave.map(["fine", "kill", "fine"])

    assert caught.value.results[::2] == [1, 1]


def test_record_brings_back_a_run(tmp_path):
    def f(eps: float) -> float:
        samerun.log("eps", eps)
        return torch.nn.LayerNorm(2, eps)(torch.arange(2.0))[0].item()

    component(f).using(record=tmp_path / "runs").map([1e-5, 1e-2])

    result = samerun.compare(tmp_path / "runs" / "0", tmp_path / "runs" / "1")
    assert (result.first.name, result.findings[-1].name, result.setup[0].path) == (
        "eps",
        "output",
        "model.eps",
    )


def test_the_command_builds_and_runs(cli, script):
    source = """
        from typing import NamedTuple
        print("importing")
        def f(n: int, flag: bool, rest: list, note="") -> NamedTuple("Out", [("n", int), ("all", list)]):
            print("running")
            return n + 1, [flag, rest, note]
    """
    script(source, "work.py")
    words = ["n=9007199254740992", "flag=False", "rest=[1.0]", "note=$(id)="]
    assert cli("component", "build", "work.py:f", "-o", "c.yaml").returncode == 0

    for target in ("work.py:f", "c.yaml"):
        assert json.loads(cli("component", "run", target, *words).stdout) == {
            "n": 2**53 + 1,
            "all": [False, [1.0], "$(id)="],
        }
    bad = cli("component", "run", "c.yaml", "n=1.5")
    assert (bad.returncode, bad.stderr) == (2, "samerun: n must be of type int, not '1.5'\n")


def test_across_finds_numpys_change_of_scalar_promotion(cli, script, tmp_path):
    source = """
        import numpy as np, samerun
        def f() -> float:
            samerun.log("scaled", np.float32(3) + 1e-9 - 3)
            return 1.0
    """
    words = [
        "across",
        f"{script(source, 'work.py')}:f",
        "--env",
        "numpy==1.26.4",
        "--env",
        "numpy==2.4.6",
    ]

    done = cli(*words)

    assert done.returncode == 1, done.stderr
    assert "in scaled" in done.stdout
    assert "Why, probably\n  environment.packages.numpy " in done.stdout
    again = cli(*words, env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""})
    assert again.stdout == done.stdout
    assert len(list(tmp_path.glob("cache/environments/*/ready"))) == 2
