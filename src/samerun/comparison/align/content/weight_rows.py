"""Finding a weight's rows among the candidate's, by a few elements of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from samerun.comparison.align.content.layouts import (
    Layout,
    Shape,
    row_hashes,
    spread,
)
from samerun.core.dtypes import Array
from samerun.core.entry import Entry

_COLUMNS = 8
_MOST_SOURCES = 256


@cache
def axis_orders(shape: Shape) -> list[Shape]:
    """Return the distinct orders of a weight's axes, its own first."""
    count = len(shape)
    turns = [(*range(n, count), *range(n)) for n in range(count)] + [
        (count - 1, count - 2, *range(count - 2))
    ]
    orders = itertools.permutations(range(count)) if count <= 4 else turns
    distinct: dict[Shape, Shape] = {}
    for axes in orders:
        distinct.setdefault(Layout(axes, 0).order(shape), axes)
    return list(distinct.values())


def own_layouts(shape: Shape) -> Iterator[Layout]:
    """Yield the ways in which one of the reference's weights may have been cut or joined."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in dict.fromkeys([long[0], long[-1], *long]):
        yield Layout((axis, *(other for other in range(len(shape)) if other != axis)), 1)
    if len(shape) == 3 and len(long) == 3:  # experts or heads, stacked
        yield from (Layout(axes, 2) for axes in ((0, 1, 2), (0, 2, 1), (1, 2, 0)))


class RowIndex:
    """The rows of one length that the candidate's weights have, in any layout."""

    def __init__(self, weights: Iterable[Entry], length: int, dtype: str | None) -> None:
        self.sources = [
            (entry, Layout(axes, split))
            for entry in weights
            if entry.size % length == 0
            for axes in axis_orders(entry.shape)
            for split in [
                next(
                    (
                        n
                        for n in range(len(axes))
                        if math.prod(entry.shape[a] for a in axes[n:]) == length
                    ),
                    -1,
                )
            ]
            if split >= 0
        ]
        self.keys = [fingerprints(entry, layout, dtype) for entry, layout in self.sources]
        keys = np.concatenate([*self.keys, np.empty(0, np.uint64)])
        order = keys.argsort(kind="stable")
        self._sorted = keys[order]
        self._source = np.repeat(np.arange(len(self.keys)), [len(k) for k in self.keys])[order]

    def counts(self, keys: Array) -> Array:
        """Return how many rows have each key."""
        found: Array = self._sorted.searchsorted(keys, "right") - self._sorted.searchsorted(keys)
        return found

    def holders(self, key: np.uint64) -> list[int]:
        """Return the sources that have a row with this key."""
        span = slice(self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right"))
        holders: list[int] = np.unique(self._source[span])[:_MOST_SOURCES].tolist()
        return holders


def fingerprints(entry: Entry, layout: Layout, dtype: str | None) -> Array:
    """Return a key for each row of a weight, from a few of its elements as they are in `dtype`."""
    rows, width = math.prod(layout.lead(entry.shape)), math.prod(layout.trail(entry.shape))
    picked = layout.pick(entry.source.view(entry), np.arange(rows), spread(width, _COLUMNS))
    return row_hashes(picked, dtype)


def shared_rows(ours: Array, theirs: Array, left: Array, rare: int) -> tuple[Array, Array]:
    """Return which of the rows that are `left` one source has, and where. A stretch in which most
    rows match is taken whole, so that a wrong row in it shows as a difference."""
    shift = int(np.flatnonzero(theirs == ours[rare])[0]) - int(rare)
    span = np.arange(max(0, -shift), min(len(ours), len(theirs) - shift))
    matching = theirs[span + shift] == ours[span]
    order = theirs.argsort(kind="stable")
    places = np.minimum(theirs[order].searchsorted(ours), len(theirs) - 1)
    found = theirs[order][places] == ours
    inside = left[span].all() and len(span) == min(len(ours), len(theirs))
    if inside and matching.mean() > 0.5 and not found[span][~matching].any():
        return span, span + shift
    rows = np.flatnonzero(found & left)
    # Equal rows, such as rows of zeros, take their partners in turn.
    by_key = ours[rows].argsort(kind="stable")
    turns = np.empty(len(rows), np.int64)
    turns[by_key] = np.arange(len(rows)) - ours[rows][by_key].searchsorted(ours[rows][by_key])
    last = theirs[order].searchsorted(ours[rows], "right") - 1
    return rows, order[np.minimum(places[rows] + turns, last)]
