"""Running tasks on Ray."""

import atexit
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from samerun.components import process
from samerun.errors import UsageError, require

_lock = threading.Lock()
_own_cluster: dict[str, str] = {}
"""Where samerun started Ray itself: the variables that tasks must get back."""


def connect(address: str | None) -> Any:
    """Return `ray`, connected to the named cluster or to a local one that it starts."""
    with _lock:
        address = address or os.environ.get("RAY_ADDRESS")
        if address in (None, "local"):
            return _start_on_loopback()
        ray = require("ray", "ray")
        if not ray.is_initialized():
            ray.init(address, logging_level="warning")
        elif (
            address != "auto"
            and "://" not in str(address)
            and str(address).rpartition(":")[2]
            != ray.get_runtime_context().gcs_address.rpartition(":")[2]
        ):
            raise UsageError(f"this process is connected to another Ray cluster than {address}")
        return ray


def _start_on_loopback() -> Any:
    """Left to its defaults, Ray finds its address by routing towards a public one, asks the cloud
    metadata addresses for its provider, and reports to its makers that statistics are off."""
    quiet = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
    }
    before = {name: os.environ.get(name) for name in (*quiet, "HOME")}
    real_home = str(Path.home())
    try:
        os.environ.update(quiet)
        ray = require("ray", "ray")
        if ray.is_initialized():
            return ray
        # Read on import, which the user may have done already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        # Ray skips the metadata addresses only if this file is in the home folder.
        home = os.environ["HOME"] = tempfile.mkdtemp(prefix="samerun-ray-")
        atexit.register(shutil.rmtree, home, ignore_errors=True)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        ray.init(
            "local", _node_ip_address="127.0.0.1", include_dashboard=False, logging_level="warning"
        )
        _own_cluster["HOME"] = real_home
        return ray
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class RayRunner:
    """Sends each task's folder to a worker, and brings its outputs back."""

    def __init__(self, address: str | None, cpus: float, gpus: float, retries: int) -> None:
        self._ray = ray = connect(address)
        available = ray.cluster_resources()
        if _own_cluster and (cpus > available.get("CPU", 0) or gpus > available.get("GPU", 0)):
            raise UsageError(f"a task needs {cpus} CPUs and {gpus} GPUs, which this machine lacks")
        ray.cloudpickle.register_pickle_by_value(process)
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_retries": retries}
        self._remote = ray.remote(**options)(process.execute_archived)
        self._pending: set[Any] = set()

    def execute(self, folder: Path, job: dict[str, Any]) -> str | None:
        """Do what `process.execute` does."""
        job = {
            **job,
            "env": {**_own_cluster, **job["env"]},
            "cache": job["cache"] if _own_cluster else None,
        }
        task = self._remote.remote(process.archive(folder), job)
        self._pending.add(task)
        try:
            problem, content = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            return f"was lost by Ray: {error}"
        finally:
            self._pending.discard(task)
        process.extract(content, folder / "out")
        return None if problem is None else str(problem)

    def cancel(self) -> None:
        """Stop the tasks in flight."""
        for task in list(self._pending):
            self._ray.cancel(task, force=True)
