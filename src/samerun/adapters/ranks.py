"""This process's place in a distributed job, as its launcher gave it. Asks no other process."""

import os
import sys
from typing import NamedTuple

import xxhash

from samerun.core.errors import UsageError

MAX_RANKS = 2**16


class Job(NamedTuple):
    """`launch` is the same on every rank of one launch, and empty where nothing tells launches
    apart."""

    rank: int = 0
    world_size: int = 1
    launch: str = ""


def current_job() -> Job:
    """Read `RANK` and `WORLD_SIZE`. Without both, the process is on its own."""
    rank, size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank or not size or rank == "-1" or size in ("0", "1"):
        return Job()
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= MAX_RANKS):
        raise UsageError(
            f"RANK={rank[:20]} and WORLD_SIZE={size[:20]} must be whole numbers, with "
            f"RANK < WORLD_SIZE <= {MAX_RANKS:,}"
        )
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "").removeprefix("none")
    if os.environ.get("LOCAL_WORLD_SIZE") == size:
        # On one node, torchrun gives each attempt a folder, and each rank one inside it.
        launch += os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    return Job(int(rank), int(size), launch and xxhash.xxh3_64_hexdigest(os.fsencode(launch)))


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
