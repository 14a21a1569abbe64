"""This process's place in a distributed job, as its launcher gave it. Asks no other process."""

import os
import sys
from typing import NamedTuple

import xxhash

from samerun.core.errors import UsageError

MAX_RANKS = 2**16

_SLURM_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_LAUNCHERS = {
    ("RANK", "WORLD_SIZE"): (),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"): ("PMIX_NAMESPACE",),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"): (),
    ("PMI_RANK", "PMI_SIZE"): (),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"): _SLURM_LAUNCH,
    ("SLURM_PROCID", "SLURM_NTASKS"): _SLURM_LAUNCH,
}
"""The variables for the rank and the world size, with those that tell one launch from the next.
Inner launchers come first: srun may start mpirun, and either may start torchrun."""
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
"""From this number on, a step is a batch script or an interactive shell."""


class Job(NamedTuple):
    """`launch` is the same on every rank of one launch, and empty where nothing tells launches
    apart. With `maybe_alone` the ranks are a scheduler's tasks, which need not work together."""

    rank: int = 0
    world_size: int = 1
    launch: str = ""
    maybe_alone: bool = False


def current_job() -> Job:
    """Read the variables of torchrun, MPI or SLURM. Without any, the process is on its own."""
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank and size:
            break
    else:
        return Job()
    if rank == "-1" or size in ("0", "1") or (names[0] == "SLURM_PROCID" and _is_slurm_shell()):
        return Job()
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= MAX_RANKS):
        raise UsageError(
            f"{names[0]}={rank[:20]} and {names[1]}={size[:20]} must be whole numbers, with "
            f"{names[0]} < {names[1]} <= {MAX_RANKS:,}"
        )
    if names[0] == "RANK":
        return Job(int(rank), int(size), _hashed(_torchrun_launch(size)))
    launch = " ".join(os.environ.get(name, "") for name in _LAUNCHERS[names]).strip()
    job = Job(int(rank), int(size), _hashed(launch), maybe_alone=True)
    # A task may spawn a process for each GPU, and all of those inherit its variables.
    group = job_of_process_group()
    return (
        job._replace(rank=group.rank, world_size=group.world_size) if group.world_size > 1 else job
    )


def _is_slurm_shell() -> bool:
    """A batch script or an interactive shell is told that it is task 0 of many, and runs once."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    if not step:
        return os.environ.get("ENVIRONMENT") == "BATCH"
    return (
        "SLURM_PTY_PORT" in os.environ or not step.isdecimal() or int(step) >= _SLURM_SPECIAL_STEPS
    )


def _torchrun_launch(size: str) -> str:
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "").removeprefix("none")
    if os.environ.get("LOCAL_WORLD_SIZE") == size:
        # On one node, torchrun gives each attempt a folder, and each rank one inside it.
        launch += os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    return launch


def _hashed(launch: str) -> str:
    return launch and xxhash.xxh3_64_hexdigest(os.fsencode(launch))


def in_process_group() -> bool:
    """Whether torch.distributed is running, whose collectives keep the ranks in step."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def job_of_process_group() -> Job:
    """Return the place that torch.distributed was given, as by `multiprocessing.spawn`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not in_process_group():
        return Job()
    return Job(distributed.get_rank(), distributed.get_world_size())
