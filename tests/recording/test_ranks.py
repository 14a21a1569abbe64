"""Ranks that share a folder, and jobs that go wrong. None of this needs a framework."""

import shutil

import numpy as np
import pytest
from jobs import as_rank, launch

import samerun

RACE = """
    import os, sys, time, samerun
    rank = int(os.environ["RANK"])
    for attempt in range(12):
        open(f"ready-{attempt}-{rank}", "w").close()
        while sum(name.startswith(f"ready-{attempt}-") for name in os.listdir()) < 4:
            time.sleep(0.0005)
        with samerun.record(f"run{attempt // 3}", overwrite=attempt % 3 > 0):
            samerun.log("x", [attempt, rank])
"""


def record(path, size, ranks=None, steps=2, **options):
    for rank in range(size) if ranks is None else ranks:
        with as_rank(rank, size), samerun.record(path, **options):
            for step in range(steps):
                samerun.log("x", np.full(3, step))
                samerun.step()
    return path


def test_ranks_that_start_together_do_not_race(tmp_path, script):
    assert launch(tmp_path, 4, script(RACE)) == [0] * 4

    for number in range(4):
        run = samerun.load(tmp_path / f"run{number}")
        assert run.complete
        assert [int(e.array()) for e in run.entries] == [
            n for r in range(4) for n in (3 * number + 2, r)
        ]


def test_a_killed_rank_is_named(tmp_path, script, folder):
    source = """
        import os, numpy as np, samerun
        for step in range(2):
            samerun.log("x", np.full(3, step))
            samerun.step()
            if os.environ["RANK"] == "1":
                os.kill(os.getpid(), 9)
    """
    assert launch(tmp_path, 2, "-m", "samerun", "record", "-o", "killed", script(source)) == [0, -9]

    comparison = samerun.compare(record(folder(), 2), tmp_path / "killed")

    assert (comparison.verdict, comparison.counts["unchecked"]) == ("inconclusive", 1)
    assert "killed, or is still being written (rank 1 of 2)" in str(comparison)


def test_a_dead_rank_is_named_beside_those_that_it_brought_down(folder):
    path = folder()
    with pytest.raises(RuntimeError), as_rank(0, 2), samerun.record(path):
        raise RuntimeError

    assert samerun.load(path).why_cut_short == (
        "it ended with RuntimeError (rank 0 of 2); it holds no data (rank 1 of 2)"
    )


@pytest.mark.parametrize("present", [[0], [1]])
def test_a_rank_that_never_started_is_never_identical(folder, present):
    whole, half = record(folder(), 2), record(folder(), 2, present)

    assert {
        samerun.compare(a, b).verdict for a, b in [(whole, half), (half, whole), (half, half)]
    } == {"inconclusive"}
    assert samerun.compare_ranks(half).verdict == "inconclusive"


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_rank_left_from_the_job_before_does_not_count(folder, survivor):
    whole, path = record(folder(), 2), record(folder(), 2)

    record(path, 2, [survivor], overwrite=True)
    assert "from an earlier job" in str(samerun.compare(whole, path))
    assert samerun.compare(whole, path).verdict == "inconclusive"

    record(path, 2, [survivor, 1 - survivor], overwrite=True)
    assert samerun.compare(whole, path).verdict == "identical"


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (4, 2), (2, 4)])
def test_overwriting_changes_the_world_size(folder, before, after):
    path = record(folder(), before)
    for rank in range(after):
        with pytest.raises(FileExistsError):
            record(path, after, [rank])

    record(path, after, reversed(range(after)), overwrite=True)

    assert samerun.compare(record(folder(), after), path).verdict == "identical"


def test_another_launch_does_not_fill_in_a_missing_rank(folder):
    with as_rank(0, 2, TORCHELASTIC_RUN_ID="a"):
        path = record(folder(), 2, [0])

    with as_rank(0, 2, TORCHELASTIC_RUN_ID="b"), pytest.raises(FileExistsError):
        record(path, 2, [1])


def test_unequal_world_sizes_are_never_identical(folder):
    one, two, three = (record(folder(), size) for size in (1, 2, 3))
    shutil.rmtree((quiet := record(folder(), 3)) / "rank-2")
    record(quiet, 3, [2], steps=0)

    assert [samerun.compare(two, other).verdict for other in (one, three)] == ["different"] * 2
    assert "different numbers of ranks" in str(samerun.compare(two, quiet))
    assert samerun.compare(two, quiet).exit_status == 2


def test_a_run_that_is_being_written_is_inconclusive(folder):
    whole, path = record(folder(), 2), record(folder(), 2, [0])
    with as_rank(1, 2), samerun.record(path):
        for step in range(2):
            samerun.log("x", np.full(3, step))
            samerun.step()

        assert samerun.compare(whole, path).verdict == "inconclusive"
    assert samerun.compare(whole, path).verdict == "identical"


def test_one_rank_can_record_alone(folder, logged):
    path = record(folder(), 2, [1], per_rank=False)

    assert samerun.compare(logged(np.full(3, 0), np.full(3, 1)), path).verdict == "identical"


def test_a_live_check_follows_its_own_rank(folder):
    def check(rank, size, value, **options):
        with as_rank(rank, size), samerun.record(options.pop("path"), **options):
            samerun.log("x", value)

    reference = folder()
    for rank in range(2):
        check(rank, 2, rank, path=reference)

    check(1, 2, 1, path=folder(), against=reference)
    with pytest.raises(samerun.Mismatch, match="step 0, rank 1"):
        check(1, 2, 0, path=folder(), against=reference)
    with pytest.raises(ValueError, match="has 2 ranks and this job has 3"):
        check(1, 3, 1, path=folder(), against=reference)


@pytest.mark.parametrize(("rank", "size"), [(2, 2), ("x", 2), (0, 10**9)])
def test_a_rank_that_makes_no_sense_is_refused(folder, rank, size):
    with as_rank(rank, size), pytest.raises(ValueError, match="RANK < WORLD_SIZE"):
        samerun.record(folder())
