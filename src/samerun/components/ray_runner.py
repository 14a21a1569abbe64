"""Running tasks on Ray."""

from pathlib import Path
from typing import Any

from samerun.adapters.ray_cluster import connect, own_cluster
from samerun.components import process
from samerun.core.errors import UsageError


class RayRunner:
    """Sends each task's folder to a worker, and brings its outputs back."""

    def __init__(self, address: str | None, cpus: float, gpus: float, retries: int) -> None:
        self._ray = ray = connect(address)
        available = ray.cluster_resources()
        if own_cluster and (cpus > available.get("CPU", 0) or gpus > available.get("GPU", 0)):
            raise UsageError(f"a task needs {cpus} CPUs and {gpus} GPUs, which this machine lacks")
        ray.cloudpickle.register_pickle_by_value(process)
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_retries": retries}
        self._remote = ray.remote(**options)(process.execute_archived)
        self._pending: set[Any] = set()

    def execute(self, folder: Path, job: dict[str, Any]) -> str | None:
        """Do what `process.execute` does."""
        job = {
            **job,
            "env": {**own_cluster, **job["env"]},
            "cache": job["cache"] if own_cluster else None,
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
