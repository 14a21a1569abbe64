import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import samerun


@pytest.mark.parametrize("tensor", [np.array, torch.tensor, jnp.array, tf.constant])
def test_one_ulp_is_located_in_any_framework(tensor):
    ones = np.ones(4, np.float32)
    nudged = ones.copy()
    nudged[2] = np.nextafter(ones[2], 2)

    assert samerun.assert_same(ones, tensor(nudged)).verdict == "close"
    with pytest.raises(AssertionError, match=r"a\.0") as caught:
        samerun.assert_same({"a": [ones]}, {"a": (tensor(nudged),)}, exact=True)
    assert caught.value.comparison.first.index == (2,)


def test_memory_against_runs_and_files(logged, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))

    assert samerun.assert_same(str(tmp_path / "a.npy"), torch.arange(3)).verdict == "identical"
    assert samerun.assert_same(logged(np.arange(3)), {"x": np.arange(3)}).verdict == "identical"


@pytest.mark.parametrize(
    "pair", [(object(), object()), ({"a": 1}, {"b": 1}), ([1], [1, 2]), ([], [1]), ({}, {})]
)
def test_it_never_passes_without_checking(pair):
    with pytest.raises(samerun.Mismatch):
        samerun.assert_same(*pair)


@pytest.mark.framework
def test_shards_pass_only_if_every_rank_s_do(python, script):
    source = """
        import datetime, os, torch, torch.distributed as dist, samerun
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from samerun.adapters.torch import agreeing

        def verdict(one, other):
            try:
                return samerun.assert_same(one, other).verdict
            except samerun.Mismatch as mismatch:
                return mismatch.comparison.verdict

        def work(rank):
            meeting = "file://" + os.path.abspath("meet")
            dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
            mesh = init_device_mesh("cpu", (2,))
            a, b = (DTensor.from_local(torch.ones(2) * n, mesh, [Shard(0)]) for n in (1, 1 + rank))
            found = [verdict(a, a), verdict(a, b)]
            if rank == 0:
                agreeing.PATIENCE = datetime.timedelta(seconds=1)
                print(*found, verdict(a, a), flush=True)
            dist.barrier()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """

    done = python(script(source), env={"GLOO_SOCKET_IFNAME": "lo"})

    assert done.stdout == "identical different inconclusive\n", done.stderr
