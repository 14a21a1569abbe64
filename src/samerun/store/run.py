"""Reading a run, one step at a time."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path

from samerun.errors import FormatError
from samerun.store import dtypes, layout
from samerun.store.description import Setup
from samerun.store.digest import sketch_dtype, summarise
from samerun.store.documents import read_document
from samerun.store.dtypes import Array
from samerun.store.entry import Entry, Unobserved
from samerun.store.tensor_files import TensorFile

_OPEN_FILES = 16


@dataclass
class Step:
    """One rank's entries in one step, in execution order."""

    entries: list[Entry] = field(default_factory=list)
    unobserved: list[Unobserved] = field(default_factory=list)
    finished: bool = True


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
    later_steps = 0
    """Where this is the first step of a run that is compared with a file: how many follow."""

    @abstractmethod
    def read_step(self, rank: int, step: int) -> Step:
        """Read one of the steps in `steps`."""

    def has_step(self, rank: int, step: int) -> bool:
        """Whether `read_step` can read this step."""
        steps = self.steps.get(rank, [])
        at = bisect_left(steps, step)
        return steps[at : at + 1] == [step]

    @property
    def setup(self) -> Setup:
        """What the run built, and its environment."""
        return Setup()

    @property
    def complete(self) -> bool:
        """False if the run was killed, failed, or is still being written."""
        return not self.cut_short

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


class RunFolder(Run):
    """A run that samerun recorded."""

    def __init__(self, path: Path) -> None:
        layout.check_manifest(path, "run")
        self.path, self.steps, self.cut_short = path, {}, {}
        self._parts: dict[tuple[int, int], list[Path]] = {}
        self._setups: dict[int, Path] = {}
        self._open = lru_cache(_OPEN_FILES)(_open_tensors)
        for home in sorted(path.absolute().iterdir()):
            if match := layout.RANK_FOLDER.fullmatch(home.name):
                self._list_rank(int(match[1]), home)
        if not self.steps:
            self.steps[0], self.cut_short[0] = [], "it holds no data"

    def _list_rank(self, rank: int, home: Path) -> None:
        # The ending is read first, so a run that finishes meanwhile does not look damaged.
        ending = None
        if (home / layout.ENDING).exists():
            ending = read_document(home / layout.ENDING, layout.Ending)
            self.never_called += tuple(ending.never_called)
            self.command = tuple(ending.command)
        self.replayed |= (home / layout.REPLAY).exists()
        if (home / layout.RESUME).exists():
            self.start = max(self.start, read_document(home / layout.RESUME, int))
        if (home / layout.SETUP).exists() or (ending and ending.has_setup):
            self._setups[rank] = home / layout.SETUP
        if ending is None or ending.cut_short:
            reason = ending and ending.cut_short
            self.cut_short[rank] = reason or "it was killed, or is still being written"
        names = os.listdir(home / "steps") if (home / "steps").is_dir() else []
        matches = filter(None, map(layout.PART_FILE.fullmatch, names))
        parts = sorted((int(m[1]), int(m[2]), int(m[3]), m[0]) for m in matches)
        expected = len(parts) if ending is None else ending.parts
        if len(parts) != expected or any(part[0] != n for n, part in enumerate(parts)):
            raise FormatError(f"{self.path} is truncated: files are missing from {home.name}/steps")
        steps: dict[int, list[Path]] = {}
        for _, step, index, name in parts:
            if index == 0:
                steps[step] = []
            steps.setdefault(step, []).append(home / "steps" / name)
        self.steps[rank] = sorted(steps)
        self._parts.update({(rank, step): paths for step, paths in steps.items()})

    @cached_property
    def setup(self) -> Setup:
        return read_document(self._setups[min(self._setups)], Setup) if self._setups else Setup()

    def read_step(self, rank: int, step: int) -> Step:
        result = Step()
        for path in self._parts[rank, step]:
            part = read_document(path, layout.Part)
            source = _PartSource(f"{path.parent.parent}/tensors", part.sketches, self._open)
            source.check_sizes(part.files)
            for entry in part.entries:
                entry.rank, entry.step, entry.source = rank, step, source
                if entry.dtype is not None and entry.digest is None:
                    raise FormatError(f"{path} is damaged: {entry.name} has no digest")
            result.entries += part.entries
            result.unobserved += part.unobserved
            result.finished = part.ends_step
        result.entries.sort(key=attrgetter("position"))
        return result


def _open_tensors(folder: str, name: str) -> TensorFile:
    return TensorFile(Path(folder, name))


@dataclass
class _PartSource:
    folder: str
    sketches: str | None
    open: Callable[[str, str], TensorFile]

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
        return self.open(self.folder, entry.file).view(entry.digest.hash, entry.dtype, entry.shape)

    def sketch(self, entry: Entry) -> Array:
        assert entry.dtype is not None
        if entry.inline is not None:
            return summarise(self.view(entry), "").sketch
        if entry.sketch is None or self.sketches is None:
            raise FormatError(f"{self.folder} is damaged: {entry.name} has no sketch")
        (start, length), dtype = entry.sketch, sketch_dtype(entry.dtype)
        stored = self.open(self.folder, self.sketches).raw("sketches")
        return dtypes.from_bytes(stored, dtype.name, [length // dtype.itemsize], start, length)
