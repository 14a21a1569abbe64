"""Reading a tensor as a table whose rows are tokens, samples or pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry

Shape = tuple[int, ...]
Space = tuple[tuple[int, int], ...]
"""Each forward pass's number, and how many rows it gave."""

_PROBE_COLUMNS = 192
_HUGE = 1e15
"""Stands for NaN and infinity, so that those match themselves and nothing else."""
_TILE = 256
_BLOCK = 2**20


class Layout(NamedTuple):
    """An order of a tensor's axes. The first `split` of them count rows, and the rest columns."""

    axes: tuple[int, ...]
    split: int

    def lead(self, shape: Shape) -> Shape:
        """Return the lengths of the axes that count rows."""
        return tuple(shape[axis] for axis in self.axes[: self.split])

    def trail(self, shape: Shape) -> Shape:
        """Return the lengths of the axes that count columns."""
        return tuple(shape[axis] for axis in self.axes[self.split :])

    def order(self, shape: Shape) -> tuple[int, ...]:
        """Return the order of the axes that are longer than 1."""
        return tuple(axis for axis in self.axes if shape[axis] > 1)

    def moves(self, shape: Shape) -> bool:
        """Whether the table's elements lie in another order than the tensor's."""
        return list(order := self.order(shape)) != sorted(order)

    def table(self, array: Array) -> Array:
        """Return the whole table."""
        rows = math.prod(self.lead(array.shape))
        return contiguous(array.transpose(self.axes)).reshape(rows, -1)

    def tensor(self, table: Array, shape: Shape) -> Array:
        """Invert `table`."""
        moved = table.reshape(self.lead(shape) + self.trail(shape))
        return contiguous(moved.transpose(np.argsort(self.axes).tolist()))

    def pick(self, array: Array, rows: Array, columns: Array) -> Array:
        """Return a few elements of the table, without making it."""
        lead, trail = self.lead(array.shape), self.trail(array.shape)
        down = np.unravel_index(rows[:, None], lead or (1,))
        across = np.unravel_index(columns[None, :], trail or (1,))
        picked: Array = array.transpose(self.axes).reshape((lead or (1,)) + (trail or (1,)))
        return np.asarray(picked[(*down, *across)])


_LAYOUTS = {
    0: ["|"],
    1: ["|0", "0|"],
    2: ["0|1", "01|", "10|", "1|0"],
    3: ["01|2", "10|2", "02|1", "0|12", "1|02", "12|0", "0|21", "012|"],
    4: ["023|1", "012|3", "01|23", "02|13", "10|23", "0|123", "0|231", "0123|"],
    5: ["0234|1", "0123|4", "01|234", "0|1234"],
}
"""The layouts in common use, by the number of axes: batch or sequence first, channels first or
last, heads split off, no batch axis, flattened."""


def contiguous(array: Array) -> Array:
    """Return an array in row order. A large transposed matrix is copied in cache-sized tiles."""
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    if array.ndim != 2 or not array.flags.f_contiguous:
        copy[...] = array
        return copy
    for column in range(0, array.shape[1], _TILE):
        for row in range(0, array.shape[0], _TILE):
            tile = slice(row, row + _TILE), slice(column, column + _TILE)
            copy[tile] = array[tile]
    return copy


@lru_cache(maxsize=4096)
def layouts_of(shapes: frozenset[Shape]) -> list[tuple[Layout, int]]:
    """Return the distinct layouts in which tensors of these shapes have one width, with it."""
    if len(counts := {len(shape) for shape in shapes}) > 1:
        return []
    count = counts.pop()
    known = [
        Layout(tuple(map(int, text.replace("|", ""))), text.index("|"))
        for text in _LAYOUTS.get(count, ())
    ] or [Layout(tuple(range(count)), count - 1)]
    found: dict[object, tuple[Layout, int]] = {}
    for layout in known:
        if len(widths := {math.prod(layout.trail(shape)) for shape in shapes}) == 1:
            key = *widths, *map(layout.order, shapes)
            found.setdefault(key, (layout, widths.pop()))
    return list(found.values())


def spread(count: int, most: int) -> Array:
    """Return up to `most` indices below `count`, from the first to the last."""
    return np.arange(count) if count <= most else np.arange(most) * (count - 1) // (most - 1)


def as_numbers(array: Array) -> Array:
    """Return an array as finite doubles."""
    numbers = dtypes.widen(np.ascontiguousarray(array)).astype(np.float64)
    return np.where(np.isnan(numbers), _HUGE / 2, numbers).clip(-_HUGE, _HUGE)


class Table:
    """The tensors of several calls, one under the other, in one layout."""

    def __init__(
        self, entries: Sequence[Entry], passes: Sequence[int], layout: Layout, width: int
    ) -> None:
        self.entries, self.passes, self.layout, self.width = entries, passes, layout, width
        counts = [entry.size // width for entry in entries]
        self.starts = np.cumsum([0, *counts])
        totals = dict.fromkeys(passes, 0)
        for number, count in zip(passes, counts, strict=True):
            totals[number] += count
        self.space: Space = tuple(totals.items())

    def with_entries(self, entries: Sequence[Entry]) -> Table:
        """Return the same table of other tensors of these shapes, such as their gradients."""
        return Table(entries, self.passes, self.layout, self.width)

    @property
    def moves(self) -> bool:
        """Whether the layout changes the order of elements."""
        return any(self.layout.moves(shape) for shape in {e.shape for e in self.entries})

    def _calls(self, rows: Array) -> list[tuple[Entry, Array, Array]]:
        """Return each call that holds some of `rows`, their places there, and its own rows."""
        if len(self.entries) == 1:
            return [(self.entries[0], np.arange(len(rows)), rows)]
        calls = self.starts.searchsorted(rows, "right") - 1
        order = calls.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(calls[order])) + 1)
        return [
            (self.entries[calls[at[0]]], at, rows[at] - self.starts[calls[at[0]]]) for at in groups
        ]

    def probe(self, rows: Array, columns: Array | None = None) -> Array:
        """Return a sample of these rows' elements, from `columns` or from all over."""
        chosen = spread(self.width if columns is None else len(columns), _PROBE_COLUMNS)
        chosen = chosen if columns is None else columns[chosen]
        found = np.empty((len(rows), len(chosen)))
        for entry, places, own in self._calls(rows):
            found[places] = as_numbers(self.layout.pick(entry.source.view(entry), own, chosen))
        return found

    def take(self, rows: Array | None = None) -> Array:
        """Return these rows, or all, whole."""
        rows = np.arange(self.starts[-1]) if rows is None else rows
        calls = self._calls(rows)
        names = {entry.dtype or "" for entry, _, _ in calls}
        if len(calls) == 1:
            entry, _, own = calls[0]
            return take_rows(self.layout.table(entry.source.view(entry)), own)
        dtype = dtypes.by_name(names.pop()) if len(names) == 1 else np.dtype(np.float64)
        found = np.empty((len(rows), self.width), dtype)
        for entry, places, own in calls:
            found[places] = take_rows(self.layout.table(entry.source.view(entry)), own)
        return found


def as_slice(indices: Array) -> slice | Array:
    """Return consecutive indices as a slice, which NumPy need not copy."""
    start = int(indices[0]) if len(indices) else 0
    consecutive = np.array_equal(indices, np.arange(start, start + len(indices)))
    return slice(start, start + len(indices)) if consecutive else indices


def take_rows(table: Array, rows: Array) -> Array:
    """Return some rows of a table."""
    taken: Array = table[as_slice(rows)]
    return taken


def row_errors(reference: Array, candidate: Array) -> Array:
    """Return each row's error over its norm or, for a small row, over the median norm. The
    candidate may be a stack of tables."""
    norms = np.sqrt(np.square(reference).sum(axis=-1))
    used = np.sort(norms[norms > 0])
    floor = used[len(used) // 2] if len(used) else 1e-30
    errors: Array = np.sqrt(np.square(candidate - reference).sum(axis=-1)) / np.maximum(
        norms, floor
    )
    return errors


def row_hashes(rows: Array, dtype: str | None) -> Array:
    """Hash each row of a table, as it is in `dtype`."""
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64) * 2 + 1
    keys, height = np.empty(len(rows), np.uint64), max(1, _BLOCK // rows.shape[1])
    for at in range(0, len(rows), height):
        with np.errstate(all="ignore"):
            block = rows[at : at + height]
            block = block.astype(dtypes.by_name(dtype)) if dtype else block
            bits = (block.astype(np.float64) + 0.0).view(np.uint64)
        keys[at : at + height] = (bits ^ (bits >> np.uint64(29))) @ factors
    return keys
