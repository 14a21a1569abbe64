"""A second look at a few pairs, for what the first pass does not measure."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from samerun.comparison.measure.kernel import BLOCK
from samerun.core.dtypes import Array, widen
from samerun.core.entry import Entry, view_to_measure


def blocks_of(entries: Sequence[Entry]) -> Iterator[list[Array]]:
    """Yield the same stretch of each of several real tensors of one size."""
    flats = [view_to_measure(entry).reshape(-1) for entry in entries]
    for start in range(0, flats[0].size, BLOCK):
        yield [widen(flat[start : start + BLOCK]) for flat in flats]


def sample_of(entry: Entry, size: int = 1024) -> Array:
    """Return elements from all over a real tensor, the same ones for any tensor of its size."""
    flat = view_to_measure(entry).reshape(-1)
    picked = flat if flat.size <= size else flat[np.arange(size) * 2_654_435_761 % flat.size]
    return widen(picked).astype(np.float64)


def error_without_worst(reference: Entry, candidate: Entry, count: int) -> float:
    """Return the norm of the error without its `count` largest elements."""
    rest, largest = 0.0, np.empty(0)
    for r, c in blocks_of([reference, candidate]):
        squares = np.nan_to_num(np.square(c - r, dtype=np.float64), nan=0.0)
        if largest.size >= 2 * count + BLOCK:
            rest, largest = _keep_largest(rest, largest, count)
        largest = np.concatenate([largest, squares])
    return math.sqrt(_keep_largest(rest, largest, count)[0])


def _keep_largest(rest: float, squares: Array, count: int) -> tuple[float, Array]:
    if (cut := squares.size - count) <= 0:
        return rest, squares
    squares = np.partition(squares, cut - 1)
    return rest + float(squares[:cut].sum()), squares[cut:]


def widest_tie(scores: tuple[Entry, Entry], choices: tuple[Entry, Entry]) -> float | None:
    """Take `choices` for indices into the last axis of `scores`. Where the runs chose differently,
    return the widest gap between the two scores, over the scores' largest error. Return None if
    the tensors do not fit that reading."""
    shape = scores[0].shape
    if not shape or not scores[0].size or not all(e.full for e in (*scores, *choices)):
        return None
    rows = scores[0].size // shape[-1]
    if choices[0].size % rows or scores[1].shape != shape or choices[0].dtype == "bool":
        return None
    one, other = (np.sort(e.source.view(e).reshape(rows, -1)) for e in choices)
    if min(one.min(), other.min()) < 0 or max(one.max(), other.max()) >= shape[-1]:
        return None
    changed = np.flatnonzero((one != other).any(axis=1))
    r, c = (widen(view_to_measure(e).reshape(rows, -1)[changed]) for e in scores)
    picked = [np.sort(np.take_along_axis(r, side[changed], axis=1)) for side in (one, other)]
    error = float(np.abs(c - r).max(initial=0))
    return float(np.abs(picked[0] - picked[1]).max(initial=0)) / error if error else None
