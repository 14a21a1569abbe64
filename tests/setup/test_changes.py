import runpy
import sys

import pytest
import torch

import samerun
from samerun.setup import changes as setup_changes

SCRIPT = """
    import random, sys, time, numpy, torch, samerun
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fc, self.act = nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU()
            self.drop = nn.Dropout(0.1)
            self.made_at, self.log_dir = time.time(), sys.argv[1]

        def forward(self, x):
            h = self.fc(self.norm(x))  # comment
            return x + self.drop(self.act(h))

    torch.set_float32_matmul_precision("highest")
    random.seed(5), numpy.random.seed(6), torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).train()
    model[1].norm.eps = 1e-5
    data, _ = samerun.split(torch.utils.data.TensorDataset(torch.randn(16, 4)), 0.25, seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    with samerun.record(sys.argv[1]) as run:
        run.watch(model)
        for (batch,) in torch.utils.data.DataLoader(data, 4):
            model(batch).pow(2).sum().backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad(), samerun.step()
"""


@pytest.fixture
def edited(script, folder, monkeypatch):
    def record(before="", after=""):
        run = folder()
        monkeypatch.setattr(sys, "argv", ["train.py", str(run)])
        runpy.run_path(str(script(SCRIPT.replace(before, after), f"{run.name}.py")))
        return run

    yield record
    torch.set_float32_matmul_precision("highest")


def test_two_recordings_of_one_script_show_no_change(script, python, tmp_path):
    for name, source in (("a", SCRIPT), ("b", SCRIPT.replace("# comment", "# another"))):
        assert python(script(source), name).returncode == 0

    assert samerun.compare(tmp_path / "a", tmp_path / "b").setup == ()
    environment = samerun.load(tmp_path / "a").setup["environment"].arguments
    assert (environment["seeds"], environment["torch"]["seed"]) == ({"python": 5, "numpy": 6}, 0)
    assert environment["packages"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("before", "after", "path", "values"),
    [
        ("eps = 1e-5", "eps = 1e-2", "model.1.norm.eps", (1e-5, 1e-2)),
        ("nn.ReLU()", "nn.GELU()", "model.0.act", ("ReLU", "GELU")),
        ("return x +", "return x -", "model.0.forward", None),
        ("lr=0.01", "lr=0.02", "optimizer.lr", (0.01, 0.02)),
        (
            "0.9**step",
            "0.5**step",
            "scheduler.lr_lambdas.0",
            ("lambda step: 0.9**step", "lambda step: 0.5**step"),
        ),
        ("seed=1", "seed=2", "loader.dataset.seed", (1, 2)),
        (".train()", ".eval()", "model.training", (True, False)),
        ('"highest"', '"high"', "environment.torch.float32_matmul_precision", ("highest", "high")),
        ("manual_seed(0)", "manual_seed(1)", "environment.torch.seed", (0, 1)),
    ],
)
def test_the_only_change_is_named_first(edited, before, after, path, values):
    result = samerun.compare(edited(), edited(before, after))

    first = result.setup[0]
    assert first.path == path
    if values is None:
        assert "    - return x + self.drop(self.act(h))\n    + return x - self" in str(result)
    else:
        assert (first.reference, first.candidate) == values


def test_changes_at_the_culprit_come_first(edited):
    both = "model[0].fc.note = 1; model[1].note = 1; model[1].norm.eps = 1e-2"

    result = samerun.compare(edited(), edited("model[1].norm.eps = 1e-5", both))

    assert [change.path for change in result.setup[:3]] == [
        "model.1.norm.eps",
        "model.1.note",
        "model.0.fc.note",
    ]
    assert "Why, probably\n  1.norm.eps" in str(result)


def test_described_and_traceable_objects_join_the_recording(folder):
    @samerun.traceable
    class Augment:
        def __init__(self, strength):
            pass

    def record(value):
        with samerun.record(folder()) as run:
            Augment(value)
            run.describe(config={"decay": value, "output_dir": f"out{value}"})
        return run.path

    assert [c.path for c in samerun.compare(record(1), record(2)).setup] == [
        "config.decay",
        "Augment.strength",
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("root_dir", ("data/v1", "data/v2")),
        ("budget", (1.6e9, 1.8e9)),
        ("rate", (0.1666666667, 0.1777777778)),
    ],
)
def test_settings_are_not_taken_for_output_folders_or_timestamps(folder, name, values):
    def record(value):
        with samerun.record(folder()) as run:
            run.describe(config={name: value})
        return run.path

    assert [c.path for c in samerun.compare(*map(record, values)).setup] == [f"config.{name}"]


def test_an_environment_on_one_side_only_is_a_change():
    environment = samerun.Table("environment", "Environment", "environment", "other", {}, False)

    (change,) = setup_changes.changes(
        samerun.Setup([environment], ["environment"]), samerun.Setup()
    )

    assert (change.path, change.candidate) == ("environment", "<absent>")


def test_a_dtype_is_named_first_and_once(watched):
    def run(dtype, note):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(5)))
        model.note = model[0].note = note
        return watched(model.to(dtype), lambda model: model(torch.ones(4, dtype=dtype) * note))

    changes = samerun.compare(run(torch.float32, 1), run(torch.bfloat16, 2)).setup

    assert "bfloat16" in changes[0].candidate
    assert "note" in changes[1].path


def test_the_version_of_the_culprit_s_library_comes_before_its_many_settings(watched, monkeypatch):
    library = type(sys)("shiny")
    monkeypatch.setitem(sys.modules, "shiny", library)

    def run(version):
        library.__version__ = f"{version}.0"
        model = type("Gain", (torch.nn.LeakyReLU,), {"__module__": "shiny"})(version / 10)
        vars(model).update({f"option_{number}": version + number for number in range(50)})
        return watched(model, lambda model: model(-torch.ones(4)))

    assert samerun.compare(run(1), run(2)).setup[0].path == "environment.packages.shiny"
