"""A tensor's digest: its hash, a few statistics, and a sketch that estimates distances.

The sketch is a fixed linear map, so the distance between two sketches estimates the distance
between their tensors. The tensor is cut into rows of 61, and each row is added to four sums with
the coordinates of a unit quaternion as weights. Weights of plain signs would let two opposite
errors cancel exactly one time in sixteen; points on a sphere do not. The map is part of the format.
"""

import math
import sys
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from samerun.core import native
from samerun.core.dtypes import Array, as_bytes, family, name_of, real_parts, widen
from samerun.core.entry import Digest
from samerun.core.pieces import pieces

COLUMNS = 61
DIRECT = 2 * COLUMNS
"""Tensors of up to this many numbers are their own sketch."""
_ROWS = 256
BLOCK = COLUMNS * _ROWS
BLOCKS = 32
_CHUNK = BLOCK * BLOCKS


class Summary(NamedTuple):
    """A digest and its sketch, which is stored divided by the digest's `peak`."""

    digest: Digest
    sketch: Array
    rows: Array | None = None


def sketch_dtype(dtype: str) -> np.dtype[np.floating]:
    """Sketches of double precision tensors need doubles, and keep two sums of the four."""
    wide = dtype in ("float64", "float128", "complex128", "complex256")
    return np.dtype(np.float64 if wide else np.float32)


def summarise(array: Array, hash: str) -> Summary:
    """Compute the digest and sketch of an array in one pass over memory."""
    dtype = name_of(array.dtype)
    if family(dtype) == "opaque" or not array.size:
        return Summary(Digest(hash), np.empty(0, np.float32))
    parts = 2 if family(dtype) == "complex" else 1
    size, low, high = parts * array.size, math.inf, -math.inf
    nonfinite, above, below, places, streamed = 0, 0, 0, 0, xxhash.xxh3_64()
    # The running sums are held divided by `peak`, so no magnitude overflows or underflows them.
    peak, squares, sketch = 0.0, 0.0, np.zeros(size if size <= DIRECT else (4, COLUMNS))
    for number, piece in enumerate(pieces(array, _CHUNK // parts)):
        chunk = real_parts(piece) if parts == 2 else piece
        compiled = _compiled_pass(chunk, number) if sketch.ndim == 2 else None
        chunk = chunk if compiled else widen(chunk)
        least, most = compiled[:2] if compiled else (float(chunk.min()), float(chunk.max()))
        if not (math.isfinite(least) and math.isfinite(most)):
            finite = np.isfinite(chunk)
            nonfinite += chunk.size - int(np.count_nonzero(finite))
            streamed.update(number.to_bytes(8, "little"))
            for mask in (finite, up := chunk == np.inf, down := chunk == -np.inf):
                streamed.update(np.packbits(mask).data)
            places += places_sum((np.isnan(chunk), up, down), number * _CHUNK)
            above, below = above + int(np.count_nonzero(up)), below + int(np.count_nonzero(down))
            least = float(chunk.min(where=finite, initial=np.inf))
            most = float(chunk.max(where=finite, initial=-np.inf))
            chunk = np.where(finite, chunk, chunk.dtype.type(0))
        low, high = min(low, least), max(high, most)
        magnitude = max(-least, most)
        if magnitude <= 0:
            continue
        if magnitude > peak:
            squares, sketch = squares * (peak / magnitude) ** 2, sketch * (peak / magnitude)
            peak = magnitude
        factor = 1 / peak
        if compiled:
            squares, sketch = squares + compiled[2] * factor**2, sketch + compiled[3] * factor
            continue
        if not 1e-15 < magnitude < 1e15:
            chunk, factor = chunk.astype(np.float64) / peak, 1.0
        squares += _sum_of_squares(chunk) * factor**2
        projected = chunk.astype(np.float64) if sketch.ndim == 1 else _project(chunk, number)
        sketch += projected * factor
    kinds = (nonfinite - above - below, above, below)
    return assemble(hash, dtype, low, high, squares, sketch, kinds, places, streamed.hexdigest())


def assemble(
    hash: str, dtype: str, low: float, high: float, squares: float, sketch: Array,
    kinds: tuple[int, int, int], places: int, streamed: str | None,
) -> Summary:  # fmt: skip
    """Make a digest from a tensor's totals. `squares` and `sketch` are of its values over their
    peak. A GPU has no `streamed` hash of the places that are not finite."""
    if low > high:
        low = high = 0.0
    norm = min(math.sqrt(squares) * max(abs(low), abs(high)), sys.float_info.max)
    digest = Digest(hash, norm, low, high)
    if any(kinds):
        summed = f"{places % 2**64:016x}"
        digest = Digest(hash, norm, low, high, sum(kinds), streamed or summed, kinds, summed)
    stored = sketch_dtype(dtype)
    return Summary(digest, sketch.reshape(-1)[: 4 * COLUMNS * 4 // stored.itemsize].astype(stored))


def places_sum(masks: tuple[Array, Array, Array], start: int) -> int:
    """Hash where the NaNs, +infs and -infs are in a stretch that starts at a multiple of 64.

    Each 64 places of each mask give one term, and the terms of a tensor add up in any order.
    """
    total = 0
    for kind, mask in enumerate(masks):
        bits = np.packbits(mask, bitorder="little")
        words = np.append(bits, np.zeros(-bits.size % 8, np.uint8)).view(np.uint64)
        used = np.flatnonzero(words)
        counters = (3 * (start // 64 + used) + kind + 1).astype(np.uint64)
        total += int(mix(mix(counters) ^ words[used]).sum())
    return total


def _compiled_pass(chunk: Array, number: int) -> tuple[float, float, float, Array] | None:
    """Return a chunk's extremes, sum of squares and sketch, unless it needs NumPy's care."""
    format = native.FORMATS.get(name_of(chunk.dtype))
    if native.kernels is None or format is None:
        return None
    blocks = -(-chunk.size // BLOCK)
    sums = np.empty((blocks, 4, COLUMNS), np.float32)
    low, high, squares = native.kernels.sketch(
        as_bytes(chunk), format, row_weights(sums.dtype), sums
    )
    if not (math.isfinite(squares) and (1e-15 < max(-low, high) < 1e15 or low == high == 0)):
        return None
    rotations, signs = _mixing(number)
    mixed = rotations[:, : 4 * blocks] @ (sums * signs[:blocks]).reshape(-1, COLUMNS)
    return low, high, squares, mixed


def _sum_of_squares(chunk: Array) -> float:
    # In short rows, since BLAS would start threads of its own for a long one.
    whole = chunk.size - chunk.size % 4096
    rows, rest = chunk[:whole].reshape(-1, 1, 4096), chunk[whole:]
    total = float(rest @ rest)
    return total + float((rows @ rows.transpose(0, 2, 1)).sum(dtype=np.float64)) if whole else total


def _project(chunk: Array, number: int) -> Array:
    """Sketch one chunk. Blocks share row weights, and each block's sums get a rotation and
    a sign for each column."""
    weights, (rotations, signs) = row_weights(chunk.dtype), _mixing(number)
    blocks, left = divmod(chunk.size, BLOCK)
    total = np.zeros((4, COLUMNS))
    if blocks:
        sums = weights @ chunk[: chunk.size - left].reshape(blocks, _ROWS, COLUMNS)
        total += rotations[:, : 4 * blocks] @ (sums * signs[:blocks]).reshape(-1, COLUMNS)
    if left:
        rows = np.zeros((-(-left // COLUMNS), COLUMNS), chunk.dtype)
        rows.reshape(-1)[:left] = chunk[-left:]
        sums = weights[:, : len(rows)] @ rows
        total += rotations[:, 4 * blocks : 4 * blocks + 4] @ (sums * signs[blocks])
    return total


@cache
def row_weights(dtype: np.dtype[np.floating]) -> Array:
    """Return the four weights of each of a block's rows."""
    # This stream's running sums grow as a square root should, so a constant offset reads true.
    return quaternions(2**31 + 15639, _ROWS).astype(np.float32).astype(dtype)


@lru_cache(maxsize=1024)
def _mixing(chunk: int) -> tuple[Array, Array]:
    """Return each block's matrix that multiplies by a unit quaternion, side by side, and signs."""
    a, b, c, d = quaternions(chunk + 1, BLOCKS)
    matrices = np.array([[a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a]])
    signs = np.sign(quaternions(2**30 + chunk, BLOCKS * 16)).astype(np.int8)
    rotations = matrices.transpose(0, 2, 1).reshape(4, 4 * BLOCKS)
    return rotations, signs.reshape(BLOCKS, 1, 64)[..., :COLUMNS]


def quaternions(stream: int, count: int) -> Array:
    """Return `count` fixed unit 4-vectors, from SplitMix64 so that no library can change them."""
    state = mix(np.arange(1, 4 * count + 1, dtype=np.uint64) + np.uint64(stream << 32))
    points = (state >> np.uint64(48)).astype(np.float64).reshape(4, count) - 32767.5
    unit: Array = points / np.sqrt((points * points).sum(axis=0))
    return unit


def mix(counters: Array) -> Array:
    """Return SplitMix64's output for each 64-bit counter."""
    state: Array = counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
