"""Estimating the distance between two tensors from their digests."""

import math

import numpy as np

from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds, ratio
from samerun.comparison.measure.masks import MASK_BELOW, MASK_OVER_REST
from samerun.comparison.measure.measurement import Estimate, Figures
from samerun.core.digest import COLUMNS, DIRECT, Summary, sketch_dtype
from samerun.core.dtypes import Array, family
from samerun.core.entry import Entry
from samerun.core.rows import ROW_KINDS, row_width, sketch_rows


def estimate(reference: Entry, candidate: Entry) -> tuple[Figures, Estimate]:
    """Compare the digests of two tensors of one shape."""
    r, c = _summary(reference).digest, _summary(candidate).digest
    unit = max(r.peak, c.peak) or 1.0
    norm, peak = r.norm / unit, r.peak / unit
    columns, direct = _column_errors(reference, candidate, unit)
    least_worst = max(abs(c.low / unit - r.low / unit), abs(c.high / unit - r.high / unit))
    eps = max(float(np.finfo(sketch_dtype(e.dtype or "")).eps) for e in (reference, candidate))
    own_rounding = 8 * norm * eps
    worst = float(columns.max(initial=0))
    if not direct:  # an error in a few elements stands out in their columns; rounding fills all
        worst -= 2 * _median(columns) + own_rounding / COLUMNS**0.5
    error = max(math.sqrt(columns @ columns), least_worst, abs(c.norm / unit - norm) - own_rounding)
    whole, element = ratio(error, norm), ratio(max(least_worst, worst), peak)
    rows = _row_figures(reference, candidate, direct)
    # The norms are exact, and |c|² = |r|² + 2 r·d + |d|².
    scale = ((c.norm / r.norm) ** 2 - 1 - whole**2) / 2 if whole < 1e3 and r.norm else 0.0
    row, row_scale, scale, spread, hidden = rows or (0.0, 0.0, scale, whole, 0.0)
    figures = Figures(error * unit, r.norm, whole, element, row, row_scale, scale, spread, hidden)
    masked = r.low <= MASK_BELOW and -r.low > MASK_OVER_REST * abs(r.high)
    needs_rows = reference.kind in ROW_KINDS and reference.size > row_width(reference.shape)
    has_rows = rows is not None or not (needs_rows and r.peak and c.peak)
    return figures, Estimate(
        unit, norm, peak, error, least_worst, direct, own_rounding, masked, has_rows
    )


def _row_figures(one: Entry, other: Entry, direct: bool) -> tuple[float, ...] | None:
    """Return `row`, `row_scale`, `scale`, `spread` and `hidden_row`, if the digests have rows."""
    if family(one.dtype or "") != "float" or not one.size:
        return None
    if direct:
        r, c = (_scaled(entry, 1.0) for entry in (one, other))
        if not r.size == c.size == one.size:
            return None
        exact = Figures.of(kernel.measure(r.reshape(one.shape), c, Bounds()))
        return exact.row, exact.row_scale, exact.scale, exact.spread, 0.0
    a, b = _row_sketch(one), _row_sketch(other)
    if a is None or b is None or a.size != b.size or a.size % 5 != 2 or a.size < 7:
        return None
    change = b.astype(np.float64) - a
    buckets = change[:-2].reshape(-1, 5)
    each = one.size / row_width(one.shape) / len(buckets)
    errors, scales = np.linalg.norm(buckets, axis=1), np.abs(buckets[:, 4])
    turned = float(errors @ errors) / len(errors) / each
    scale = math.expm1(min(change[-2:].sum(), 50) - turned / 2)
    # The rows that share a bucket add up to a background, which one wrong row must rise above.
    hidden = 2 * _median(errors) * (each > 1)
    row = math.sqrt(max(errors.max() ** 2 - hidden**2, turned) + scale**2)
    at = int(scales.argmax())
    apart = (
        scales[at] > 8 * _median(scales) and 2 * scales[at] ** 2 > errors[at] ** 2 / 4 - hidden**2
    )
    return row, float(scales[at]) * apart, scale, math.sqrt(turned + scale**2), hidden


def _row_sketch(entry: Entry) -> Array | None:
    assert entry.digest is not None
    if entry.kind not in ROW_KINDS:
        return None
    if entry.full:
        return sketch_rows(entry.source.view(entry), entry.digest.peak)
    rows: Array | None = entry.source.row_sketch(entry)
    return rows


def _median(values: Array) -> float:
    return float(np.sort(values)[values.size // 2])


def _scaled(entry: Entry, unit: float) -> Array:
    digest, sketch, _ = _summary(entry)
    return sketch.astype(np.float64) * (digest.peak / unit)


def change_of(
    before: tuple[Entry, Entry], after: tuple[Entry, Entry]
) -> tuple[float, float, float]:
    """Estimate the norm of a weight's change in each run, and of the difference between them."""
    sketches = [_scaled(entry, 1.0) for entry in (*before, *after)]
    length = min(sketch.size for sketch in sketches)
    r, c = (sketches[n + 2][:length] - sketches[n][:length] for n in (0, 1))
    gain = 1 if after[0].size <= DIRECT else 4 * COLUMNS / max(length, 1)
    size_r, size_c, error = (math.sqrt(gain * float(v @ v)) for v in (r, c, c - r))
    return size_r, size_c, error


def distance(one: Entry, other: Entry) -> float:
    """Estimate the L2 distance between two tensors of one shape."""
    return float(np.linalg.norm(_column_errors(one, other, 1.0)[0]))


def _column_errors(one: Entry, other: Entry, unit: float) -> tuple[Array, bool]:
    """Return the error in each column of the sketches, and whether those are single elements."""
    r, c = _scaled(one, unit), _scaled(other, unit)
    length = min(r.size, c.size)
    r, c = r[:length], c[:length]
    numbers = one.size * (2 if family(one.dtype or "") == "complex" else 1)
    if numbers <= DIRECT or length % COLUMNS or not length:
        return np.abs(c - r), True
    return np.sqrt(((c - r).reshape(-1, COLUMNS) ** 2).mean(axis=0) * 4), False


def _summary(entry: Entry) -> Summary:
    assert entry.digest is not None
    return Summary(entry.digest, entry.source.sketch(entry))
