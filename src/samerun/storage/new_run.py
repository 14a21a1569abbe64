"""Taking a folder for a recording, alone or beside the other ranks of a job.

Ranks exchange nothing, and each changes only its own folder. So a rank that dies before it starts
leaves its folder from the job before in place, and `leftovers` must tell that one apart.
"""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from samerun.adapters.ranks import Job
from samerun.core.errors import FormatError, OccupiedError
from samerun.storage import layout
from samerun.storage.documents import TEMPORARY_SUFFIX, read_document, write_document

_PEERS_READ = 16
"""Reading every other rank's folder would cost a large job the square of its size."""


def check_vacant(folder: Path, overwrite: bool, job: Job = Job()) -> None:
    """Raise unless this rank may record into `folder`."""
    if folder.exists() and not folder.is_dir():
        raise OccupiedError(f"{folder} is a file; a run needs a folder")
    if not folder.exists() or all(name.endswith(TEMPORARY_SUFFIX) for name in os.listdir(folder)):
        return
    try:
        layout.check_manifest(folder, "run")
    except FormatError as error:
        raise OccupiedError(f"{folder} is not empty and will not be replaced: {error}") from error
    starts = _starts(folder, job)
    joining = job.world_size > 1 and job.rank not in starts
    if not (overwrite or (joining and all(_is_of(start, job) for start in starts.values()))):
        raise OccupiedError(
            f"{folder} is not empty: it holds a run. Pass --overwrite "
            "(overwrite=True) to replace it."
        )


def claim(folder: Path, overwrite: bool, job: Job) -> Path:
    """Make an empty folder for the rank, and return it. Files that are no run's are left."""
    check_vacant(folder, overwrite, job)
    folder.mkdir(parents=True, exist_ok=True)
    generation = _generation(_starts(folder, job), job)
    home = folder / f"rank-{job.rank}"
    surplus = [path for rank, path in layout.rank_folders(folder).items() if rank >= job.world_size]
    for old in [home, *(surplus if job.rank == 0 else ())]:
        if overwrite and old.exists():
            shutil.rmtree(old.rename(_hidden(folder)))
    layout.write_manifest(folder, "run")
    new = _hidden(folder)
    for name in ("steps", "tensors"):
        (new / name).mkdir(parents=True)
    if job.world_size > 1:
        write_document(
            new / layout.START, layout.Start(job.world_size, job.launch, generation, time.time())
        )
    try:
        new.rename(home)
    except OSError as error:
        shutil.rmtree(new)
        raise OccupiedError(f"{folder} is being recorded by another process") from error
    return home


def leftovers(starts: Mapping[int, layout.Start], ends: Mapping[int, float]) -> set[int]:
    """Return the ranks whose folders are from an earlier job than the newest one there."""
    newest = max(starts.values(), key=lambda start: (start.time, start.generation))
    job = Job(0, newest.world_size, newest.launch)
    own = {
        rank: start
        for rank, start in starts.items()
        if _is_of(start, job) and rank < job.world_size
    }
    latest = max(start.generation for start in own.values()) if own else 0
    began = min((start.time for start in own.values() if start.generation == latest), default=0)
    # Ranks that ran at the same time are of one job, even where they counted differently.
    return {
        rank
        for rank, start in starts.items()
        if rank not in own or (start.generation < latest and ends.get(rank, start.time) < began)
    }


def _starts(folder: Path, job: Job) -> dict[int, layout.Start]:
    homes, starts = layout.rank_folders(folder), {}
    for rank in {*sorted(homes)[:_PEERS_READ], job.rank} & homes.keys():
        try:
            starts[rank] = read_document(homes[rank] / layout.START, layout.Start)
        except (FormatError, OSError):  # that of a single process, or one that is being replaced
            starts[rank] = layout.Start()
    return starts


def _is_of(start: layout.Start, job: Job) -> bool:
    return (start.world_size, start.launch) == (job.world_size, job.launch)


def _generation(starts: Mapping[int, layout.Start], job: Job) -> int:
    """Count the times that the folder has been recorded into. Join ranks that got there first."""
    latest = max((start.generation for start in starts.values()), default=-1)
    ahead = [rank for rank, start in starts.items() if start.generation == latest]
    joining = ahead and job.rank not in ahead and all(_is_of(starts[rank], job) for rank in ahead)
    return latest if joining else latest + 1


def _hidden(folder: Path) -> Path:
    return folder / f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
