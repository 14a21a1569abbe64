"""Real processes on gloo. The jobs themselves assert that recording adds no collective and
changes no bit, and that a sharded checkpoint resumes exactly."""

import re
import shutil

import numpy as np
import pytest
import torch
from jobs import LOOPBACK, TESTS, launch, torchrun
from models import Net

import samerun

pytestmark = pytest.mark.xdist_group("gloo")
EXAMPLE = TESTS.parent / "examples" / "train_ddp.py"
JOBS = {
    1: "plain plain+eps plain+twice",
    2: "fsdp fsdp+turns fsdp+blocks fsdp+moved fsdp+turns+eps fsdp+spoilt fsdp+turns+spoilt "
    "fsdp+digest ddp+turns tp log_placements replay resume save_on_rank_zero "
    "save_distributed "
    "ddp+turns+twice fsdp+turns+twice ddp+turns+twice+unsynced fsdp+turns+twice+unsynced",
    4: "hsdp+turns log_placements",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for size, words in JOBS.items():
        assert launch(folder, size, TESTS / "scripts" / "sharded.py", *words.split()) == [0] * size
    return folder


def test_torchrun_finds_one_ranks_data_and_a_skipped_sync(python, cli, tmp_path):
    for name, fault in [("good", []), ("data", ["--fault", "data"]), ("sync", ["--fault", "sync"])]:
        done = python(
            *torchrun(2),
            "-m",
            "samerun",
            "record",
            "-o",
            f"runs/{name}",
            EXAMPLE,
            *fault,
            env=LOOPBACK,
        )
        assert done.returncode == 0, done.stderr

    data = cli("diff", "runs/good", "runs/data")
    sync = cli("diff", "runs/sync", "--across-ranks", "--html", "sync.html")

    assert data.stdout.startswith("DIFFERENT from step 2, rank 1, input data")
    assert sync.stdout.startswith("DIFFERENT from step 3, rank 1, weight update, in 0 (Linear)")
    assert (data.returncode, sync.returncode) == (1, 1)
    assert cli("diff", "runs/data", "--across-ranks").stdout.startswith("IDENTICAL: 20 entries")
    changes = samerun.compare(tmp_path / "runs/good", tmp_path / "runs/data").setup
    assert [change.path for change in changes] == ["environment.argv.--fault"]
    manual = re.sub(r"\d[\d.,e-]*", "#", (TESTS.parent / "docs" / "distributed.md").read_text())
    assert re.sub(r"\d[\d.,e-]*", "#", sync.stdout.partition("\n")[0]) in manual


@pytest.mark.parametrize("run", ["fsdp-2", "fsdp+turns-2", "fsdp+blocks-2", "tp-2", "hsdp+turns-4"])
def test_a_sharded_run_matches_one_process(runs, run):
    for comparison in (
        samerun.compare(runs / "plain-1", runs / run),
        samerun.compare(runs / run, runs / "plain-1"),
    ):
        assert comparison.exit_status == 0, comparison
        assert sum(comparison.counts.values()) == len(samerun.load(runs / "plain-1").entries)


@pytest.mark.parametrize(
    ("reference", "candidate", "culprit"),
    [
        ("plain-1", "fsdp+moved-2", (0, 0, "embed", "parameter")),
        ("plain-1", "fsdp+turns+eps-2", (0, 0, "blocks.1.norm", "forward")),
        ("plain+eps-1", "hsdp+turns-4", (0, 0, "blocks.1.norm", "forward")),
        ("plain-1", "fsdp+spoilt-2", (1, 1, "", "input")),
        ("plain-1", "fsdp+turns+spoilt-2", (1, 0, "", "input")),
        ("fsdp+turns-2", "fsdp+turns+spoilt-2", (1, 1, "", "input")),
        ("ddp+turns-2", "fsdp+turns+eps-2", (0, 0, "blocks.1.norm", "forward")),
    ],
)
def test_a_fault_in_a_sharded_run_is_blamed(runs, reference, candidate, culprit):
    comparison = samerun.compare(runs / reference, runs / candidate)

    found = comparison.culprit
    assert (found.step, found.rank, found.module, found.cause) == culprit, comparison
    assert not any(change.path in ("model", "model.blocks.0") for change in comparison.setup)


def test_layouts_and_world_sizes_compare_with_each_other(runs):
    assert samerun.compare(runs / "ddp+turns-2", runs / "fsdp+turns-2").exit_status == 0
    assert samerun.compare(runs / "fsdp+turns-2", runs / "hsdp+turns-4").exit_status == 0
    assert samerun.compare(runs / "plain-1", runs / "ddp+turns-2", gather=True).exit_status == 0
    accumulated = [runs / f"{layout}+turns+twice-2" for layout in ("ddp", "fsdp")]
    assert samerun.compare(*accumulated, gather=True).exit_status == 0
    ungathered = samerun.compare(runs / "plain-1", runs / "ddp+turns-2")
    assert ungathered.verdict == "different"
    assert "The reference has 1 rank and the candidate 2. --gather" in str(ungathered)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_gradients_may_accumulate_unsynced_until_the_last_pass(runs, layout):
    plain, good = runs / "plain+twice-1", runs / f"{layout}+turns+twice-2"
    first = samerun.compare(plain, runs / f"{layout}+turns+twice+unsynced-2", gather=True).first

    assert samerun.compare(plain, good, gather=True).verdict == "close"
    assert samerun.compare(good, plain, gather=True).verdict == "close"
    assert (first.step, first.kind) == (2, "parameter_gradient")


def test_only_replicas_compare_across_ranks(runs):
    verdicts = [
        samerun.compare_ranks(runs / run).verdict for run in ("hsdp+turns-4", "fsdp-2", "plain-1")
    ]

    assert verdicts == ["identical", "inconclusive", "inconclusive"]


def test_shards_that_cannot_be_joined_are_unchecked(runs, tmp_path):
    shutil.copytree(
        runs / "fsdp+turns-2", tmp_path / "half", ignore=shutil.ignore_patterns("rank-1")
    )

    for run in (runs / "fsdp+digest-2", tmp_path / "half"):
        assert samerun.compare(runs / "plain-1", run).verdict == "inconclusive"


@pytest.mark.parametrize("size", [2, 4])
def test_each_placement_is_put_together(runs, logged, size):
    whole = np.arange(35, dtype=np.float32).reshape(5, 7)
    shard = [e for e in samerun.load(runs / f"placed-{size}").entries if e.name == "x.0"][1].shard

    assert (shard.shape, shard.offset[1], shard.placements) == ((5, 7), 0, ("Shard(dim=0)",))
    assert (
        samerun.compare(logged([*[whole] * 4, whole[:1]]), runs / f"placed-{size}").exit_status == 0
    )
    whole[4, 6] += 1
    found = samerun.compare(logged([*[whole] * 4, whole[:1]]), runs / f"placed-{size}").findings
    assert [finding.index for finding in found] == [(4, 6)] * 4


def test_a_sharded_run_compares_with_a_file_and_makes_a_page(runs, tmp_path):
    first = [
        e for e in samerun.load(runs / "plain-1").entries if e.kind == "parameter" and not e.step
    ]
    np.savez(tmp_path / "weights.npz", **{entry.name: entry.array() for entry in first})

    assert samerun.compare(tmp_path / "weights.npz", runs / "fsdp-2").verdict == "identical"
    assert samerun.compare(tmp_path / "weights.npz", runs / "fsdp+moved-2").first.index == (1, 2)
    samerun.compare(runs / "plain-1", runs / "fsdp+turns+eps-2").save(tmp_path / "diff.html")
    assert "could not be read again" not in (tmp_path / "diff.html").read_text()


def test_a_shard_is_not_restored_into_a_whole_weight(runs):

    optimizer = torch.optim.AdamW(Net().parameters())

    with (
        pytest.warns(samerun.SamerunWarning, match="saved by 2 ranks"),
        pytest.raises(ValueError, match=r"saved as the part at \[0, 0\] of \[5, 1\]"),
    ):
        samerun.Checkpoint(runs / "checkpoint", optimizer=optimizer).restore()
    assert samerun.compare(runs / "checkpoint", runs / "checkpoint").verdict == "identical"


def test_what_fsdp2_saves_compares_with_a_changed_copy(runs):
    (found,) = samerun.compare(runs / "dcp-saved", runs / "dcp-changed").findings
    (part,) = samerun.compare(runs / "parts-saved", runs / "parts-changed").findings
    whole = samerun.compare(runs / "whole-0.pt", runs / "dcp-saved", ignore=["optimizer.*"])

    assert (found.name, found.index) == ("model.gain", (4, 0))
    assert (part.name, part.index) == ("rank1.gain", (1, 0))
    assert whole.verdict == "identical"
