"""Checkpoints that several ranks save side by side, and that count once all of them have.

Each rank has a folder of its own, and marks a save as finished with an empty file. One listing of
those marks tells every rank the same thing, with no collective.
"""

from __future__ import annotations

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from samerun.adapters.ranks import Job, in_process_group
from samerun.core.errors import warn
from samerun.storage import layout
from samerun.storage.checkpoints import folder as checkpoints
from samerun.storage.checkpoints.locks import locked

_MARKS = "finished"
_MARK = re.compile(r"step(\d{1,18})-([0-9a-f]{16})-rank(\d{1,9})-of(\d{1,9})-(\d{8,18})(-alone)?")
_MOST_AHEAD = 16
"""How many saves a rank keeps for others that have not finished theirs."""
_PATIENCE = 5.0
"""How many seconds a restore waits for them to begin."""


class SavedSet(NamedTuple):
    """One step's checkpoint: a document for each rank."""

    step: int
    paths: dict[int, Path]


class _Mark(NamedTuple):
    number: int
    step: int
    origin: str
    rank: int
    world_size: int
    alone: bool
    name: str


def finished_sets(folder: Path) -> list[SavedSet]:
    """Return the checkpoints that every rank has finished, the latest saved first."""
    if not checkpoints.check_folder(folder):
        return []
    single = [SavedSet(step, {0: path}) for step, path in checkpoints.list_saves(folder)]
    sets = [
        SavedSet(marks[0].step, {m.rank: _document(folder, m) for m in marks})
        for marks in _finished(folder, _marks(folder))
    ]
    return sets + single


def stranded_step(folder: Path) -> int | None:
    """Return the latest step saved, if it does not count and no other rank has begun a save."""
    marks = _marks(folder)
    lone = marks and marks[0].world_size > 1 and len(layout.rank_folders(folder)) == 1
    return marks[0].step if lone and not marks[0].alone else None


def withdraw(path: Path) -> None:
    """Stop a rank's damaged document from counting, so that all ranks fall back together."""
    folder = path.parent.parent
    for mark in _marks(folder):
        if _document(folder, mark) == path:
            (folder / _MARKS / mark.name).unlink(missing_ok=True)


class SetWriter:
    """Adds one rank's saves to a folder."""

    def __init__(self, folder: Path, job: Job, keep: int) -> None:
        self._folder, self._job, self._keep = folder, job, keep
        self._reached, self._warned = -1, False
        self.restored(None)

    def gives_up(self, step: int) -> None:
        """Let the checkpoints up to `step` be dropped in their turn. Later ones are another job's
        work, which one that starts again from the beginning must not delete."""
        self._reached = max(self._reached, step)

    def restored(self, step: int | None) -> None:
        """Saves pair only with those of the same launch that went on from the same step. Half of
        one that a crash cut short must not be completed by the next job."""
        self._lineage, self._repeats = (self._job.launch, step), Counter[int]()
        self._latest: tuple[int, str] | None = None

    def await_others(self) -> None:
        """Wait until this rank's latest save counts. A rank that restored sooner would go back
        further than the slowest one, and none of their later saves would pair."""
        if self._latest is None or not in_process_group():
            return
        deadline = time.monotonic() + _PATIENCE
        while not self._latest_counts() and time.monotonic() < deadline:
            time.sleep(0.05)
        for other in () if self._latest_counts() else layout.rank_folders(self._folder).values():
            with locked(other, writing=False):  # held for as long as it is saving
                pass
        if not self._latest_counts():
            warn(
                f"not every rank has saved step {self._latest[0]} in {self._folder}, "
                "so they may not all restore the same step"
            )

    def _latest_counts(self) -> bool:
        finished = _finished(self._folder, _marks(self._folder))
        return any((marks[0].step, marks[0].origin) == self._latest for marks in finished)

    def write(self, step: int, saved: checkpoints.Saved, tensors: Sequence[Any]) -> None:
        """Save, and then drop what no rank needs any more."""
        folder, rank, world_size = self._folder, self._job.rank, self._job.world_size
        self.gives_up(step)
        if world_size == 1 and not (folder / _MARKS).exists():
            checkpoints.write_checkpoint(folder, step, saved, tensors, self._retained)
            return
        folder.mkdir(parents=True, exist_ok=True)
        checkpoints.mark_folder(folder)
        (folder / _MARKS).mkdir(exist_ok=True)
        self._repeats[step] += 1
        origin = xxhash.xxh3_64_hexdigest(repr((self._lineage, self._repeats[step])).encode())

        def finish(saves: list[tuple[int, Path]]) -> list[Path]:
            lone = len(layout.rank_folders(folder)) == 1
            # Collectives let no rank fall two saves behind, so the others never save here. Nor
            # will they where one process has been saving for the job before.
            alone = lone and (
                self._job.maybe_alone
                or (len(saves) > 1 and (in_process_group() or bool(checkpoints.list_saves(folder))))
            )
            number = saves[0][1].name.partition("-")[0]
            name = f"step{step}-{origin}-rank{rank}-of{world_size}-{number}{'-alone' * alone}"
            (folder / _MARKS / name).touch()
            for written in (folder / _MARKS, folder):
                checkpoints.sync(written)
            return self._prune()

        checkpoints.write_checkpoint(folder / f"rank-{rank}", step, saved, tensors, finish)
        self._latest = (step, origin) if world_size > 1 else None

    def _retained(self, saves: list[tuple[int, Path]]) -> list[Path]:
        latest: dict[int, Path] = {}
        for step, path in saves:
            latest.setdefault(step, path)
        return [latest[step] for step in self._kept(list(latest))]

    def _kept(self, steps: list[int]) -> list[int]:
        """Choose among steps, which are listed with the latest saved first."""
        later = sorted(step for step in steps if step > self._reached)
        if later and not self._warned and self._lineage[1] is None:
            self._warned = True
            warn(
                f"{self._folder} holds step {later[-1]}, and this job is at step {self._reached} "
                "without having called restore(). The later checkpoints stay until the job passes "
                f"them; restore({later[-1]}) goes on from there."
            )
        return [step for n, step in enumerate(steps) if n < self._keep or step > self._reached]

    def _prune(self) -> list[Path]:
        marks = _marks(self._folder)
        own = [mark for mark in marks if mark.rank == self._job.rank]
        sets = {members[0].step: members for members in _finished(self._folder, marks)}
        finished = [sets[step] for step in self._kept(list(sets))]
        kept = [mark for members in finished for mark in members if mark.rank == self._job.rank]
        ahead = [mark for mark in own if not kept or mark.number > kept[0].number]
        if len(ahead) > _MOST_AHEAD:
            warn(
                f"the last {_MOST_AHEAD} saves in {self._folder} cannot be restored. Every rank "
                "must save and restore the same steps; otherwise pass per_rank=False"
            )
        kept += ahead[:_MOST_AHEAD]
        for mark in own:
            if mark not in kept:
                (self._folder / _MARKS / mark.name).unlink(missing_ok=True)
        return [_document(self._folder, mark) for mark in kept]


def _marks(folder: Path) -> list[_Mark]:
    """Return all ranks' marks, each rank's latest first."""
    names = os.listdir(folder / _MARKS) if (folder / _MARKS).is_dir() else []
    matches = filter(None, map(_MARK.fullmatch, names))
    marks = (
        _Mark(int(m[5]), int(m[1]), m[2], int(m[3]), int(m[4]), bool(m[6]), m[0]) for m in matches
    )
    return sorted((mark for mark in marks if mark.rank < mark.world_size), reverse=True)


def _finished(folder: Path, marks: list[_Mark]) -> list[list[_Mark]]:
    sets: dict[object, dict[int, _Mark]] = defaultdict(dict)
    for mark in marks:
        sets[mark.step, mark.origin, mark.world_size].setdefault(mark.rank, mark)
    only_one = len(layout.rank_folders(folder)) == 1
    latest: dict[int, list[_Mark]] = {}
    ranked = ([ranks[rank] for rank in sorted(ranks)] for ranks in sets.values())
    for members in sorted(ranked, reverse=True):  # by the lowest rank's count of its saves
        if len(members) == members[0].world_size or (only_one and members[0].alone):
            latest.setdefault(members[0].step, members)
    return list(latest.values())


def _document(folder: Path, mark: _Mark) -> Path:
    return folder / f"rank-{mark.rank}" / f"{mark.number:08d}-step{mark.step}.json"
