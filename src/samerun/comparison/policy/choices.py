"""Errors that rounding makes by tipping a decision: a top-k, an argmax, the sign at a ReLU."""

import math

from msgspec import structs

from samerun.comparison.measure.closer import error_without_worst, widest_tie
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.policy.calls import Context
from samerun.comparison.policy.limits import LIMITS
from samerun.comparison.result import Finding
from samerun.core.dtypes import family
from samerun.core.entry import Entry


def may_have_flipped(r: Entry, c: Entry, measured: Measurement, context: Context) -> bool:
    """Whether rounding in what a call was given can explain this difference, as another choice."""
    noise, figures = context.given.whole, measured.figures
    selects = r.selects or c.selects
    if not noise or measured.reason in ("constant", "dtype", "nonfinite"):
        return False
    if figures is None:  # another number of tokens for an expert
        return selects and measured.reason == "shape" and len(r.shape) == len(c.shape)
    if family(r.dtype or "") != "integer":
        few_rows = figures.row > 2 * figures.spread or r.size <= LIMITS.scale_elements
        return selects and few_rows
    if not r.shape:  # a count, or an index
        return selects or (r.kind == "value" and figures.whole <= LIMITS.flips * noise)
    few = max(LIMITS.few_flips, LIMITS.flips * noise * r.size)
    if measured.errors is None:  # digests do not count mismatches
        return selects or figures.whole**2 <= 4 * few / r.size
    latest = context.code.latest if context.code else None
    scores = (
        latest and latest.reference and latest.candidate and (latest.reference, latest.candidate)
    )
    gap = widest_tie(scores, (r, c)) if scores else None
    return measured.errors.mismatches <= few or (gap is not None and gap <= LIMITS.gain)


def past_kinks(
    r: Entry, c: Entry, measured: Measurement, context: Context, found: Finding, forward: float
) -> Finding:
    """Judge a gradient again without the elements whose sign at a kink rounding may have flipped.
    Each of those is wrong by its whole size."""
    figures, limit = measured.figures, context.limit
    if not (
        context.kinked and forward and figures and found.excess and found.excess.measure != "scale"
    ):
        return found
    expected = forward * r.size
    count = min(LIMITS.kink_elements + int(2 * expected), r.size // 4)
    norm = max(figures.norm, limit.natural)
    if measured.errors and family(r.dtype or "") == "float":
        if error_without_worst(r, c, count) <= limit.whole * norm:
            return structs.replace(found, status="close", reason="values", excess=None)
        # A flip that a matrix product has spread still stays in its row.
        if expected < 1 and figures.row < 2 * figures.spread:
            return found
    if figures.error <= (limit.whole + 2 * math.sqrt(count / r.size)) * norm:
        return structs.replace(found, status="unchecked", reason="near_limit")
    return found
