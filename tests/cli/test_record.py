import pytest

import samerun

PROBE = """
    import atexit, pickle, sys
    class Own: pass
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
    print(__name__, __file__, __package__, sys.argv, sys.path[0], sys.stdin.read())
    print({"numpy", "torch"} & set(sys.modules), sorted(globals()))
"""


@pytest.mark.parametrize("words", [["pkg/probe.py"], ["-m", "pkg.probe"], ["pkg"], ["-m", "pkg"]])
def test_a_program_runs_as_under_python(script, python, cli, words):
    script(PROBE, "pkg/probe.py")
    script(PROBE, "pkg/__main__.py")
    words = [*words, "-o", "x", "--help", "-m", "--", "--level"]

    plain, recorded = (
        python(*words, input="typed"),
        cli("record", "-o", "run", *words, input="typed"),
    )

    assert (recorded.returncode, recorded.stdout, recorded.stderr) == (0, plain.stdout, "")


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "sys.exit('bye')",
        "sys.exit(0)",
        "{}['key']",
        "raise KeyboardInterrupt",
        "def",
    ],
)
def test_the_ending_comes_through_unchanged(script, python, cli, tmp_path, ending):
    path = script(f"import sys, samerun\nsamerun.log('x', 1)\n{ending}\n")

    plain, recorded = python(path), cli("record", "-o", "run", path)

    assert (recorded.returncode, recorded.stderr) == (plain.returncode, plain.stderr)
    assert samerun.load(tmp_path / "run").complete == (plain.returncode == 0)


@pytest.mark.parametrize("words", [["pkg"], ["-m", "pkg"], ["pkg.zip"]])
def test_a_folder_that_cannot_run_leaves_the_old_run(script, python, cli, logged, words):
    script("", "pkg/train.py")
    python("-m", "zipfile", "-c", "pkg.zip", "pkg")
    old = logged(1)

    done = cli("record", "-o", old, "--overwrite", *words)

    assert (done.returncode, "no __main__.py" in done.stderr) == (2, True)
    assert len(samerun.load(old).entries) == 1


def test_late_threads_and_a_changed_directory(script, cli, tmp_path):
    source = """
        import os, threading, samerun
        os.chdir("/")
        threading.Timer(0.2, samerun.log, ("late", 1)).start()
    """
    cli("record", "-o", "run", script(source))

    assert [entry.name for entry in samerun.load(tmp_path / "run").entries] == ["late"]


TRAINING = """
    import sys, torch, samerun
    from torch import nn

    class Data(torch.utils.data.Dataset):
        transform = nn.Tanh()
        def __len__(self): return 8
        def __getitem__(self, index):
            samerun.log("in worker", index)
            return self.transform(torch.full((2,), float(index)))

    torch.manual_seed(0)
    teacher, student = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    for number, batch in enumerate(torch.utils.data.DataLoader(Data(), 2, num_workers=2)):
        loss = nn.MSELoss()(student(batch), teacher(input=batch))
        loss.backward()
        optimizer.step()
        samerun.log("loss", loss)
        if number == 1 and "own" in sys.argv:
            samerun.step()
"""


@pytest.mark.parametrize(("words", "steps"), [([], [0, 1, 2, 3]), (["own"], [0, 1, 2, 2])])
@pytest.mark.framework
def test_models_and_steps_are_found_unasked(script, cli, tmp_path, words, steps):
    done = cli("record", "-o", "run", script(TRAINING), *words)

    entries = samerun.load(tmp_path / "run").entries
    assert (done.returncode, done.stderr) == (0, "")
    assert list(dict.fromkeys(e.model for e in entries)) == ["model", "model_1", "MSELoss", None]
    assert [(e.name, e.step) for e in entries if e.kind == "value"] == [("loss", n) for n in steps]


@pytest.mark.framework
def test_eager_sees_inside_compiled_code(script, cli, tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(2))
    """
    for run, flags in (("outside", []), ("inside", ["--eager"])):
        assert cli("record", "-o", run, *flags, script(source)).returncode == 0

    outputs = [
        [entry.name for entry in samerun.load(tmp_path / run).entries if entry.kind == "output"]
        for run in ("outside", "inside")
    ]
    assert outputs == [["output"], ["0.output", "output"]]
