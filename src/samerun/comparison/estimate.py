"""Judging a pair of tensors from their digests."""

import math
from typing import Any

import numpy as np

from samerun.comparison.measure import ratio
from samerun.comparison.result import Reason, Status
from samerun.comparison.tolerance import Rule
from samerun.store.digest import COLUMNS, DIRECT, Summary, sketch_dtype
from samerun.store.dtypes import Array, family
from samerun.store.entry import Entry

MARGIN = 2.0
"""An estimate within this factor of the limit is too near to call."""
_DIRECT_MARGIN = 1.1


def estimate(
    reference: Entry, candidate: Entry, rule: Rule, limit: float | None, mask_below: float
) -> tuple[Status, Reason, dict[str, Any]]:
    """Return the status, reason and figures for two tensors of one shape and unequal hashes."""
    assert reference.dtype is not None
    kind = family(reference.dtype)
    r, c = _summary(reference).digest, _summary(candidate).digest
    if r.nonfinite_hash != c.nonfinite_hash:
        return "different", "nonfinite", {"rel_l2": math.inf}
    if kind == "opaque":
        return "different", "values", {}

    # Everything below is in units of the larger peak, which keeps it in range.
    unit = max(r.peak, c.peak) or 1.0
    norm, peak = r.norm / unit, r.peak / unit
    columns, direct = _column_errors(reference, candidate, unit)
    margin = _DIRECT_MARGIN if direct else MARGIN
    error = float(np.linalg.norm(columns))
    # The extremes are exact, and no element can have moved less than they did.
    least_worst = max(abs(c.low / unit - r.low / unit), abs(c.high / unit - r.high / unit))
    error = max(error, least_worst)
    figures = {"rel_l2": ratio(error, norm)}
    own_rounding = (
        8
        * norm
        * max(float(np.finfo(sketch_dtype(e.dtype or "")).eps) for e in (reference, candidate))
    )

    if rule.exact or (kind == "integer" and rule.default and reference.dtype == candidate.dtype):
        return "different", "values", figures
    if limit is None:
        atol, rtol = rule.bounds.atol / unit, rule.bounds.rtol
        allowed = atol * math.sqrt(reference.size) + rtol * norm
        different = (error - own_rounding) / margin > allowed
        different |= least_worst > (atol + rtol * peak) * (1 + 1e-6) + 1e-15
        different |= (
            kind == "integer" and not any(rule.bounds) and reference.dtype == candidate.dtype
        )
        close = (error + own_rounding) * margin <= atol
    else:
        # An error in a few elements stands out in their columns; rounding fills all alike.
        top = float(columns.max(initial=0))
        spread = 0.0 if direct else 2 * float(np.median(columns))
        worst = max(least_worst, top if direct else top - spread - own_rounding / COLUMNS**0.5)
        different = error > margin * limit * norm or least_worst > limit * peak
        different |= direct and worst > margin * limit * peak
        close = error * margin <= limit * norm and worst * margin <= limit * peak
        close &= not (r.low <= mask_below and -r.low > 50 * abs(r.high))
    status: Status = "different" if different else "close" if close else "unchecked"
    return status, "near_limit" if status == "unchecked" else "values", figures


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
