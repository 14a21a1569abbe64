"""Estimating the distance between two tensors from their digests."""

import numpy as np

from samerun.comparison.measure.masks import MASK_BELOW, MASK_OVER_REST
from samerun.comparison.measure.measurement import Estimate
from samerun.core.digest import COLUMNS, DIRECT, Summary, sketch_dtype
from samerun.core.dtypes import Array, family
from samerun.core.entry import Entry


def estimate(reference: Entry, candidate: Entry) -> Estimate:
    """Compare the digests of two tensors of one shape."""
    r, c = _summary(reference).digest, _summary(candidate).digest
    unit = max(r.peak, c.peak) or 1.0
    norm = r.norm / unit
    columns, direct = _column_errors(reference, candidate, unit)
    least_worst = max(abs(c.low / unit - r.low / unit), abs(c.high / unit - r.high / unit))
    eps = max(float(np.finfo(sketch_dtype(e.dtype or "")).eps) for e in (reference, candidate))
    own_rounding = 8 * norm * eps
    worst = float(columns.max(initial=0))
    if not direct:  # an error in a few elements stands out in their columns; rounding fills all
        worst -= 2 * float(np.median(columns)) + own_rounding / COLUMNS**0.5
    error = max(float(np.linalg.norm(columns)), least_worst)
    masked = r.low <= MASK_BELOW and -r.low > MASK_OVER_REST * abs(r.high)
    return Estimate(
        unit, norm, r.peak / unit, error, least_worst, max(least_worst, worst), direct,
        own_rounding, masked,
    )  # fmt: skip


def distance(one: Entry, other: Entry) -> float:
    """Estimate the L2 distance between two tensors of one shape."""
    return float(np.linalg.norm(_column_errors(one, other, 1.0)[0]))


def _column_errors(one: Entry, other: Entry, unit: float) -> tuple[Array, bool]:
    """Return the error in each column of the sketches, and whether those are single elements."""
    summaries = _summary(one), _summary(other)
    length = min(summary.sketch.size for summary in summaries)
    r, c = (sketch[:length].astype(np.float64) * (d.peak / unit) for d, sketch in summaries)
    numbers = one.size * (2 if family(one.dtype or "") == "complex" else 1)
    if numbers <= DIRECT or length % COLUMNS or not length:
        return np.abs(c - r), True
    return np.sqrt(((c - r).reshape(-1, COLUMNS) ** 2).mean(axis=0) * 4), False


def _summary(entry: Entry) -> Summary:
    assert entry.digest is not None
    return Summary(entry.digest, entry.source.sketch(entry))
