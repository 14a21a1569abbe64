"""A tensor as rows, such as tokens or samples, and a sketch of those for its digest.

One wrong token is lost in the norm of a whole tensor, so errors are also measured row by row. A
row's error is taken relative to its own norm or, for a small row, to the median one.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from samerun.core.digest import quaternions
from samerun.core.dtypes import Array, family, widen
from samerun.core.entry import Entry
from samerun.core.pieces import stretch

ROW_KINDS = frozenset({"input", "output", "value"})
"""The kinds whose digests have a row sketch."""
BUCKETS = 36
_NARROWEST = 8
_BLOCK = DIRECTIONS = 2**17
"""A longer row uses the same directions again."""


def row_width(shape: tuple[int, ...]) -> int:
    """Return the length of a row: the last axis, with those before it if it is very short."""
    width = 1
    for length in reversed(shape):
        if (width := width * length) >= _NARROWEST:
            break
    return max(width, 1)


def has_row_sketch(entry: Entry) -> bool:
    """Whether the entry's digest sketches its rows too: it is an activation with several."""
    is_activation = entry.kind in ROW_KINDS and family(entry.dtype or "") == "float"
    return is_activation and entry.size > row_width(entry.shape)


def row_floor(squares: Array) -> float:
    """Return the median squared norm of the rows that are not zero."""
    used = squares[squares > 0]
    return float(np.partition(used, used.size // 2)[used.size // 2]) if used.size else 0.0


def row_blocks(count: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Cut a table into blocks that fit the cache: several whole rows, or a part of one."""
    height = max(1, _BLOCK // width)
    for row in range(0, count, height):
        for column in range(0, width, _BLOCK):
            yield slice(row, row + height), slice(column, column + _BLOCK)


def sketch_rows(array: Array, peak: float) -> Array | None:
    """Return 5 sums for each of up to 36 buckets of rows, and then the rows' mean log norm.

    A row gives four projections of its direction and the log of its norm, so every row counts
    alike, however large it is. The map is part of the format.
    """
    width = row_width(array.shape)
    if array.size <= width or not peak:
        return None
    count = array.size // width
    projections, squares = np.zeros((count, 4)), np.zeros(count)
    directions = _directions(min(width, _BLOCK))
    with np.errstate(all="ignore"):
        for rows, columns in row_blocks(count, width):
            start, length = rows.start * width + columns.start, min(_BLOCK, width - columns.start)
            end = start + length * (rows.stop - rows.start)
            block = widen(stretch(array, start, end)).reshape(-1, length)
            block = block if 1e-15 < peak < 1e15 else block.astype(np.float64) / peak
            if not np.isfinite(sums := np.einsum("ij,ij->i", block, block)).all():
                block = np.where(np.isfinite(block), block, 0)
                sums = np.einsum("ij,ij->i", block, block)
            squares[rows] += sums
            projections[rows] += block @ directions[: block.shape[1]]
    norms = np.sqrt(np.maximum(squares, floor := row_floor(squares)))
    if not floor:
        return None
    logs = np.log(norms) + (0 if 1e-15 < peak < 1e15 else math.log(peak))
    mean = float(logs.mean())
    features = np.column_stack([projections / norms[:, None], logs - mean])
    features *= np.sign(quaternions(2**29, min(count, 4096))[0]).take(
        np.arange(count), mode="wrap"
    )[:, None]
    buckets = min(BUCKETS, count)
    padded = np.zeros((-(-count // buckets) * buckets, 5))
    padded[:count] = features
    return with_mean(padded.reshape(-1, buckets, 5).sum(axis=0), mean)


def with_mean(sums: Array, mean: float) -> Array:
    """End a row sketch with the mean log norm, in two parts: a scale needs more than 7 digits."""
    whole = float(np.float32(mean))
    return np.append(sums, [whole, mean - whole]).astype("f4")


@lru_cache(maxsize=16)
def _directions(width: int) -> Array:
    return np.ascontiguousarray(quaternions(2**28, width).T, np.float32)
