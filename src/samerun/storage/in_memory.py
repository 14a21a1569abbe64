"""Runs that were never recorded: values in memory, and the contents of other tools' files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from samerun.adapters import nests
from samerun.adapters.contents import values_in
from samerun.adapters.registry import adapter_of
from samerun.core import dtypes
from samerun.core.digest import summarise
from samerun.core.dtypes import Array
from samerun.core.entry import Coverage, Entry, Kind
from samerun.core.hashing import content_hash
from samerun.core.run import Run, Step
from samerun.storage.capture import capture, own_part, storable

IN_MEMORY_BYTES = 16 * 2**20
"""A tensor that must be unpacked or reordered goes through a temporary file beyond this size.
Eight threads may each hold two."""


class ArraySource:
    """The source of one entry whose array is at hand, or is fetched on demand."""

    def __init__(
        self, fetch: Callable[[], Array], sketch: Array | None = None, rows: Array | None = None
    ) -> None:
        self._fetch, self._sketch, self._rows = fetch, sketch, rows

    def view(self, entry: Entry) -> Array:
        array = self._fetch()
        if array.flags.c_contiguous and array.dtype.byteorder != ">":
            return array
        ordered = scratch_array(array.shape, dtypes.by_name(entry.dtype or ""))
        ordered[...] = array
        return ordered

    def sketch(self, entry: Entry) -> Array:
        assert self._sketch is not None
        return self._sketch

    def row_sketch(self, entry: Entry) -> Array | None:
        return self._rows


def scratch_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array, which a temporary file backs if it is large."""
    if np.prod(shape, dtype=float) * dtype.itemsize <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    import tempfile

    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def with_array(entry: Entry, array: Array, **changes: Any) -> Entry:
    """Return a copy of `entry` that holds `array`."""
    dtype = dtypes.name_of(array.dtype)
    return structs.replace(
        entry, dtype=dtype, shape=array.shape, source=ArraySource(lambda: array), **changes
    )


def with_digest(entry: Entry) -> Entry:
    """Return a tensor's entry with a digest, computing one if it has none."""
    if entry.digest is not None:
        return entry
    array = entry.source.view(entry)
    digest, sketch, _ = summarise(array, content_hash(array))
    return structs.replace(entry, digest=digest, source=ArraySource(lambda: array, sketch))


def leaf_entry(name: str, leaf: Any, kind: Kind = "value", precision: str | None = None) -> Entry:
    """Return the entry of a leaf, which is not copied."""
    leaf, shard = own_part(leaf)
    fields, array = capture(leaf, precision)
    entry = Entry(kind=kind, name=storable(name), shard=shard, **fields)
    return entry if array is None else with_array(entry, array)


def numbered(entries: Iterable[Entry], step: int = 0, rank: int = 0) -> list[Entry]:
    """Give entries their step, their positions, and calls that tell equal names apart."""
    listed, calls = [], Counter[tuple[str, str]]()
    for position, entry in enumerate(entries):
        call = calls[entry.kind, entry.name]
        calls[entry.kind, entry.name] += 1
        listed.append(structs.replace(entry, rank=rank, step=step, position=position, call=call))
    return listed


class MemoryRun(Run):
    """One step of entries. With `nameless`, a lone tensor that has no name of its own."""

    flat = True

    def __init__(
        self, path: Path, entries: Iterable[Entry], nameless: bool = False, weights: bool = False
    ) -> None:
        self.holds_weights = weights and not nameless
        self.path, self.steps, self.cut_short = path, {0: [0]}, {}
        listed = numbered(entries)
        # An empty nest holds nothing, so it must not pass for a match.
        self._entries = [] if nameless and listed[0].constant == ("empty", "") else listed
        self.nameless = nameless and bool(self._entries)

    def read_step(self, rank: int, step: int) -> Step:
        return Step(list(self._entries))


def nest_run(value: object, label: str) -> MemoryRun:
    """Return a nest of tensors in memory as a run."""
    entries = []
    for name, leaf, facts in values_in("", value, read_lazy=True):
        entry = leaf_entry(name or "value", leaf, precision=adapter_of(leaf).lowest_precision(leaf))
        entries.append(structs.replace(entry, **facts) if facts else entry)
    nameless = len(entries) == 1 and not nests.children(value, read_lazy=True)
    run = MemoryRun(Path(label), entries, nameless)
    run.coverage = Coverage()
    return run
