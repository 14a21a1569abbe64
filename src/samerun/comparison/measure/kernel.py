"""Measuring two arrays in one pass, a cache-sized block at a time.

Blocks are summed in single precision, by NumPy or by numba. A block whose sums may have overflowed
or underflowed, that holds an unmatched NaN, or that has an element at the edge of the bounds, is
measured again by `careful`. So speed never decides a result.
"""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from samerun.comparison.measure.errors import Bounds, Errors, careful, merge
from samerun.core.dtypes import Array, family, name_of, widen
from samerun.core.entry import Digest
from samerun.storage.tensor_files import release

BLOCK = 2**16
CHUNK = 64 * BLOCK
_ROW = 8192
_RESIDENT_BYTES = 128 * 2**20
"""The pages of a larger tensor are given back as it is read."""
_MARGIN = 1 - 1e-6
_NUMBA_LOAD_SECONDS = 0.4
_SECONDS_SAVED_PER_ELEMENT = {"float32": 1e-9, "bfloat16": 1.5e-9, "float16": 3e-9}

Sums = tuple[float, float, float, float, float, float, float]
"""A block's sums of d², r², c² and rc, its largest |d| and |r|, and its count of suspects."""
Mapper = Callable[[Callable[[int], list[Errors]], Iterable[int]], Iterable[list[Errors]]]


class Accelerator:
    """Loads numba once the time that NumPy has cost, and is about to, would have paid for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._forgone = 0.0
        self.scan: Callable[..., Any] | None = None

    def choose(self, fused: bool) -> None:
        """Use numba, if it is installed, or NumPy, whatever has been done so far."""
        self.scan = None
        if fused:
            with suppress(ImportError, RuntimeError):  # not installed, or nowhere to cache
                from samerun.comparison.measure.fused import scan

                self.scan = scan

    def expect(self, dtype: str, elements: int) -> None:
        """Announce work that is about to be done."""
        with self._lock:
            self._forgone += elements * _SECONDS_SAVED_PER_ELEMENT.get(dtype, 0.0)
            if self._forgone >= _NUMBA_LOAD_SECONDS:
                self._forgone = -math.inf
                self.choose(True)


accelerator = Accelerator()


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
    r, c = reference.reshape(-1), candidate.reshape(-1)
    if not r.size:
        return Errors()
    if r.size <= BLOCK:
        return _numpy_block(r, c, bounds, blank)
    chunks = mapper(partial(_chunk, r, c, bounds, blank), range(0, r.size, CHUNK))
    total = merge([block for chunk in chunks for block in chunk])
    # The fused pass names only the block of the worst element.
    start = total.index - total.index % BLOCK
    worst = _numpy_block(r[start : start + BLOCK], c[start : start + BLOCK], bounds, blank)
    total.index, total.max_abs = start + worst.index, worst.max_abs
    return total


def measure_small(reference: Array, candidate: Array, one: Digest, other: Digest) -> Errors | None:
    """Measure two small float32 arrays against no bounds, taking their sizes from their digests.
    That spares half the calls, which are most of the cost. Return None for any other arrays."""
    peak = one.peak
    plain = reference.dtype == candidate.dtype == np.float32 and 0 < reference.size <= _ROW
    if (
        not plain
        or one.nonfinite
        or other.nonfinite
        or not (1e-15 < peak < 1e15 and 1e-15 < other.peak < 1e15)
    ):
        return None
    r, c = reference.ravel(), candidate.ravel()
    gaps = np.abs(c - r)
    index = int(gaps.argmax())
    worst = abs(c.item(index) - r.item(index))
    if not (1e-15 < worst < 1e15 and one.norm and other.norm):
        return None
    cosine = float(r.dot(c)) / one.norm / other.norm
    error, unequal = math.sqrt(gaps.dot(gaps)), int(np.count_nonzero(gaps.view(np.int32)))
    return Errors(error, one.norm, other.norm, cosine, peak, worst, index, unequal)


def _chunk(r: Array, c: Array, bounds: Bounds, blank: float | None, start: int) -> list[Errors]:
    large = r.nbytes > _RESIDENT_BYTES
    r, c = r[start : start + CHUNK], c[start : start + CHUNK]
    rows, scan = None, accelerator.scan
    fusable = {name_of(r.dtype), name_of(c.dtype)} <= _SECONDS_SAVED_PER_ELEMENT.keys()
    if scan is not None and fusable and blank is None and r.flags.aligned and c.flags.aligned:
        rows = scan(r, c, *_screen(bounds), BLOCK)
    blocks = []
    for number, offset in enumerate(range(0, r.size, BLOCK)):
        block = _trusted(rows[number], bounds, 1e15) if rows is not None else None
        if block is None:
            block = _numpy_block(
                r[offset : offset + BLOCK], c[offset : offset + BLOCK], bounds, blank
            )
        block.index += start + offset
        blocks.append(block)
    if large:
        release(r)
        release(c)
    return blocks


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
