"""Reading a strided tensor in row-major order a piece at a time, with no copy of the whole.

An expanded view, such as an attention mask, can stand for thousands of times its own memory.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from samerun.core.dtypes import Array

PIECE_BYTES = 2**20


def slabs(tensor: Any, start: int, end: int) -> Iterator[Any]:
    """Yield views that hold the elements from `start` up to `end`, in order: at most two for each
    axis. It serves any tensor that has a shape and can be sliced."""
    inner = math.prod(tensor.shape[1:])
    first, last = -(-start // inner), end // inner
    if first > last:
        yield from slabs(tensor[last], start - last * inner, end - last * inner)
        return
    if start % inner:
        yield from slabs(tensor[first - 1], start % inner, inner)
    if first < last:
        yield tensor[first:last]
    if end % inner:
        yield from slabs(tensor[last], 0, end % inner)


def stretch(array: Array, start: int, end: int) -> Array:
    """Return the elements from `start` up to `end` as a flat array: a view where that can be."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[start:end]
    flat, filled = np.empty(min(end, array.size) - start, array.dtype), 0
    for slab in slabs(as_words(array), start, start + flat.size):
        as_words(flat)[filled : filled + slab.size].reshape(slab.shape)[...] = slab
        filled += slab.size
    return flat


def pieces(array: Array, length: int | None = None) -> Iterator[Array]:
    """Yield all elements as flat arrays of `length`, or of a size that fits the cache."""
    length = length or max(1, PIECE_BYTES // max(array.itemsize, 1))
    for start in range(0, array.size, length):
        yield stretch(array, start, start + length)


def as_words(array: Array) -> Array:
    """View an array as unsigned integers, which NumPy copies far faster than ml_dtypes' types."""
    return array.view(f"u{array.itemsize}") if array.itemsize in (1, 2, 4, 8) else array


def unexpanded(array: Array) -> Array:
    """Return a view with length 1 along each axis that only repeats its elements."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
