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
from samerun.core.entry import Entry
from samerun.storage.in_memory import with_digest

LOWEST_DECADE, HIGHEST_DECADE, BINS_PER_DECADE = -12, 2, 2
BINS = (HIGHEST_DECADE - LOWEST_DECADE) * BINS_PER_DECADE
_MAP_ROWS, _MAP_COLUMNS = 48, 128
_WORST = 8
_BLOCK = 2**17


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
    tensors: tuple[Array, Array]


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
        (r, c),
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
            yield row, column, absolute_errors(r[block], c[block])


def absolute_errors(r: Array, c: Array) -> Array:
    """Return each element's error, which is infinite where only one side is finite."""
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
