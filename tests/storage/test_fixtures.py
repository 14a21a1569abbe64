"""Stored runs and checkpoints of each format version. Never rewrite one: add the next beside it."""

import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from jobs import as_rank

import samerun

FIXTURES = Path(__file__).parent.parent / "fixtures"
WAVE = ((np.arange(600_000) * 7919) % 1013 - 500).astype(np.float32)


def model():
    linear = torch.nn.Linear(2, 2)
    linear.load_state_dict({"weight": torch.tensor([[1.0, 2], [3, 4]]), "bias": torch.ones(2)})
    return torch.nn.Sequential(linear, torch.nn.ReLU())


def record(path, scale=1):
    with samerun.record(path, steps=[0]) as run:
        run.leave_out_of_setup("git", "argv", "variables", "os", "cpu", "packages")
        run.describe(config={"rate": 0.5})
        run.watch(model())(torch.ones(1, 2)).sum().backward()
        samerun.log(
            "v", [1.5, "é", None, 2**70, [], np.ones(3, ml_dtypes.bfloat16), np.array([1j, 2])]
        )
        samerun.step()
        samerun.log(
            "digests",
            [WAVE * np.float32(scale), WAVE[:999].astype(np.float64), np.array([np.nan, 1])],
        )
    return path


def members(steps):
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5)
    for _ in range(steps):
        net(torch.ones(1, 2)).sum().backward()
        optimizer.step()
    state = {
        "array": np.full(5000, steps, np.int32),
        "history": [(n, float("inf")) for n in range(steps)],
    }
    return {"model": net, "optimizer": optimizer, "state": state}


@pytest.mark.parametrize("version", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole(version, folder):
    stored = samerun.load(version / "run")

    assert samerun.compare(stored, record(folder())).verdict == "identical"
    for old, new in zip(stored.entries, samerun.load(record(folder())).entries, strict=True):
        assert not old.full or np.array_equal(old.array(), new.array())
    assert stored.setup["config"].arguments == {"rate": 0.5}
    # Sketches must stay comparable across releases.
    assert samerun.compare(stored, record(folder(), 1 + 2**-22)).verdict == "close"


@pytest.mark.parametrize("version", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_checkpoint_restores(version, tmp_path):
    fresh, expected = members(0), members(2)

    assert (
        samerun.Checkpoint(
            shutil.copytree(version / "checkpoint", tmp_path / "c"), **fresh
        ).restore()
        == 2
    )

    for name in ("model", "optimizer"):
        samerun.assert_same(expected[name].state_dict(), fresh[name].state_dict(), exact=True)
    samerun.assert_same(expected["state"], fresh["state"], exact=True)


def test_the_ranks_of_format_1_open(folder):
    linear = torch.nn.Linear(2, 3)
    linear.load_state_dict({"weight": torch.arange(6.0).reshape(3, 2), "bias": torch.ones(3)})
    with samerun.record(folder()) as run:
        run.watch(linear)(torch.tensor([[1.0, 1], [2, 2]])).mean(0).sum().backward()
        samerun.log("sum", torch.full((2,), 3.0))
    own, saved = {}, FIXTURES / "format-1" / "ranks-checkpoint"

    assert samerun.compare(FIXTURES / "format-1" / "ranks-run", run.path).verdict == "identical"
    with (
        as_rank(1, 2),
        pytest.warns(samerun.SamerunWarning, match="model: saved, but not a member"),
    ):
        assert (samerun.Checkpoint(saved, own=own).restore(), own) == (1, {"rank": 1})
    weights = [e for e in samerun.load(saved).entries if e.name == "model.weight"]
    assert [(e.shard.offset, e.array().tolist()) for e in weights] == [
        ((0, 0), [[0, 1], [2, 3]]),
        ((2, 0), [[4, 5]]),
    ]


def test_a_run_from_before_optimizers_were_recorded_still_compares(python, tmp_path):
    stored, program = (
        FIXTURES / "format-1" / name for name in ("training-run", "programs/training.py")
    )
    for name, rate in (("same", 0.125), ("other", 0.25)):
        python("-B", program, name, rate, check=True)

    same, other = (samerun.compare(stored, tmp_path / name) for name in ("same", "other"))

    assert (same.verdict, samerun.compare(tmp_path / "same", stored).verdict) == ("identical",) * 2
    assert same.counts["identical"] == len(samerun.load(stored).entries)
    assert "An earlier samerun recorded no losses" in same.not_covered[0]
    assert (other.culprit.step, other.culprit.cause, other.culprit.reason) == (1, "update", None)

    later = FIXTURES / "format-1" / "optimizer-run"  # the same program, with its optimizer's steps
    assert samerun.compare(later, tmp_path / "same", verify=True).verdict == "identical"
    assert samerun.compare(later, tmp_path / "other").culprit.reason == "settings"
    assert [step for step, _ in samerun.load(later).losses] == [0, 1]


def test_a_stored_pickle_loads(python):
    programs = FIXTURES / "format-1" / "programs"
    source = f"""if True:
        import pickle, samerun
        square = pickle.load(open({str(programs / "square.pickle")!r}, "rb"))
        print(square.area, samerun.describe(square).tables[0].arguments)
    """
    done = python("-B", "-c", source, env={"PYTHONPATH": str(programs)})

    assert done.stdout == "9 {'side': 3}\n", done.stderr


def test_a_stored_component_runs_and_records(folder):
    area = samerun.load_component(FIXTURES / "format-1" / "programs" / "area.yaml")

    assert area.using(record=(path := folder())).run(side=4) == 16
    assert [entry.name for entry in samerun.load(path).entries] == ["side", "output"]


if __name__ == "__main__":  # writes the fixture of a new version
    record(FIXTURES / sys.argv[1] / "run")
    samerun.Checkpoint(FIXTURES / sys.argv[1] / "checkpoint", **members(2)).save(2)
