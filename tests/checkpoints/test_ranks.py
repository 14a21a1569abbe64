import threading

import numpy as np
import pytest
from jobs import as_rank

import samerun
from samerun.checkpoints import checkpoint as checkpoint_module
from samerun.storage.checkpoints import ranks as checkpoint_sets


class Rank:
    def __init__(self, path, rank, size=2, **options):
        self.rank, self.state = rank, np.zeros(5000)
        with as_rank(rank, size):
            self.checkpoint = samerun.Checkpoint(path, state=self.state, **options)

    def save(self, *steps):
        for step in steps:
            self.state[:] = 10 * step + self.rank
            self.checkpoint.save(step)
        return self

    def restore(self):
        return self.checkpoint.restore(), self.state[0]


def restored(path, size=2):
    return [Rank(path, rank, size).restore() for rank in range(size)]


def test_a_step_counts_once_every_rank_has_finished(tmp_path):
    Rank(tmp_path, 0).save(1, 2, 3, 4, 5)
    with pytest.warns(samerun.SamerunWarning, match="step 5 .* only one rank has ever saved"):
        assert restored(tmp_path) == [(None, 0), (None, 0)]

    Rank(tmp_path, 1).save(1, 2, 3)

    assert restored(tmp_path) == [(3, 30), (3, 31)]


@pytest.mark.parametrize("background", [False, True])
def test_old_saves_go_once_newer_ones_are_whole(tmp_path, background):
    ranks = [Rank(tmp_path, rank, background=background) for rank in range(2)]
    for step in range(1, 9):
        for rank in ranks:
            rank.save(step).checkpoint.wait()

    assert ranks[0].checkpoint.steps == [7, 8]
    assert len(list(tmp_path.glob("rank-*/*step*.json"))) == 5


def test_halves_from_two_jobs_do_not_make_a_whole(tmp_path):
    Rank(tmp_path, 0).save(1, 2)
    Rank(tmp_path, 1).save(1)
    again = [Rank(tmp_path, rank) for rank in range(2)]
    assert [rank.restore()[0] for rank in again] == [1, 1]

    again[1].save(2)
    assert restored(tmp_path) == [(1, 10), (1, 11)]
    again[0].save(2)
    assert restored(tmp_path) == [(2, 20), (2, 21)]


def test_saving_a_step_again_keeps_the_first_until_the_second_is_whole(tmp_path):
    ranks = [Rank(tmp_path, rank, keep=1).save(1) for rank in range(2)]
    ranks[0].state[:] = 99
    ranks[0].checkpoint.save(1)

    assert restored(tmp_path) == [(1, 10), (1, 11)]


def test_a_restore_waits_for_ranks_that_are_still_saving(tmp_path, monkeypatch):
    fast, slow = (Rank(tmp_path, rank).save(1) for rank in range(2))
    monkeypatch.setattr(checkpoint_sets, "in_process_group", lambda: True)
    fast.save(2)
    (saving := threading.Timer(0.1, slow.save, [2])).start()

    assert fast.restore() == (2, 20)

    saving.join()
    monkeypatch.setattr(checkpoint_sets, "_PATIENCE", 0)
    with pytest.warns(samerun.SamerunWarning, match="not every rank has saved step 3"):
        assert fast.save(3).restore() == (2, 20)


def test_saves_that_never_pair_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_sets, "_MOST_AHEAD", 2)
    ranks = [Rank(tmp_path, rank).save(1) for rank in range(2)]
    ranks[0].restore()
    for rank in ranks:
        rank.save(2, 3)

    with pytest.warns(samerun.SamerunWarning, match="the last 2 saves .* cannot be restored"):
        ranks[0].save(4)


@pytest.fixture
def damaged(tmp_path):
    for rank in range(2):
        Rank(tmp_path, rank).save(1, 2)
    next(tmp_path.glob("rank-1/*step2.json")).write_text("{")
    return tmp_path


def test_all_ranks_fall_back_together(damaged):
    with pytest.warns(samerun.SamerunWarning, match="falling back to step 1"):
        assert restored(damaged) == [(1, 10), (1, 11)]


def test_a_large_job_falls_back_at_its_next_start(damaged, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_RANKS_VERIFIED", 1)

    with pytest.raises(ValueError, match="start the job again"):
        restored(damaged)
    assert restored(damaged) == [(1, 10), (1, 11)]


def test_the_world_size_can_change(tmp_path):
    Rank(tmp_path, 0, 1).save(1)
    assert restored(tmp_path) == [(1, 10), (1, 10)]
    for rank in range(2):
        Rank(tmp_path, rank).save(2)

    with pytest.warns(samerun.SamerunWarning, match="saved by 2 ranks, and this job has 1"):
        assert restored(tmp_path, 1) == [(2, 20)]
    Rank(tmp_path, 0, 1).save(3)
    assert restored(tmp_path) == [(3, 30), (3, 30)]


def test_one_rank_can_save_for_all(tmp_path):
    Rank(tmp_path, 0, per_rank=False).save(1)

    assert restored(tmp_path) == [(1, 10), (1, 10)]


def test_a_folder_that_one_process_has_kept_goes_on_with_one_rank(tmp_path):
    Rank(tmp_path, 0, 1).save(1)
    saver = Rank(tmp_path, 0).save(2)
    with pytest.warns(samerun.SamerunWarning, match="step 2 .* pass per_rank=False"):
        assert restored(tmp_path) == [(1, 10), (1, 10)]

    saver.save(3)

    assert restored(tmp_path) == [(3, 30), (3, 30)]


def test_a_diff_of_checkpoints_names_the_rank(tmp_path):
    for name in "ab":
        for number in range(2):
            rank = Rank(tmp_path / name, number)
            rank.state[7] = (name, number) == ("b", 1)
            rank.checkpoint.save(1)

    first = samerun.compare(tmp_path / "a", tmp_path / "b").first

    assert (first.rank, first.name, first.index) == (1, "state", (7,))
