import numpy as np
import torch
from jobs import as_rank
from models import Net, train

import samerun

TWO_NODES = """
    import os, pathlib, subprocess, sys, ray, samerun
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "num_cpus": 1})
    try:
        cluster.add_node(**node, num_cpus=1)
        on_ray = {"runner": "ray", "address": cluster.address}
        for options in ({}, {"first": True}, {"exact": True, "ignore": "loss"}):
            local = samerun.compare("a", "b", **options)
            print(local.verdict, samerun.compare("a", "b", **options, **on_ray) == local)
        print(samerun.compare_ranks("b", **on_ray) == samerun.compare_ranks("b"))
        diff = [sys.executable, "-m", "samerun", "diff", "a", "b", "--json"]
        local, remote = (
            subprocess.run(diff + flags, capture_output=True)
            for flags in ([], ["--runner", "ray", "--address", cluster.address])
        )
        print(remote.returncode, remote.stdout == local.stdout)

        last = next(pathlib.Path("b").glob("rank-0/steps/*step4*"))
        intact = last.read_bytes()
        last.write_text("damaged")
        print(samerun.compare("a", "b", first=True, **on_ray).verdict)
        last.write_bytes(intact)

        # The tensors are read by the workers, of both nodes.
        from samerun.comparison.runners import local
        from samerun.comparison.runners import on_ray as module
        def here(*_):
            raise AssertionError("measured by the driver")
        def where(batch, *_):
            import time
            time.sleep(0.5)
            open(f"{folder}/node-{ray.get_runtime_context().get_node_id()}", "w").close()
            return [None] * len(batch)
        folder = os.getcwd()
        local.measure, module._measure_batch = here, where
        samerun.compare("a", "b", **on_ray)
    finally:
        ray.shutdown()
        cluster.shutdown()
"""


def job(path, eps):
    for rank in range(2):
        model = Net()
        with as_rank(rank, 2), samerun.record(path, steps=range(3)) as run:
            run.watch(model)
            with torch.autocast("cpu", torch.bfloat16):
                train(model, 1)
                model.blocks[1].norm.eps = eps if rank else 1e-5
                train(model, 4)
            samerun.log("large", np.linspace(0, eps, 300_000, dtype=np.float32))


def test_two_nodes_give_the_local_result(python, script, loopback, tmp_path):
    job(tmp_path / "a", 1e-5)
    job(tmp_path / "b", 0.3)

    done = python(script(TWO_NODES), env=loopback)

    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[:6] == [*["different True"] * 3, "True", "1 True", "different"]
    assert len(list(tmp_path.glob("node-*"))) == 2


def test_a_local_ray_reports_damage_in_one_line(cli, logged, loopback):
    runs = [logged(np.arange(999.0) * n) for n in (1, 2)]
    (pack,) = runs[1].glob("rank-0/tensors/values*")
    pack.write_bytes(b"\xff" * pack.stat().st_size)

    done = cli("diff", *runs, "--runner", "ray", env=loopback)

    assert done.returncode == 2
    assert done.stderr.splitlines()[-1] == cli("diff", *runs).stderr.strip()
