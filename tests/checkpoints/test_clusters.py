import errno
import fcntl
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from jobs import as_rank

import samerun
from samerun import Checkpoint
from samerun.adapters.ranks import current_job
from samerun.components import process
from samerun.storage.checkpoints import locks

LAUNCHERS = [
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
]


@contextmanager
def variables(**values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, str(value))
        yield


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_that_starts_again_keeps_the_later_checkpoints(tmp_path, size):
    def job(*steps, restore=False):
        checkpoints = []
        for rank in range(size):
            with as_rank(rank, size):
                checkpoints.append(Checkpoint(tmp_path, state={}))
        for checkpoint in checkpoints * restore:
            checkpoint.restore()
        for step in steps:
            for checkpoint in checkpoints:
                checkpoint.save(step)
        return checkpoints[0].steps

    job(50, 51)
    with pytest.warns(samerun.SamerunWarning, match="holds step 51.*without having called restore"):
        assert job(1, 2, 3) == [50, 51, 2, 3]
    assert job(4, 5, restore=True) == [50, 51, 4, 5]
    assert job(52, 53, restore=True) == [52, 53]


def test_going_back_on_purpose_drops_the_later_checkpoints(tmp_path):
    for step in (5, 6):
        Checkpoint(tmp_path).save(step * 10)
    checkpoint = Checkpoint(tmp_path)

    checkpoint.restore(50)
    checkpoint.save(51)
    checkpoint.save(52)

    assert checkpoint.steps == [51, 52]


@pytest.mark.parametrize(("rank_name", "size_name"), LAUNCHERS)
def test_ranks_under_srun_and_mpirun(tmp_path, rank_name, size_name):
    for rank in (0, 1):
        with variables(**{rank_name: rank, size_name: 2}):
            Checkpoint(tmp_path / "all", state={"rank": rank}).save(1)
            Checkpoint(tmp_path / f"own{rank}", state={"rank": rank}).save(1)
            with samerun.record(tmp_path / "run"):
                samerun.log("rank", rank)

    for rank in (0, 1):
        for name in ("all", f"own{rank}"):
            with variables(**{rank_name: rank, size_name: 2}):
                assert Checkpoint(tmp_path / name, state=(state := {})).restore() == 1
                assert state == {"rank": rank}
    run = samerun.load(tmp_path / "run")
    assert (run.world_size, run.complete) == (2, True)


@pytest.mark.parametrize(
    ("more", "place"),
    [
        ({"ENVIRONMENT": "BATCH"}, (0, 1)),
        ({"SLURM_STEP_ID": 4294967290}, (0, 1)),
        ({"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}, (0, 2)),
        ({"RANK": 0, "WORLD_SIZE": 1}, (0, 1)),
        ({"OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_SIZE": 16}, (5, 16)),
    ],
)
def test_the_innermost_launcher_decides(more, place):
    with variables(SLURM_PROCID=0, SLURM_NTASKS=8, **more):
        assert current_job()[:2] == place


@pytest.fixture
def without_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_savers_take_turns_without_flock(tmp_path, without_flock):
    checkpoint = Checkpoint(tmp_path, state={"a": np.ones(2)})
    checkpoint.save(1)
    saver = threading.Thread(target=checkpoint.save, args=[2])

    with locks.locked(tmp_path, writing=True):
        saver.start()
        saver.join(0.3)
        assert saver.is_alive() and checkpoint.steps == [1]
    saver.join()

    assert checkpoint.restore() == 2
    assert samerun.compare(tmp_path, tmp_path).verdict == "identical"


def test_an_environment_is_made_once_without_flock(tmp_path, without_flock, monkeypatch):
    def build(home, packages):
        home.mkdir()
        (home / "ready").touch()

    monkeypatch.setattr(process, "_build_environment", build)

    assert process.environment(["a"], tmp_path) == process.environment(["a"], tmp_path)


def test_without_fcntl_and_madvise_as_on_windows(python, script):
    source = """
        import mmap, os, sys
        sys.modules["fcntl"] = None
        del mmap.MADV_DONTNEED
        import numpy as np, samerun, samerun.cli.main
        from samerun.storage import checkpoints, tensor_files
        for name in samerun.__all__:
            getattr(samerun, name)
        for name, value in ("a", 1), ("b", 2):
            with samerun.record(name):
                samerun.log("x", np.full(999, value))
        tensor_files.release(tensor_files.map_file(samerun.load("a").path / "samerun.json"))
        print(samerun.compare("a", "b").verdict)
        if not os.fork():  # dies with the lease held
            (holding := checkpoints.locks.locked(samerun.load("a").path.parent, writing=True)).__enter__()
            os._exit(0)
        os.wait()
        samerun.Checkpoint(".").save(3)
        print(samerun.Checkpoint(".").restore())
    """
    done = python(script(source))

    assert done.stdout.split() == ["different", "3"], done.stderr
