"""The seams. `lint-imports` holds the direction of imports."""

import re
import shutil
import textwrap
from pathlib import Path

import pytest

import samerun

SOURCE = Path(samerun.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture
def with_new_file(tmp_path, script, python):
    """Run a program against a copy of samerun that has one more file."""

    def run(path, source, program):
        copy = shutil.copytree(SOURCE, tmp_path / "site" / "samerun")
        (copy / path).write_text(textwrap.dedent(source))
        done = python(script(program), env={"PYTHONPATH": str(copy.parent)})
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_an_array_type_takes_one_file(with_new_file, script):
    script("class Grid:\n    def __init__(self, *cells): self._cells = cells", "toy.py")
    adapter = """
        import numpy as np, toy
        from samerun.core.protocols import ArrayAdapter

        class Grids(ArrayAdapter):
            def recognises(self, cls): return issubclass(cls, toy.Grid)
            def to_numpy(self, value): return np.array(value._cells, np.float32)

        ADAPTERS = [Grids()]
    """
    program = """
        import samerun, toy
        for path, cell in (("a", 2), ("b", 3)):
            with samerun.record(path):
                samerun.log("x", {"grid": toy.Grid(1, cell)})
        first = samerun.compare("a", "b").first
        print(first.name, first.index, samerun.assert_same(toy.Grid(1), toy.Grid(1)).verdict)
    """

    assert with_new_file("adapters/toy.py", adapter, program) == ["x.grid (1,) identical"]


def test_a_watcher_takes_one_file(with_new_file, script):
    script(
        """
        class Gain:
            def __init__(self, gain): self.gain = gain
            def __call__(self, x): return x * self.gain
        """,
        "toy.py",
    )
    script("import sys, toy\ntoy.Gain(int(sys.argv[1]))(2.0)", "train.py")
    watcher = """
        import toy
        from samerun.core.protocols import Site, Watcher

        class GainWatcher(Watcher):
            finds_models = True
            recognises = staticmethod(lambda model: isinstance(model, toy.Gain))

            def watch(self, model, name): self.watch_everything()
            def close(self): toy.Gain.__call__ = self.plain

            def watch_everything(self):
                self.plain, site = toy.Gain.__call__, Site("model", "", "Gain")
                def call(model, x):
                    self.sink.add("input", site, "input.x", x)
                    self.sink.add("output", site, "output", result := self.plain(model, x))
                    return result
                toy.Gain.__call__ = call

        WATCHER = GainWatcher
    """
    program = """
        import subprocess, sys, samerun, toy
        with samerun.record("a") as run:
            run.watch(toy.Gain(2))(2.0)
        subprocess.run([sys.executable, "-m", "samerun", "record", "-o", "b", "train.py", "3"])
        culprit = samerun.compare("a", "b").culprit
        print(culprit.module_type, culprit.cause)
    """

    assert with_new_file("watchers/toy.py", watcher, program) == ["Gain forward"]


def test_the_way_of_a_tensor_never_turns_back():
    way = (DOCS / "architecture.md").read_text().partition("## The way of a tensor")[2]
    files = re.findall(r"^\d+\. `([\w/]+\.py)`", way.partition("\n## ")[0], re.M)
    folders = [str(Path(file).parent) for file in files]
    visits = [folder for n, folder in enumerate(folders) if folders[n - 1] != folder]

    assert len(files) > 10
    assert all((SOURCE / file).is_file() for file in files)
    assert len(visits) == len(set(visits))
