"""Real commands and repositories. Scripts that only log spare the import of torch."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import samerun

PYTHON = shlex.quote(sys.executable)
TRAIN = """
    import pathlib, samerun
    from project import rate
    for step in range(100):
        samerun.log("x", rate * float(pathlib.Path("data/x.txt").read_text()))
        samerun.step()
"""


def git(*words):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def state():
    names = sorted(os.path.join(folder, n) for folder, _, files in os.walk(".") for n in files)
    return {name: (os.stat(name).st_size, os.stat(name).st_mtime_ns) for name in names}


@pytest.fixture
def commits(script, tmp_path, monkeypatch):
    """A history whose third commit cannot run, and whose fifth changes the result."""
    monkeypatch.chdir(tmp_path)
    # As with an editable install, the project is found by its absolute path.
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'src'}:{samerun.__path__[0]}/..")
    script(TRAIN, "train.py"), script("data", ".gitignore"), script("3", "data/x.txt")
    git("init", "--quiet")
    hashes = []
    for number, rate in enumerate(["1", "1.0", "1 / 0", "2 / 2", "2", "2.0"]):
        script(f"rate = {rate}", "src/project/__init__.py")
        git("add", "."), git("commit", "--quiet", "--message", f"Commit {number}")
        hashes.append(git("rev-parse", "HEAD"))
    return hashes


def test_bisect_names_the_commit_and_leaves_the_repository_alone(commits, cli):
    before = state()

    done = cli("explain", "--json", "--rev", "HEAD~5", "--bisect", f"{PYTHON} train.py")

    result = json.loads(done.stdout)
    assert (done.returncode, result["commit"]) == (1, commits[4])
    assert result["inquiry"]["commit_subject"] == "Commit 4"
    assert "[1] HEAD~5: 10 steps" in done.stderr
    assert state() == before


def test_an_uncommitted_change_is_no_commit_s_fault(commits, script):
    script("rate = 5", "src/project/__init__.py")

    result = samerun.explain(f"{PYTHON} train.py", rev=commits[4], bisect=True, progress=None)

    assert (result.verdict, result.commit) == ("different", None)
    assert "uncommitted changes" in str(result)


def test_bad_revisions_are_named(commits, monkeypatch, tmp_path_factory):
    command = f"{PYTHON} train.py"
    with pytest.raises(samerun.SamerunError, match="has no revision '--nothing'"):
        samerun.explain(command, rev="--nothing")
    with pytest.raises(samerun.SamerunError, match=r"exit status 1(.|\n)*ZeroDivisionError"):
        samerun.explain(command, rev=commits[2])
    git("checkout", "--quiet", commits[0])
    with pytest.raises(samerun.SamerunError, match="HEAD descends from"):
        samerun.explain(command, rev=commits[1], bisect=True)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    with pytest.raises(samerun.SamerunError, match="inside a git repository"):
        samerun.explain(command, rev="HEAD")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(samerun.SamerunError, match="needs git"):
        samerun.explain(command, rev="HEAD")


def test_a_reference_that_differs_from_itself_is_said_first(script, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    source = "import random, samerun; samerun.log('x', random.random())"
    command = [sys.executable, script(source)]

    result = samerun.explain(command, command, progress=None)

    assert result.verdict == "inconclusive"
    assert str(result).splitlines()[:2] == [
        "NOT DETERMINISTIC: the reference differs from itself",
        "  Confirmed: Python's random module is not seeded. Call random.seed.",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["python"], "give two commands"),
        (["python", "a.py", "python", "b.py"], "in quotes"),
        (["--bisect", "a", "b"], "needs --rev"),
        (["-o", ".", "a", "b"], "is not empty"),
        (["script.py", "b"], "Give the whole command"),
    ],
)
def test_bad_arguments_get_one_line(cli, script, words, message):
    script("")

    done = cli("explain", *words)

    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
