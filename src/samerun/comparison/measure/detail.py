"""One pair of tensors in detail: how large the errors are, and where they lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from samerun.comparison.align.files import align_types
from samerun.comparison.measure.errors import Bounds, element_errors
from samerun.comparison.measure.pair import element
from samerun.comparison.result import Finding, Value
from samerun.core.dtypes import Array, family, name_of, widen
from samerun.core.entry import WEIGHT_KINDS, Entry
from samerun.storage.in_memory import with_digest

LOWEST_DECADE, HIGHEST_DECADE, BINS_PER_DECADE = -12, 2, 2
BINS = (HIGHEST_DECADE - LOWEST_DECADE) * BINS_PER_DECADE
_MAP_ROWS, _MAP_COLUMNS = 48, 128
_WORST = 8
_BLOCK = 2**17
_IMAGE_SIDE = 224


@dataclass(frozen=True)
class Detail:
    """Errors are absolute, and infinite where a NaN or an infinity is on one side only."""

    worst: list[tuple[tuple[int, ...], Value, Value, float]]
    """The index, both values and the error of the worst elements."""
    equal: int
    nonfinite: int
    histogram: list[int]
    """The other elements, by their error over the largest magnitude. The end bins are open."""
    heat: Array
    """The largest error in each cell. Columns follow the last axis, and rows all the others."""
    cell: tuple[int, int]
    images: tuple[Array, Array, Array] | None
    """Where the tensor holds images: the worst one of each side as bytes, and its errors."""


def has_detail(reference: Entry | None, candidate: Entry | None, found: Finding | None) -> bool:
    """Whether both runs hold numbers of one shape for it, and some of them differ."""
    sides = [s for s in (reference, candidate) if s and s.dtype and s.full and s.size > 1]
    numeric = len(sides) == 2 and all(family(side.dtype or "") != "opaque" for side in sides)
    return bool(numeric and found and found.index is not None and found.max_abs)


def measure_detail(
    reference: Entry | None, candidate: Entry | None, found: Finding | None
) -> Detail | None:
    """Look at every element once, a block at a time. Return None if the tensors are no longer
    those that the finding was made from."""
    assert reference and candidate and found and found.reference and found.candidate
    if reference.untyped or candidate.untyped:
        reference, candidate = align_types(reference, candidate)
    r, c = reference.source.view(reference), candidate.source.view(candidate)
    if not r.shape == c.shape == found.reference.shape or found.index is None:
        return None
    at = int(np.ravel_multi_index(found.index, r.shape))
    if repr(_values(r, c, at)) != repr((found.reference.value, found.candidate.value)):
        return None
    digests = (with_digest(side).digest for side in (reference, candidate))
    peak = next((digest.peak for digest in digests if digest and digest.peak), 1.0)
    columns = r.shape[-1]
    cell = -(-r.size // columns // _MAP_ROWS), -(-columns // _MAP_COLUMNS)
    heat = np.zeros((-(-r.size // columns // cell[0]), -(-columns // cell[1])))
    counts = np.zeros(BINS + 2, np.int64)
    worst: list[tuple[float, int]] = []
    for row, column, errors in _blocks(r.reshape(-1, columns), c.reshape(-1, columns)):
        counts += _binned(errors, peak)
        _pool(heat, cell, row, column, errors)
        worst = _worse(worst, errors.reshape(-1), row * columns + column)
    return Detail(
        [(_index(at, r.shape), *_values(r, c, at), -error) for error, at in worst],
        int(counts[0]),
        int(counts[-1]),
        counts[1:-1].tolist(),
        heat,
        cell,
        None if reference.kind in WEIGHT_KINDS else _images(r, c, found.index),
    )


def _values(r: Array, c: Array, at: int) -> tuple[Value, Value]:
    kind = family(name_of(r.dtype))
    return element(r, at, kind), element(c, at, kind)


def _index(at: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(at, shape)))


def _blocks(r: Array, c: Array) -> Iterator[tuple[int, int, Array]]:
    """Yield the first row and column, and the errors, of whole rows or of a part of one row."""
    height = max(1, _BLOCK // r.shape[1])
    for row in range(0, r.shape[0], height):
        for column in range(0, r.shape[1], _BLOCK):
            block = np.s_[row : row + height, column : column + _BLOCK]
            yield row, column, _errors(r[block], c[block])


def _errors(r: Array, c: Array) -> Array:
    with np.errstate(all="ignore"):
        if family(name_of(r.dtype)) == "float" and max(r.itemsize, c.itemsize) <= 8:
            quick: Array = np.abs(widen(c) - widen(r))
            if np.isfinite(quick.max()):
                return quick
        errors = element_errors(r.ravel(), c.ravel(), Bounds())[2]
        return errors.astype(np.float64).reshape(r.shape)


def _binned(errors: Array, peak: float) -> Array:
    """Count the errors that are zero, those in each bin, and those that are infinite."""
    with np.errstate(divide="ignore"):
        places = np.log10(errors.reshape(-1))
    places -= math.log10(peak) + LOWEST_DECADE
    places *= BINS_PER_DECADE
    counts = np.bincount(np.clip(places, 0, BINS - 1, out=places).astype(np.intp), minlength=BINS)
    ends = [np.count_nonzero(errors == 0), np.count_nonzero(errors == np.inf)]
    counts[[0, -1]] -= ends
    return np.concatenate([ends[:1], counts, ends[1:]])


def _pool(heat: Array, cell: tuple[int, int], row: int, column: int, errors: Array) -> None:
    first = column // cell[1]
    starts = np.arange(first * cell[1] - column, errors.shape[1], cell[1]).clip(0)
    for line in range(row // cell[0], (row + len(errors) - 1) // cell[0] + 1):
        band = errors[max(line * cell[0] - row, 0) : (line + 1) * cell[0] - row].max(axis=0)
        cells = heat[line, first : first + len(starts)]
        np.maximum(cells, np.maximum.reduceat(band, starts), out=cells)


def _worse(worst: list[tuple[float, int]], errors: Array, start: int) -> list[tuple[float, int]]:
    """Merge a block into the worst elements so far, which are kept as (-error, flat index)."""
    places = np.flatnonzero(errors > (-worst[-1][0] if len(worst) == _WORST else 0))
    if len(places) > _WORST:
        least = np.partition(errors[places], -_WORST)[-_WORST]
        larger, tied = places[errors[places] > least], places[errors[places] == least]
        places = np.concatenate([larger, tied[:_WORST]])
    return sorted(worst + [(-float(errors[at]), start + at) for at in places.tolist()])[:_WORST]


def _images(r: Array, c: Array, index: tuple[int, ...]) -> tuple[Array, Array, Array] | None:
    if r.ndim == 4:
        r, c = r[index[0]], c[index[0]]
    elif r.ndim == 2 and r.dtype == np.uint8:
        r, c = r[..., None], c[..., None]
    elif r.ndim != 3 or (r.dtype != np.uint8 and 3 not in (r.shape[0], r.shape[2])):
        return None  # one plane of floats is more often a batch of one sequence
    if r.shape[2] not in (1, 3, 4) and r.shape[0] in (1, 3):
        r, c = np.moveaxis(r, 0, -1), np.moveaxis(c, 0, -1)
    short, long = sorted(r.shape[:2])
    if r.shape[2] not in (1, 3, 4) or short < 4 or long > 8 * short or r.size > 2**25:
        return None
    if family(name_of(r.dtype)) == "complex":
        return None
    stride = -(-long // _IMAGE_SIDE)
    errors = _errors(r, c).max(axis=2)
    for axis in (0, 1):
        errors = np.maximum.reduceat(errors, np.arange(0, errors.shape[axis], stride), axis)
    sides = [side[::stride, ::stride, :3] for side in (r, c)]
    if not r.dtype == c.dtype == np.uint8:
        # Halved, so that the span between the extremes stays in range.
        both = np.stack([widen(side).astype(np.float64) / 2 for side in sides])
        finite = np.isfinite(both)
        low, high = (both[finite].min(), both[finite].max()) if finite.any() else (0, 0)
        sides = list((np.where(finite, both - low, 0) / (high - low or 1) * 255).astype(np.uint8))
    return sides[0], sides[1], errors
