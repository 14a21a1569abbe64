"""A run together with the recordings of its child processes."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from samerun.core.description import Setup
from samerun.core.entry import Coverage
from samerun.core.operation import Operation
from samerun.core.run import Run, RunView, Step
from samerun.core.text import count
from samerun.storage import layout
from samerun.storage.run_folder import RunFolder, merged

UNRECORDED = ".unrecorded"
"""The suffix of a file that says why a child could not record."""


def open_with_children(path: Path) -> Run:
    """Open a run folder. Children that trained, or an only child, become further ranks, in the
    order in which they were started. If the parent only launched one job, that job is the run."""
    run = RunFolder(path)
    folders = [home / layout.CHILDREN for home in layout.rank_folders(path).values()]
    found = [f / name for f in folders if f.is_dir() for name in sorted(os.listdir(f))]
    children = [RunFolder(child) for child in found if (child / layout.MANIFEST).is_file()]
    reasons = [p.read_text(errors="replace")[:400] for p in found if p.suffix == UNRECORDED]
    kept = [c for c in children if len(children) == 1 or (c.coverage and c.coverage.trained)]
    idle = not any(run.steps.values())
    kept = kept or children * idle
    gaps = [f"A child process could not be recorded: {reason}" for reason in reasons]
    if left := len(children) - len(kept):
        gaps.append(
            f"{count(left, 'child process', 'child processes')} ran a model without training."
        )
    coverage = merged(run.coverage, Coverage(gaps=tuple(gaps))) if gaps else run.coverage
    for child in kept:
        coverage = merged(coverage, child.coverage or Coverage())
    if idle and len(kept) == 1:
        (job,) = kept
        job.path, job.command, job.coverage = run.path, run.command, coverage
        job.cut_short = {**run.cut_short, **job.cut_short}
        return job
    run.coverage = coverage
    return _Family(run, kept) if kept else run


class _Family(RunView):
    def __init__(self, parent: Run, children: list[RunFolder]) -> None:
        super().__init__(parent)
        listed = [(child, rank) for child in children for rank in child.steps]
        self._own = dict(enumerate(listed, parent.world_size))
        self.children = tuple(self._own)
        self.replayed |= any(child.replayed for child in children)
        self.steps = {**self.steps, **{n: c.steps[r] for n, (c, r) in self._own.items()}}
        self.cut_short = {
            **self.cut_short,
            **{n: c.cut_short[r] for n, (c, r) in self._own.items() if r in c.cut_short},
        }

    def setup_of(self, rank: int) -> Setup:
        run, own = self._own.get(rank, (self.run, rank))
        return run.setup_of(own)

    def read_step(self, rank: int, step: int) -> Step:
        if rank not in self._own:
            return self.run.read_step(rank, step)
        child, own = self._own[rank]
        contents = child.read_step(own, step)
        return replace(contents, entries=[structs.replace(e, rank=rank) for e in contents.entries])

    def read_operations(self, rank: int, step: int) -> list[Operation]:
        run, own = self._own.get(rank, (self.run, rank))
        return [structs.replace(one, rank=rank) for one in run.read_operations(own, step)]

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        if rank in self._own:
            return super().read_stretches(rank, step)
        return self.run.read_stretches(rank, step)
