"""Reading a run, one step at a time."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from samerun.errors import FormatError
from samerun.frameworks.ranks import MAX_RANKS
from samerun.store import dtypes, layout
from samerun.store.claiming import leftovers
from samerun.store.description import Setup, checked
from samerun.store.digest import sketch_dtype, summarise
from samerun.store.documents import read_document
from samerun.store.dtypes import Array
from samerun.store.entry import Entry, Unobserved
from samerun.store.tensor_files import OpenFiles, TensorFile

T = TypeVar("T")

_PARTS_AT_ONCE = 3
_FACTS = (
    "path", "steps", "cut_short", "never_called", "replayed", "start", "command", "flat",
    "nameless", "world_size", "sharded",
)  # fmt: skip


@dataclass
class Step:
    """One rank's entries in one step, in execution order."""

    entries: list[Entry] = field(default_factory=list)
    unobserved: list[Unobserved] = field(default_factory=list)
    finished: bool = True
    whole: bool = True
    """False where these are only a stretch of the step's entries."""


class Run(ABC):
    """Something that can be listed and compared."""

    path: Path
    steps: dict[int, list[int]]
    """Each rank's step numbers, in order."""
    cut_short: dict[int, str]
    """Why a rank did not finish, for each rank that did not."""
    never_called: tuple[str, ...] = ()
    """Watched models that no step saw."""
    replayed = False
    """Whether its module boundaries were overwritten with another run's."""
    start = 0
    """The step at which the run was resumed from a checkpoint."""
    command: tuple[str, ...] = ()
    """The script and arguments that `samerun record` ran."""
    flat = False
    """Whether it is only named values, as a file is, with no steps or kinds."""
    nameless = False
    world_size = 1
    """How many ranks the job had, whether or not each left data."""
    sharded = False
    """Whether some of its entries are parts of DTensors."""
    later_steps = 0
    """Where this is the first step of a run that is compared with a file: how many follow."""

    @abstractmethod
    def read_step(self, rank: int, step: int) -> Step:
        """Read one of the steps in `steps`."""

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        """Yield the step whole or, if that would take too much memory, a stretch at a time."""
        yield self.read_step(rank, step)

    def has_step(self, rank: int, step: int) -> bool:
        """Whether `read_step` can read this step."""
        steps = self.steps.get(rank, [])
        at = bisect_left(steps, step)
        return steps[at : at + 1] == [step]

    @property
    def setup(self) -> Setup:
        """What the run built, and its environment. Of several ranks, the lowest one's."""
        return self.setup_of(min(self.steps, default=0))

    def setup_of(self, rank: int) -> Setup:
        """Return what one rank built."""
        return Setup()

    @property
    def complete(self) -> bool:
        """False if the run was killed, failed, or is still being written."""
        return not self.cut_short

    @property
    def why_cut_short(self) -> str | None:
        """The first few reasons in `cut_short`: a rank that dies makes the others fail too."""
        reasons = list(dict.fromkeys(self.cut_short.values()))
        if not reasons or self.world_size == 1:
            return next(iter(reasons), None)
        return "; ".join(map(self._with_ranks, reasons[:3]))

    def _with_ranks(self, reason: str) -> str:
        ranks = [str(rank) for rank, own in self.cut_short.items() if own == reason]
        listed = ", ".join(ranks[:5] + ["..."] * (len(ranks) > 5))
        return f"{reason} (rank{'s' * (len(ranks) > 1)} {listed} of {self.world_size})"

    def iter_steps(self) -> Iterator[tuple[int, int, Step]]:
        """Yield `(step, rank, contents)` in order, holding one step in memory at a time."""
        for step, rank in sorted((s, rank) for rank, steps in self.steps.items() for s in steps):
            yield step, rank, self.read_step(rank, step)

    @cached_property
    def entries(self) -> list[Entry]:
        """Every entry, by step, rank and position."""
        return [entry for _, _, step in self.iter_steps() for entry in step.entries]

    @cached_property
    def unobserved(self) -> list[Unobserved]:
        """The modules and arguments that some step did not see."""
        found = (item for _, _, step in self.iter_steps() for item in step.unobserved)
        return list(dict.fromkeys(i for i in found if i.reason not in ("none", "inner_gradient")))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, complete={self.complete})"


class RunView(Run):
    """Another run, with its facts, for a subclass to show in another way."""

    def __init__(self, run: Run) -> None:
        self.run = run
        for name in _FACTS:
            setattr(self, name, getattr(run, name))

    def setup_of(self, rank: int) -> Setup:
        return self.run.setup_of(rank)


class RunFolder(Run):
    """A run that samerun recorded or, with `only`, one of its ranks."""

    def __init__(self, path: Path, only: int | None = None) -> None:
        layout.check_manifest(path, "run")
        self.path, self.steps, self.cut_short = path, {}, {}
        self._parts: dict[tuple[int, int], list[str]] = {}
        self._homes = layout.rank_folders(path.absolute())
        self._described: list[int] = []
        self._open = OpenFiles()
        self._read_setup = lru_cache(2)(_read_setup)
        homes = {rank: home for rank, home in self._homes.items() if only in (None, rank)}
        # Endings are read first, so a run that finishes meanwhile does not look damaged.
        endings = {r: _optional(home / layout.ENDING, layout.Ending) for r, home in homes.items()}
        starts = {r: _optional(home / layout.START, layout.Start) for r, home in homes.items()}
        stale = self._find_job(starts, {rank: end.time for rank, end in endings.items() if end})
        for rank in range(self.world_size) if only is None else [only]:
            if rank in stale or rank not in homes:
                self.steps[rank] = []
                self.cut_short[rank] = (
                    "its folder is from an earlier job" if rank in stale else "it holds no data"
                )
            else:
                self._list_rank(rank, homes[rank], endings[rank])

    def _find_job(self, starts: dict[int, layout.Start | None], ends: dict[int, float]) -> set[int]:
        """Set the world size, and return the ranks that do not belong."""
        if not any(starts.values()):
            if (highest := max(starts, default=0)) >= MAX_RANKS:
                raise FormatError(f"{self.path} has a rank beyond the limit of {MAX_RANKS:,}")
            self.world_size = highest + 1
            return set()
        known = {rank: start or layout.Start() for rank, start in starts.items()}
        self.world_size = max(known.values(), key=attrgetter("time", "generation")).world_size
        return leftovers(known, ends)

    def _list_rank(self, rank: int, home: Path, ending: layout.Ending | None) -> None:
        if ending is not None:
            self.never_called = tuple(dict.fromkeys([*self.never_called, *ending.never_called]))
            self.command = self.command or tuple(ending.command)
        self.replayed |= (home / layout.REPLAY).exists()
        self.sharded |= (home / layout.SHARDED).exists()
        self.start = max(self.start, _optional(home / layout.RESUME, int) or 0)
        if (home / layout.SETUP).exists() or (ending and ending.has_setup):
            self._described.append(rank)
        if ending is None or ending.cut_short:
            reason = ending and ending.cut_short
            self.cut_short[rank] = reason or "it was killed, or is still being written"
        parts = _list_parts(home / "steps")
        if ending is None and parts:  # a listing may skip a file that appears while it is made
            parts = [part for part in _list_parts(home / "steps") if part <= parts[-1]]
        expected = len(parts) if ending is None else ending.parts
        if len(parts) != expected or any(part[0] != n for n, part in enumerate(parts)):
            raise FormatError(f"{self.path} is truncated: files are missing from {home.name}/steps")
        steps: dict[int, list[str]] = {}
        for _, step, index, name in parts:
            if index == 0:
                steps[step] = []
            steps.setdefault(step, []).append(name)
        self.steps[rank] = sorted(steps)
        self._parts.update({(rank, step): names for step, names in steps.items()})

    def setup_of(self, rank: int) -> Setup:
        if not self._described:
            return Setup()
        home = self._homes[rank if rank in self._described else self._described[0]]
        return self._read_setup(home / layout.SETUP)

    def read_step(self, rank: int, step: int) -> Step:
        result = Step()
        for name in self._parts[rank, step]:
            part = self._read_part(rank, step, name)
            result.entries += part.entries
            result.unobserved += part.unobserved
            result.finished = part.ends_step
        result.entries.sort(key=attrgetter("position"))
        return result

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        names = self._parts[rank, step]
        if len(names) <= _PARTS_AT_ONCE:
            yield self.read_step(rank, step)
            return
        last = self._read_part(rank, step, names[-1])
        for name in names:
            part = last if name == names[-1] else self._read_part(rank, step, name)
            entries = sorted(part.entries, key=attrgetter("position"))
            yield Step(entries, last.unobserved, last.ends_step, whole=False)

    def _read_part(self, rank: int, step: int, name: str) -> layout.Part:
        path = self._homes[rank] / "steps" / name
        part = read_document(path, layout.Part)
        source = PartSource(f"{self._homes[rank]}/tensors", part.sketches, self._open)
        source.check_sizes(part.files)
        for entry in part.entries:
            entry.rank, entry.step, entry.source = rank, step, source
            if flaw := layout.flaw_of(entry):
                raise FormatError(f"{path} is damaged: {entry.name[:80]!r} {flaw}")
        return part


def _read_setup(path: Path) -> Setup:
    return checked(read_document(path, Setup), path)


def _optional(path: Path, schema: type[T]) -> T | None:
    return read_document(path, schema) if path.exists() else None


def _list_parts(folder: Path) -> list[tuple[int, int, int, str]]:
    matches = map(layout.PART_FILE.fullmatch, os.listdir(folder) if folder.is_dir() else [])
    return sorted((int(m[1]), int(m[2]), int(m[3]), m[0]) for m in matches if m)


@dataclass
class PartSource:
    """Where the tensors of one part lie. It can be sent to a process that sees the same files."""

    folder: str
    sketches: str | None
    files: OpenFiles

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Equal hashes spare the read, so without this a truncated run could pass."""
        for name, expected in sizes.items():
            path = os.path.join(self.folder, name)
            if not os.path.isfile(path):
                raise FormatError(f"{path} is missing")
            if (size := os.path.getsize(path)) != expected:
                raise FormatError(f"{path} is truncated or damaged: {size:,} of {expected:,} bytes")

    def view(self, entry: Entry) -> Array:
        assert entry.dtype is not None and entry.digest is not None
        if entry.inline is not None:
            return dtypes.from_bytes(entry.inline, entry.dtype, entry.shape, 0, len(entry.inline))
        assert entry.file is not None
        # A file of one tensor is not kept open, so that its pages go once it has been read.
        path = f"{self.folder}/{entry.file}"
        file = (
            TensorFile(Path(path))
            if entry.file.startswith(entry.digest.hash)
            else self.files.get(path)
        )
        return file.view(entry.digest.hash, entry.dtype, entry.shape)

    def sketch(self, entry: Entry) -> Array:
        assert entry.dtype is not None
        if entry.inline is not None:
            return summarise(self.view(entry), "").sketch
        if entry.sketch is None or self.sketches is None:
            raise FormatError(f"{self.folder} is damaged: {entry.name} has no sketch")
        (start, length), dtype = entry.sketch, sketch_dtype(entry.dtype)
        stored = self.files.get(f"{self.folder}/{self.sketches}").raw("sketches")
        return dtypes.from_bytes(stored, dtype.name, [length // dtype.itemsize], start, length)
