import pytest

STEPS = """
    import os, pathlib, time, samerun

    @samerun.component
    def work(n: int, data: samerun.InputFile, out: samerun.OutputFile, marker: str) -> list:
        if n == 2 and not os.path.exists(marker):
            pathlib.Path(marker).touch()
            os.kill(os.getppid(), 9)  # the Ray worker
            time.sleep(60)
        time.sleep(1)
        samerun.log("n", n)
        pathlib.Path(out).write_text(pathlib.Path(data).read_text() * n)
        return [n * n, os.environ["RAY_RAYLET_PID"], os.environ["HOME"], os.path.islink(data)]

    pathlib.Path("data").write_text("ab")
    marker = os.path.abspath("marker")
"""


@pytest.mark.framework
def test_a_map_on_two_nodes_survives_the_loss_of_a_worker(python, script, loopback, tmp_path):
    source = """
    from ray.cluster_utils import Cluster
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        cluster.add_node(**node)
        os.environ["RAY_ADDRESS"] = cluster.address
        results = work.using(runner="ray", record="runs").map(range(6), ["data"] * 6, [f"out{n}" for n in range(6)], [marker] * 6)
        print("RESULT", [r[0] for r in results], len({r[1] for r in results}), {r[3] for r in results})
        print("RUN", samerun.load("runs/5").entries[0].array())
    finally:
        import ray
        ray.shutdown()
        cluster.shutdown()
    """

    done = python(script(STEPS + source), env=loopback)

    assert "RESULT [0, 1, 4, 9, 16, 25] 2 {False}\nRUN 5" in done.stdout, done.stderr
    assert ((tmp_path / "marker").exists(), (tmp_path / "out2").read_text()) == (True, "abab")


@pytest.mark.framework
def test_a_local_ray_starts_on_loopback(python, script, loopback):
    source = """
    import ray
    home = work.using(runner="ray").run(1, "data", "out", marker)[2]
    (node,) = ray.nodes()
    started = pathlib.Path(f"/proc/{ray._private.worker._global_node.all_processes['raylet'][0].process.pid}/environ").read_text()
    started = dict(item.split("=", 1) for item in started.split("\\0") if "=" in item)
    own_home = started["HOME"] != home and pathlib.Path(started["HOME"], "ray_bootstrap_config.yaml").exists()
    print("RESULT", node["NodeManagerAddress"], home == os.environ["HOME"], own_home)
    for options in ({"gpus": 99}, {}):
        try:
            samerun.component(lambda: 1 / 0).using(runner="ray", **options).run()
        except samerun.SamerunError as error:
            print(str(error).splitlines()[-1])
    """

    done = python(script(STEPS + source), env=loopback)

    assert "RESULT 127.0.0.1 True True" in done.stdout, done.stderr
    assert "which this machine lacks\nZeroDivisionError" in done.stdout
