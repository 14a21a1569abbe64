"""How two arrays differ, and the careful way to find out for a block of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from samerun.core.dtypes import Array, family, name_of, real_parts, widen


class Bounds(NamedTuple):
    """An element is a mismatch unless `|c - r| <= atol + rtol * |r|`."""

    atol: float = 0.0
    rtol: float = 0.0


class RowErrors(NamedTuple):
    """Errors row by row, each over its row's norm or, for a small row, over the median one."""

    worst: float = 0.0
    row: int = 0
    scaled: float = 0.0
    """The largest change of scale in a row whose error is mostly that."""
    dd: float = 0.0
    rr: float = 0.0
    rd: float = 0.0
    """The rows' sums of error², reference² and their product. Each row has one vote."""


class Errors(Struct, gc=False):
    """Norms leave out NaNs and infinities; one that is not matched makes the error infinite."""

    error: float = 0.0
    reference_norm: float = 0.0
    candidate_norm: float = 0.0
    cosine: float = 0.0
    peak: float = 0.0
    """The reference's largest magnitude."""
    max_abs: float = 0.0
    """The largest error among the mismatches or, if there are none, among all elements."""
    index: int = 0
    mismatches: int = 0
    rows: RowErrors = RowErrors()

    @property
    def rel_l2(self) -> float:
        """The error's norm over the reference's."""
        return ratio(self.error, self.reference_norm)

    def within(self, limit: float, worst: float | None = None) -> bool:
        """Whether the default tolerance allows it, as a whole and at its worst element."""
        return self.rel_l2 <= limit and ratio(self.max_abs, self.peak) <= (worst or limit)


def ratio(error: float, scale: float) -> float:
    """Divide, with no error counting as 0 and any error on a scale of zero as infinite."""
    if not error:
        return 0.0
    return error / scale if scale and math.isfinite(error) else math.inf


def merge(parts: Sequence[Errors]) -> Errors:
    """Combine the measures of blocks, whose indices are already those of the whole."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return Errors()
    reference = math.hypot(*(part.reference_norm for part in parts))
    candidate = math.hypot(*(part.candidate_norm for part in parts))
    cosine = sum(
        part.cosine * (part.reference_norm / reference) * (part.candidate_norm / candidate)
        for part in (parts if reference and candidate else ())
    )
    worst = max(parts, key=lambda part: (part.mismatches > 0, part.max_abs))
    return Errors(
        math.hypot(*(part.error for part in parts)),
        reference,
        candidate,
        cosine,
        max(part.peak for part in parts),
        worst.max_abs,
        worst.index,
        sum(part.mismatches for part in parts),
        RowErrors(
            *max(part.rows[:2] for part in parts),
            max(part.rows.scaled for part in parts),
            *map(sum, zip(*(part.rows[3:] for part in parts), strict=True)),
        ),
    )


def worst_elements(reference: Array, candidate: Array, bounds: Bounds, count: int) -> list[int]:
    """Return the flat indices of up to `count` mismatches, the largest error first."""
    r, c = reference.reshape(-1), candidate.reshape(-1)
    found: list[tuple[float, int]] = []
    for start in range(0, r.size, 2**16):
        with np.errstate(all="ignore"):
            _, _, gaps, wrong = element_errors(
                r[start : start + 2**16], c[start : start + 2**16], bounds
            )
        places = np.flatnonzero(wrong)
        places = places[np.argsort(-gaps[places].astype(np.float64), kind="stable")[:count]]
        found = sorted(found + [(-float(gaps[at]), start + at) for at in places.tolist()])[:count]
    return [index for _, index in found]


def element_errors(
    reference: Array, candidate: Array, bounds: Bounds
) -> tuple[Array, Array, Array, Array]:
    """Return both blocks as finite floats, each element's error, and which are mismatches."""
    if family(name_of(reference.dtype)) == "integer":
        gaps = _integer_gaps(reference, candidate)
        r, c = reference.astype(np.float64), candidate.astype(np.float64)
        allowed = np.minimum(bounds.atol + bounds.rtol * np.abs(r), 2.0**64 - 2048)
        wrong = gaps > allowed.astype(np.uint64)
    else:
        r, c = exact_floats(reference), exact_floats(candidate)
        same = _same(r.real, c.real) & _same(r.imag, c.imag)
        finite = np.isfinite(r) & np.isfinite(c)
        r, c = np.where(finite, r, 0), np.where(finite, c, 0)
        gaps = np.where(finite | same, np.abs(c - r), np.inf)
        wrong = (gaps > bounds.atol + bounds.rtol * np.abs(r)) | ~(finite | same)
    return r, c, gaps, wrong


def careful(reference: Array, candidate: Array, bounds: Bounds) -> Errors:
    """Measure two flat blocks of one family of dtypes, whatever they hold. Slow and exact."""
    with np.errstate(all="ignore"):
        r, c, gaps, wrong = element_errors(reference, candidate, bounds)
        mismatches = int(np.count_nonzero(wrong))
        index = int((np.where(wrong, gaps, 0) if mismatches else gaps).argmax())
        (r_norm, r_unit), (c_norm, c_unit) = _normalised(r), _normalised(c)
        return Errors(
            _normalised(gaps.astype(np.float64))[0],
            r_norm,
            c_norm,
            float((r_unit.conj() * c_unit).sum().real),
            float(np.abs(r).max()),
            float(gaps[index]) if gaps.dtype.kind == "f" else int(gaps[index]),
            index,
            mismatches,
        )


def exact_floats(array: Array) -> Array:
    """Return a flat float or complex array in double precision, or wider if it is already."""
    if family(name_of(array.dtype)) == "complex":
        return exact_floats(real_parts(array)).view(np.result_type(_wide(array), np.complex128))
    return array if array.dtype == np.longdouble else widen(array).astype(np.float64, copy=False)


def _wide(array: Array) -> type:
    return np.longdouble if array.dtype == np.clongdouble else np.float64


def _same(r: Array, c: Array) -> Array:
    same: Array = (r == c) | ((r != r) & (c != c))
    return same


def _integer_gaps(reference: Array, candidate: Array) -> Array:
    """Return `|c - r|` with no rounding and no overflow."""
    r, c = (a if a.dtype == np.uint64 else a.astype(np.int64) for a in (reference, candidate))
    gaps: Array
    if r.dtype == c.dtype:
        gaps = np.maximum(r, c).view(np.uint64) - np.minimum(r, c).view(np.uint64)
    else:
        gaps = np.abs(c.astype(object) - r.astype(object))
    return gaps


def _normalised(array: Array) -> tuple[float, Array]:
    """Return the L2 norm and the unit vector, scaled first so that squares stay in range."""
    peak = np.abs(array).max()
    if not peak or not np.isfinite(peak):
        return float(peak), np.zeros_like(array)
    scaled = (
        array.real / peak + 1j * (array.imag / peak) if array.dtype.kind == "c" else array / peak
    )
    length = np.sqrt((np.abs(scaled) ** 2).sum())
    return float(length * peak), scaled / length
