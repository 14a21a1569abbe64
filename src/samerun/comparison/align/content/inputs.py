"""A model's input as samples of rows, with its padding and with keys for equal rows."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from samerun.comparison.align.content.layouts import Table, as_numbers, row_hashes, spread
from samerun.comparison.align.content.sequences import Sequences
from samerun.comparison.align.content.streams import Forward, Tensor
from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry

_NEAR = 0.05
"""Inputs this close are the same data, as another preprocessing or precision gives it."""
_MOST_DISTANCES = 2**26
_BLOCK = 2**20


class Input:
    """One tensor that a run was given. Its rows are numbered through all the step's passes."""

    def __init__(self, forward: Forward, tensor: Tensor, table: Table) -> None:
        self._forward, self.tensor, self.table = forward, tensor, table
        self.size = int(table.starts[-1])
        self.shapes: dict[int, tuple[int, int, int]] = {}
        """By pass: its first row, its samples, and the rows of each."""
        for number, start, entry in zip(table.passes, table.starts, table.entries, strict=False):
            lead = table.layout.lead(entry.shape)
            lead += table.layout.trail(entry.shape) * (table.width == 1)
            # Ids along one axis are a sequence. Vectors along one are samples.
            samples = lead[0] if len(lead) > 1 or (lead and table.width > 1) else 1
            self.shapes[number] = int(start), samples, math.prod(lead) // samples

    @cached_property
    def starts(self) -> Array:
        """The first row of each sample, and the end."""
        firsts = [start + np.arange(n) * rows for start, n, rows in self.shapes.values()]
        return np.concatenate([*firsts, [self.size]])

    @cached_property
    def live(self) -> Array:
        """Which rows are not padding, by a mask or by lengths that the model was given too."""
        live = np.ones(self.size, bool)
        for stream in self._forward.by_module[self.tensor.streams[0].module, "input"]:
            if stream.tensor is self.tensor or stream.first.holder:
                continue
            for entry, number in zip(stream.entries, stream.passes, strict=True):
                start, samples, rows = self.shapes.get(number, (0, 0, 0))
                if rows > 1 and (kept := self._kept(entry, start, samples, rows)) is not None:
                    live[start : start + samples * rows] &= kept.reshape(-1)
        return live

    def _kept(self, entry: Entry, start: int, samples: int, rows: int) -> Array | None:
        """Read an argument as a padding mask, if it is one. The rows that it leaves out lie at one
        end of each sample, and are all equal unless it has a mask's name."""
        assert entry.digest is not None
        low, high, argument = entry.digest.low, entry.digest.high, entry.name.rpartition(".")[2]
        options: list[Array]
        if entry.shape == (samples,) and dtypes.family(entry.dtype or "") == "integer":
            lengths = entry.source.view(entry)[:, None]
            ends = np.arange(rows) < lengths, np.arange(rows)[::-1] < lengths
            options = list(ends) if 1 <= low < high == rows else []
        elif len(entry.shape) == 2 and entry.shape[0] == samples and (low, high) == (0, 1):
            mask = as_numbers(entry.source.view(entry)[:, -rows:])
            binary = mask.shape[1] == rows and np.isin(mask, (0, 1)).all()
            options = [mask == 1, mask == 0][:: -1 if "padding" in argument else 1] * int(binary)
        else:
            return None
        options = [k for k in options if k.any(axis=1).all() and (np.diff(k).sum(axis=1) < 2).all()]
        if options and argument.endswith(("attention_mask", "padding_mask")):
            return (
                options[0]
                if options[0].sum() == (mask == ("padding" not in argument)).sum()
                else None
            )
        for kept in options:
            padding = start + np.flatnonzero(~kept)
            values = self.table.probe(padding[spread(len(padding), 256)])
            enough = len(padding) > 1 or (len(padding) and ("mask" in argument or not values.any()))
            if enough and (values == values[0]).all():
                return kept
        return options[0] if options and argument == "mask" else None

    def has_token_axes(self, table: Table) -> bool | None:
        """Whether a table with as many rows as the input has them in the input's order. Return
        None if that is likely but its shape cannot tell, as when it is flattened or square."""
        certain = table.width > 1
        for entry, number in zip(table.entries, table.passes, strict=True):
            _, samples, rows = self.shapes[number]
            lead = tuple(length for length in table.layout.lead(entry.shape) if length > 1)
            if min(samples, rows) == 1 or (lead == (samples, rows) and samples != rows):
                continue
            turned = lead == (rows, samples) and samples != rows
            if turned or table.layout.moves(entry.shape) != self.table.moves:
                return False
            certain = False
        return certain or None

    def sequences(self, keys: Array) -> Sequences:
        """Return the rows that are not padding, given a key for every row."""
        starts = np.concatenate([[0], self.live.cumsum()])[self.starts]
        counts = [samples for _, samples, _ in self.shapes.values()]
        passes = np.repeat(np.arange(len(counts)), counts)
        slots = np.concatenate([np.arange(count) for count in counts])
        kept = np.diff(starts) > 0
        return Sequences(keys[self.live], np.unique(starts), passes[kept], slots[kept])


def exact_keys(table: Table, dtype: str | None) -> Array:
    """Return a number for each row, which rows share if they are equal in `dtype`."""
    return row_hashes(table.take(), dtype)


def near_keys(reference: Input, candidate: Input) -> tuple[Array, Array] | None:
    """Return keys under which each of the candidate's samples, or rows, is the nearest of the
    reference's, if that is near."""
    lengths = {rows for side in (reference, candidate) for _, _, rows in side.shapes.values()}
    each = lengths.pop() if len(lengths) == 1 else 1
    counts = reference.size // each, candidate.size // each
    if counts[0] * counts[1] > _MOST_DISTANCES:
        return None
    within = spread(each, 32)
    one, other = (
        side.table.probe((np.arange(count)[:, None] * each + within).ravel()).reshape(count, -1)
        for side, count in zip((reference, candidate), counts, strict=True)
    )
    squares, nearest = np.square(one).sum(axis=1), np.empty(len(other), np.int64)
    height = max(1, _BLOCK // len(one))
    for at in range(0, len(other), height):
        nearest[at : at + height] = (squares - 2 * other[at : at + height] @ one.T).argmin(axis=1)
    near = np.square(other - one[nearest]).sum(axis=1) <= _NEAR**2 * squares[nearest]
    _, firsts, classes = np.unique(row_hashes(one, None), return_index=True, return_inverse=True)
    numbers = firsts[classes], np.where(near, firsts[classes[nearest]], len(one))
    r, c = ((n[:, None] * each + np.arange(each)).ravel().astype(np.uint64) for n in numbers)
    return r, c
