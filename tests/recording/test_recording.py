import threading
import tracemalloc

import numpy as np
import pytest

import samerun
from samerun.recording.options import parse_size, parse_steps

rng = np.random.default_rng(0)


def kept(run):
    return [entry.full for entry in samerun.load(run).entries]


def test_log_and_step_do_nothing_outside_a_recording(logged):
    run = logged(1)
    samerun.log("late", 1)
    samerun.step()

    assert len(samerun.load(run).entries) == 1


def test_a_tail_is_a_step_only_if_it_holds_something(folder):
    with samerun.record(folder()) as run:
        samerun.step()
        samerun.log("x", 1)
        samerun.step()
        samerun.log("x", 1)
        samerun.log("x", 2)

    assert [(e.step, e.call) for e in samerun.load(run.path).entries] == [(1, 0), (2, 0), (2, 1)]


def test_levels_budget_and_steps(logged):
    arrays = [rng.random(1000) for _ in range(4)]

    assert kept(logged(*arrays, budget=17_000)) == [True, True, False, False]
    assert kept(logged(*arrays, budget=0, level="full")) == [True] * 4
    assert kept(logged(*arrays, budget=0, steps=range(1, 3))) == [False, True, True, False]
    digests = logged(*arrays, level="digest")
    assert samerun.compare(digests, logged(*arrays)).verdict == "identical"
    with pytest.raises(samerun.SamerunError, match="--steps 0:1"):
        samerun.load(digests).entries[0].array()


def test_include_and_exclude(logged):
    run = logged({"a": 1, "ab": 2, "b": 3}, include=["x.a*"], exclude="*b")

    assert [entry.name for entry in samerun.load(run).entries] == ["x.a"]


def test_sizes_and_steps_as_people_type_them():
    assert {parse_size(text) for text in ("2GB", "2 gb", "2GiB", "2g", "2048MB", 2**31)} == {2**31}
    assert (parse_size("1.5KB"), parse_size(1e9)) == (1536, 10**9)
    spans = [
        [n for n in range(6) if n in parse_steps(text)] for text in ("3:5", "3", "4:", "::4", "1,5")
    ]
    assert spans == [[3, 4], [3], [4, 5], [0, 4], [1, 5]]


@pytest.mark.parametrize(
    "options",
    [{"level": "all"}, {"budget": -1}, {"budget": "1,5GB"}, {"steps": "5:3"}, {"include": [1]}],
)
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(ValueError, match="must be"):
        samerun.record(tmp_path / "run", **options)

    assert not (tmp_path / "run").exists()


def test_one_recording_at_a_time(folder):
    with samerun.record(folder()) as run:
        with pytest.raises(RuntimeError, match="only one"), samerun.record(folder()):
            pass
        samerun.log("x", 1)

    assert len(samerun.load(run.path).entries) == 1


def test_threads_lose_nothing(folder):
    def work(name):
        for number in range(200):
            samerun.log(name, np.full(20_000 + 997 * number, number, np.float32))

    with samerun.record(folder()) as run:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    entries = samerun.load(run.path).entries
    assert len(entries) == 600
    assert all((entry.array() == entry.call).all() for entry in entries)


def test_memory_does_not_grow_with_the_step(folder):
    array = rng.random(2**19)
    tracemalloc.start()
    try:
        with samerun.record(folder(), level="full"):
            for _ in range(75):
                array += 1
                samerun.log("x", array)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 100 * 2**20


STEPS = """
    import os, resource, signal, sys
    import numpy as np, samerun

    with samerun.record(sys.argv[1]):
        for step in range(5):
            if step == 3 and sys.argv[1] == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 3 and sys.argv[1] == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            if step == 3 and sys.argv[1] == "forked" and os.fork() == 0:
                samerun.log("child", 1)
                samerun.step()
                sys.exit()
            samerun.log("x", np.full(500_000, step))
            samerun.step()
    print("trained")
"""


@pytest.mark.parametrize("mishap", ["killed", "full"])
def test_finished_steps_survive(script, python, tmp_path, mishap):
    python(script(STEPS), "whole")
    done = python("-W", "error", script(STEPS), mishap)

    result = samerun.compare(tmp_path / "whole", tmp_path / mishap)

    assert (result.verdict, result.counts["identical"], result.counts["unchecked"]) == (
        "inconclusive",
        3,
        2,
    )
    if mishap == "full":
        assert (done.returncode, done.stdout, done.stderr.count("has stopped")) == (
            0,
            "trained\n",
            1,
        )


def test_a_forked_child_does_not_record(script, python, tmp_path):
    for name in ("whole", "forked"):
        python(script(STEPS), name)

    assert samerun.compare(tmp_path / "whole", tmp_path / "forked").verdict == "identical"


def test_import_loads_no_framework(python):
    done = python(
        "-c", "import samerun, sys; print({'numpy', 'torch', 'numba'} & set(sys.modules))"
    )

    assert done.stdout == "set()\n"
