"""Measuring two arrays in one pass, a chunk of whole rows at a time.

Chunks are summed in single precision, by the compiled kernel or by NumPy. What may have overflowed
or underflowed, holds an unmatched NaN, or has an element at the edge of the bounds, is measured
again by `careful`. So speed never decides a result.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

import numpy as np

from samerun.comparison.measure.errors import Bounds, Errors, RowErrors, careful, merge
from samerun.core import native
from samerun.core.dtypes import Array, family, name_of, number_at, widen
from samerun.core.rows import row_blocks, row_floor, row_width
from samerun.storage.tensor_files import release

BLOCK = 2**16
CHUNK = 32 * BLOCK
_CHUNK_ROWS = range(16, 2**15)
_ROW = 8192
_RESIDENT_BYTES = 128 * 2**20
"""The pages of a larger tensor are given back as it is read."""
_MARGIN = 1 - 1e-6

Sums = tuple[float, float, float, float, float, float, float]
"""A block's sums of d², r², c² and rc, its largest |d| and |r|, and its count of suspects."""
Mapper = Callable[[Callable[[int], Errors], Iterable[int]], Iterable[Errors]]


def measure(
    reference: Array,
    candidate: Array,
    bounds: Bounds,
    mapper: Mapper = map,
    blank: float | None = None,
) -> Errors:
    """Measure two contiguous arrays of one size and one family of dtypes.

    `mapper` spreads chunks over threads. Elements at or below `blank` in both count as zero.
    """
    r, c, width = reference.reshape(-1), candidate.reshape(-1), row_width(reference.shape)
    if not r.size:
        return Errors()
    if r.size <= BLOCK:
        return _chunk(r, c, bounds, blank, width, r.size, 0)
    count, length = r.size // width, CHUNK
    if count > 1:
        most = min(max(CHUNK // width, _CHUNK_ROWS.start), _CHUNK_ROWS.stop)
        length = width * -(-count // -(-count // most))  # of even sizes, as each has its own median
    return merge(
        [*mapper(partial(_chunk, r, c, bounds, blank, width, length), range(0, r.size, length))]
    )


def _chunk(
    r: Array, c: Array, bounds: Bounds, blank: float | None, width: int, length: int, start: int
) -> Errors:
    large = r.nbytes > _RESIDENT_BYTES
    if length < r.size:
        r, c = r[start : start + length], c[start : start + length]
    width = min(width, r.size)
    found = _compiled(r, c, bounds, width) if blank is None else None
    if found is None:
        blocks = []
        for at in range(0, r.size, BLOCK):
            blocks.append(_numpy_block(r[at : at + BLOCK], c[at : at + BLOCK], bounds, blank))
            blocks[-1].index += at
        found = merge(blocks)
        if family(name_of(r.dtype)) == "float" and 0 < found.max_abs < math.inf and found.peak:
            found.rows = _numpy_rows(r.reshape(-1, width), c.reshape(-1, width), found.peak, blank)
    if start:
        found.index += start
        found.rows = found.rows._replace(row=found.rows.row + start // width)
    if large:
        release(r)
        release(c)
    return found


def _compiled(r: Array, c: Array, bounds: Bounds, width: int) -> Errors | None:
    one, other = native.FORMATS.get(name_of(r.dtype)), native.FORMATS.get(name_of(c.dtype))
    if None in (native.kernels, one, other):
        return None
    words = r.view(np.uint8), c.view(np.uint8)
    sums, index, rows = native.kernels.measure(*words, one, other, width, *_screen(bounds))
    if (found := _trusted(sums, bounds, 1e15)) is not None and found.max_abs:
        found.index, found.rows = index, RowErrors(*rows)
        found.max_abs = abs(number_at(c, index) - number_at(r, index))
    return found


def _numpy_rows(reference: Array, candidate: Array, peak: float, blank: float | None) -> RowErrors:
    dd, rr, rd = np.zeros((3, len(reference)))
    with np.errstate(all="ignore"):
        for block in row_blocks(*reference.shape):
            r, c = widen(reference[block]), widen(candidate[block])
            if blank is not None or not np.isfinite(r).all():
                kept = np.isfinite(r) & ~((r <= (blank or -np.inf)) & (c <= (blank or -np.inf)))
                r, c = np.where(kept, r, 0), np.where(kept, c, 0)
            if not 1e-15 < peak < 1e15:
                r, c = r.astype(np.float64) / peak, c.astype(np.float64) / peak
            d = c - r
            for sums, one, other in ((dd, d, d), (rr, r, r), (rd, r, d)):
                sums[block[0]] += np.einsum("ij,ij->i", one, other)
        if not (floor := row_floor(rr)):
            return RowErrors()
        scaled, weights = 2 * rd * rd > dd * rr, 1 / np.maximum(rr, floor)
        dd, rr, rd = dd * weights, rr * weights, rd * weights
        largest = float(np.abs(rd).max(where=scaled, initial=0))
        return RowErrors(
            math.sqrt(dd.max()), int(dd.argmax()), largest, *(float(s.sum()) for s in (dd, rr, rd))
        )


@lru_cache(maxsize=16)
def _screen(bounds: Bounds) -> tuple[float, float]:
    """Narrow the bounds a little, so that rounding cannot carry a mismatch inside them."""
    atol, rtol = (min(bound * _MARGIN, 1e18) if bound > 1e-18 else 0.0 for bound in bounds)
    return atol, rtol


def _trusted(sums: Sums, bounds: Bounds, largest: float) -> Errors | None:
    """Turn a block's sums into a measure, or return None if they cannot be relied on."""
    dd, rr, cc, rc, worst, peak, suspects = sums
    if (worst and not 1 / largest < worst < largest) or (peak and not 1 / largest < peak < largest):
        return None
    if suspects and (bounds.atol or bounds.rtol):
        return None
    r, c = math.sqrt(rr), math.sqrt(cc)
    return Errors(
        math.sqrt(dd), r, c, rc / r / c if r and c else 0.0, peak, worst, 0, int(suspects)
    )


def _numpy_block(reference: Array, candidate: Array, bounds: Bounds, blank: float | None) -> Errors:
    if family(name_of(reference.dtype)) != "float" or reference.itemsize + candidate.itemsize > 16:
        return careful(reference, candidate, bounds)
    r, c = widen(reference), widen(candidate)
    if r.dtype != c.dtype:
        r, c = r.astype(np.float64), c.astype(np.float64)
    with np.errstate(all="ignore"):
        if blank is not None:
            r, c = _without(r, c, (r <= blank) & (c <= blank))
        peak = _peak(r)
        if not math.isfinite(peak):  # most often a mask of -inf, the same on both sides
            r, c = _without(r, c, (r == c) & np.isinf(r))
            peak = _peak(r)
        gaps = np.subtract(c, r)
        np.abs(gaps, out=gaps)
        index = int(gaps.argmax())
        atol, rtol = _screen(bounds)
        suspects = np.count_nonzero(gaps > (atol + rtol * np.abs(r) if rtol else atol))
        worst = abs(c.item(index) - r.item(index))
        dot = np.ndarray.dot if r.size <= _ROW else _long_dot
        dd, rr, cc, rc = (
            float(dot(gaps, gaps)),
            float(dot(r, r)),
            float(dot(c, c)),
            float(dot(r, c)),
        )
    sums = (dd, rr, cc, rc, worst, peak, float(suspects))
    block = _trusted(sums, bounds, 1e15 if r.itemsize == 4 else 1e140)
    if block is None:
        return careful(r, c, bounds)
    block.index = index
    return block


def _without(r: Array, c: Array, mask: Array) -> tuple[Array, Array]:
    """Zero the masked elements. By bits, because `where` is slow on a scattered mask."""
    keep = np.subtract(mask, 1, dtype=f"i{r.itemsize}")
    return (r.view(keep.dtype) & keep).view(r.dtype), (c.view(keep.dtype) & keep).view(c.dtype)


def _peak(block: Array) -> float:
    # argmax finds a NaN as max does, and costs a small block much less to call.
    return float(max(abs(block.item(block.argmax())), abs(block.item(block.argmin()))))


def _long_dot(a: Array, b: Array) -> float:
    # In rows, since BLAS would start threads of its own for one long product.
    whole = a.size - a.size % _ROW
    rows = a[:whole].reshape(-1, 1, _ROW) @ b[:whole].reshape(-1, _ROW, 1)
    return float(sum(rows.ravel().tolist(), float(a[whole:].dot(b[whole:]))))
