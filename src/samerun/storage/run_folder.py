"""Reading a run that samerun recorded."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from samerun.adapters.ranks import MAX_RANKS
from samerun.core import dtypes
from samerun.core.description import Setup, checked
from samerun.core.digest import sketch_dtype, summarise
from samerun.core.dtypes import Array
from samerun.core.entry import Coverage, Entry, MappedSource
from samerun.core.errors import FormatError
from samerun.core.operation import Operation
from samerun.core.run import Run, Step
from samerun.storage import layout
from samerun.storage.documents import read_document
from samerun.storage.new_run import leftovers
from samerun.storage.operations import list_operations, read_operations
from samerun.storage.tensor_files import OpenFiles, TensorFile

T = TypeVar("T")

_PARTS_AT_ONCE = 3


class RunFolder(Run):
    """A run that samerun recorded or, with `only`, one of its ranks."""

    def __init__(self, path: Path, only: int | None = None) -> None:
        layout.check_manifest(path, "run")
        self.path, self.steps, self.cut_short = path, {}, {}
        self._parts: dict[tuple[int, int], list[str]] = {}
        self._homes = layout.rank_folders(path.absolute())
        self._described: list[int] = []
        self._open = OpenFiles()
        self._list_operations = lru_cache(8)(list_operations)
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
        if (home / layout.COVERAGE).exists() or (ending and ending.has_coverage):
            self.coverage = merged(self.coverage, read_document(home / layout.COVERAGE, Coverage))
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
        parts = [self._read_part(rank, step, name) for name in self._parts[rank, step]]
        entries = sorted((e for part in parts for e in part.entries), key=attrgetter("position"))
        return Step(entries, [u for part in parts for u in part.unobserved], parts[-1].ends_step)

    def read_operations(self, rank: int, step: int) -> list[Operation]:
        steps = self._list_operations(self._homes[rank]) if rank in self._homes else {}
        return [one for path in steps.get(step, ()) for one in read_operations(path, rank, step)]

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        names = self._parts[rank, step]
        if len(names) <= _PARTS_AT_ONCE:
            yield self.read_step(rank, step)
            return
        last = self._read_part(rank, step, names[-1])
        # A run's final weights follow the part that ended its last step.
        unobserved = last.unobserved or self._read_part(rank, step, names[-2]).unobserved
        for name in names:
            part = last if name == names[-1] else self._read_part(rank, step, name)
            entries = sorted(part.entries, key=attrgetter("position"))
            yield Step(entries, unobserved, last.ends_step, whole=False)

    def _read_part(self, rank: int, step: int, name: str) -> layout.Part:
        path = self._homes[rank] / "steps" / name
        part = read_document(path, layout.Part)
        source = PartSource(f"{self._homes[rank]}/tensors", part.sketches, self._open)
        source.check_sizes(part.files)
        part.entries += part.newer
        for entry in part.entries:
            if flaw := layout.flaw_of(entry):
                raise FormatError(f"{path} is damaged: {entry.name[:80]!r} {flaw}")
        part.entries = [replace(e, rank=rank, step=step, source=source) for e in part.entries]
        return part


def merged(known: Coverage | None, other: Coverage) -> Coverage:
    """Return the coverage of two processes of one run."""
    known = known or other
    return replace(
        known,
        gaps=tuple(dict.fromkeys(known.gaps + other.gaps)),
        unseen_training=tuple(dict.fromkeys(known.unseen_training + other.unseen_training)),
        trained=known.trained or other.trained,
        not_torch=tuple(dict.fromkeys(known.not_torch + other.not_torch)),
        stopped_at=known.stopped_at or other.stopped_at,
    )


def _read_setup(path: Path) -> Setup:
    return checked(read_document(path, Setup), path)


def _optional(path: Path, schema: type[T]) -> T | None:
    return read_document(path, schema) if path.exists() else None


def _list_parts(folder: Path) -> list[tuple[int, int, int, str]]:
    matches = map(layout.PART_FILE.fullmatch, os.listdir(folder) if folder.is_dir() else [])
    return sorted((int(m[1]), int(m[2]), int(m[3]), m[0]) for m in matches if m)


@dataclass
class PartSource(MappedSource):
    """Where the tensors of one part lie. It can be sent to a process that sees the same files."""

    folder: str
    sketches: str | None
    files: OpenFiles
    _latest: tuple[str, TensorFile | None] = ("", None)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PartSource, (self.folder, self.sketches, self.files)

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Equal hashes spare the read, so without this a truncated run could pass."""
        for name, expected in sizes.items():
            path = os.path.join(self.folder, name)
            if not os.path.isfile(path):
                raise FormatError(f"{path} is missing")
            if (size := os.path.getsize(path)) != expected:
                raise FormatError(f"{path} is truncated or damaged: {size:,} of {expected:,} bytes")

    def view(self, entry: Entry, bits: bool = False) -> Array:
        assert entry.dtype is not None and entry.digest is not None
        if entry.inline is not None:
            return dtypes.from_bytes(
                entry.inline, entry.dtype, entry.shape, 0, len(entry.inline), bits
            )
        assert entry.file is not None
        name, file = self._latest
        if name != entry.file or file is None:
            path = f"{self.folder}/{entry.file}"
            if entry.file.startswith(entry.digest.hash):
                file = TensorFile(Path(path))  # not kept, so its pages go once it has been read
            else:
                self._latest = entry.file, (file := self.files.get(path))
        return file.view(entry.digest.hash, entry.dtype, entry.shape, bits)

    def sketch(self, entry: Entry) -> Array:
        assert entry.dtype is not None
        if entry.inline is not None:
            return summarise(self.view(entry), "").sketch
        return self._stored(entry, entry.sketch, sketch_dtype(entry.dtype).name)

    def row_sketch(self, entry: Entry) -> Array | None:
        return self._stored(entry, entry.row_sketch, "float32") if entry.row_sketch else None

    def _stored(self, entry: Entry, place: tuple[int, int] | None, dtype: str) -> Array:
        if place is None or self.sketches is None:
            raise FormatError(f"{self.folder} is damaged: {entry.name} has no sketch")
        stored = self.files.get(f"{self.folder}/{self.sketches}").raw("sketches")
        return dtypes.from_bytes(
            stored, dtype, [place[1] // dtypes.by_name(dtype).itemsize], *place
        )
