"""Holding a measurement against its limit."""

import math
from typing import Any

import numpy as np

from samerun.comparison.measure.errors import ratio
from samerun.comparison.measure.masks import same_mask
from samerun.comparison.measure.measurement import Estimate, Figures, Measurement
from samerun.comparison.measure.pair import interned, side_of
from samerun.comparison.policy.limits import LIMITS, Limit, Tolerance, flat_limit, precision_of
from samerun.comparison.result import Excess, Finding, Measure, Reason, Status
from samerun.core.dtypes import family
from samerun.core.entry import HOLE, Entry
from samerun.core.rows import row_width
from samerun.core.run import Step


def decide(
    reference: Entry, candidate: Entry, measured: Measurement | None, rule: Tolerance,
    limit: Limit | None = None,
) -> Finding | None:  # fmt: skip
    """Return the finding for two entries, or None if they are identical. Without `limit`, the
    default tolerance is that for values of which nothing says what fed them."""
    if measured is None:
        return None
    if measured.reason == "gap":
        return finding(reference, measured, "unchecked")
    assert measured.reference and measured.candidate
    one, other = measured.reference.dtype, measured.candidate.dtype
    comparable = measured.reason not in ("constant", "shape")
    if one != other and comparable and rule.default and same_mask(reference, candidate):
        return finding(reference, unmeasured("dtype", reference, candidate), "close", rel_l2=0.0)
    if measured.figures is None:
        return finding(reference, measured, "different")
    kind, errors = family(one or ""), measured.errors
    if rule.default and kind in ("float", "complex"):
        limit = limit or flat_limit(precision_of(reference, candidate), reference.kind)
        status, excess = hold(measured, limit, reference.shape)
        if status != "different" and measured.unmasked is not None:
            rest = hold(measured.unmasked, limit, reference.shape)
            if rest[0] != "close":
                (status, excess), measured = rest, measured.unmasked
        return measured_finding(reference, measured, status, limit, excess)
    status = "different"
    exact = rule.exact or (kind == "integer" and one == other and not any(rule.bounds))
    if errors is not None:
        status = "different" if rule.exact or errors.mismatches or kind == "opaque" else "close"
    elif measured.estimate and kind != "opaque" and not exact and measured.reason != "nonfinite":
        status = _within_bounds(measured.estimate, reference.size, rule)
    return measured_finding(reference, measured, status)


def hold(
    measured: Measurement, limit: Limit, shape: tuple[int, ...]
) -> tuple[Status, Excess | None]:
    """Return the status of a float tensor's error, and the measure furthest over its limit."""
    figures, guess = measured.figures, measured.estimate
    assert figures is not None
    if measured.reason == "nonfinite":
        return "different", None
    # An error on a sum that cancels is measured against the size of its terms.
    whole, share = figures.whole, 1.0
    if limit.natural > figures.norm:
        whole, share = figures.error / limit.natural, figures.norm / limit.natural
    tests: list[tuple[Measure, float, float]] = [("whole", whole, limit.whole)]
    if share:
        tests += [
            ("row", figures.row * share, limit.row),
            ("element", figures.element * share, limit.element),
        ]
    worst = max(tests, key=lambda test: ratio(test[1], test[2]))
    over, under, above = ratio(worst[1], worst[2]), 1.0, 1.0
    if guess is not None:
        under = LIMITS.direct if guess.direct else LIMITS.sketch_under
        above = LIMITS.direct if guess.direct else LIMITS.sketch_over
    partly = abs(figures.scale) < LIMITS.scale_sure * figures.spread
    most = limit.scale + partly * max(limit.aligned, LIMITS.scale_stray * figures.spread)
    if abs(figures.scale) * share > most and is_scaled(figures, math.prod(shape)):
        if over <= limit.doubt * above:
            # Where a few directions dominate a tensor, much of a random error lies along them.
            minor = abs(figures.scale) < LIMITS.scale_minor * figures.spread
            minor |= partly and limit.aligned > 0
            doubtful = minor and abs(figures.scale) * share <= limit.doubt * most
            excess: Excess | None = Excess("scale", abs(figures.scale), most / share)
            return "unchecked" if doubtful else "different", excess
    elif figures.row_scale * share > limit.row_scale * above and over <= limit.doubt * above:
        # The worst of many rows' scales strays too, if there is noise in all of them.
        doubtful = figures.row_scale * share <= limit.row_scale * LIMITS.row_scale_doubt
        return "unchecked" if doubtful else "different", Excess(
            "row_scale", figures.row_scale, limit.row_scale / share, _row(measured, shape)
        )
    excess = None
    if over > 1:
        row = _row(measured, shape) if worst[0] == "row" else None
        excess = Excess(worst[0], worst[1] / (share or 1), worst[2] / (share or 1), row)
    if guess is None:
        return "close" if over <= 1 else "unchecked" if over <= limit.doubt else "different", excess
    # The extremes are exact, and a sketch says too little of single elements to blame one.
    sure = max(
        ratio(value, bound) / above
        for name, value, bound in tests
        if name != "element" or guess.direct
    )
    extreme = (
        ratio(guess.least_worst, guess.peak) * share / limit.element
        if share and limit.element
        else 0
    )
    if max(sure, extreme) > limit.doubt:
        return "different", excess
    unseen = max(over * under, ratio(figures.hidden_row * share, limit.row))
    clear = over <= 1 and unseen <= limit.doubt and not guess.masked
    clear &= figures.row_scale * share <= limit.row_scale
    return "close" if clear else "unchecked", excess


def is_scaled(figures: Figures, size: int) -> bool:
    """Whether more of an error is a change of scale than random errors would make."""
    least = max(LIMITS.scale_share, min(LIMITS.scale_sigmas / math.sqrt(size or 1), 0.95))
    return size >= LIMITS.scale_elements and abs(figures.scale) > least * figures.spread


def _factor(figures: Figures, size: int, rounding: float) -> float | None:
    """Return the factor between two tensors, if the rest of their error is small or rounding."""
    rest = (
        math.sqrt(max(figures.spread**2 - figures.scale**2, 0))
        if figures.spread < 1e100
        else math.inf
    )
    plain = size > 1 and rest < abs(figures.scale) / 10
    return 1 + figures.scale if plain or (is_scaled(figures, size) and rest <= rounding) else None


def _row(measured: Measurement, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if measured.errors is None:
        return None
    leading, width = list(shape), row_width(shape)
    while width > 1:
        width //= leading.pop()
    return tuple(map(int, np.unravel_index(measured.errors.rows.row, leading))) if leading else None


def measured_finding(
    entry: Entry, measured: Measurement, status: Status, limit: Limit | None = None,
    excess: Excess | None = None,
) -> Finding:  # fmt: skip
    """Return a finding with the figures of two tensors of one shape."""
    figures, errors = measured.figures, measured.errors
    assert figures is not None and measured.reference is not None
    reason: Reason = "near_limit" if status == "unchecked" else measured.reason
    allowed = factor = None
    if limit is not None:
        allowed = limit.whole * max(1.0, limit.natural / figures.norm if figures.norm else 1.0)
        factor = _factor(figures, entry.size, limit.rounding)
        if status == "close" and figures.whole > limit.whole:
            reason = "noise"
    elif figures.scale:
        factor = _factor(figures, entry.size, 0.0)
    if errors is None:
        opaque = family(measured.reference.dtype or "") == "opaque"
        whole = math.inf if reason == "nonfinite" else None if opaque else figures.whole
        return finding(
            entry, measured, status, reason, rel_l2=whole, limit=allowed, estimated=True,
            scale=factor, excess=excess,
        )  # fmt: skip
    defined = errors.reference_norm and errors.candidate_norm
    return Finding(
        *_identity(entry), status, reason, measured.reference, measured.candidate, errors.max_abs,
        measured.index, figures.whole, figures.element,
        max(-1.0, min(1.0, errors.cosine)) if defined else None, errors.mismatches, allowed, False,
        factor, excess,
    )  # fmt: skip


def decide_unpaired(entry: Entry, lacking: Step, *, extra: bool) -> Finding:
    """Return the finding for an entry that the step `lacking`, of the other run, does not have."""
    sides = (None, entry) if extra else (entry, None)
    if entry.name == HOLE and entry.gap is not None:
        return finding(entry, unmeasured("gap", *sides), "unchecked")
    if not lacking.finished:
        return finding(entry, unmeasured("cut_short", *sides), "unchecked")
    reason: Reason = "absent" if lacking.entries or not lacking.whole else "no_step"
    return finding(entry, unmeasured(reason, *sides), "extra" if extra else "missing")


def _within_bounds(guess: Estimate, size: int, rule: Tolerance) -> Status:
    """Apply the user's `rtol` and `atol` to two digests."""
    under, above = (
        (LIMITS.direct,) * 2 if guess.direct else (LIMITS.sketch_under, LIMITS.sketch_over)
    )
    atol, rtol = rule.bounds.atol / guess.unit, rule.bounds.rtol
    different = (guess.error - guess.own_rounding) / above > atol * math.sqrt(
        size
    ) + rtol * guess.norm
    different |= guess.least_worst > (atol + rtol * guess.peak) * (1 + 1e-6) + 1e-15
    close = (guess.error + guess.own_rounding) * under <= atol
    return "different" if different else "close" if close else "unchecked"


def unmeasured(reason: Reason, reference: Entry | None, candidate: Entry | None) -> Measurement:
    """Return a measurement that needs no look at the tensors."""
    return Measurement(reason, side_of(reference), side_of(candidate))


def finding(
    entry: Entry,
    measured: Measurement,
    status: Status,
    reason: Reason | None = None,
    **figures: Any,
) -> Finding:
    """Return a finding with only the given figures."""
    sides = measured.reference, measured.candidate
    return Finding(*_identity(entry), status, reason or measured.reason, *sides, **figures)


def _identity(entry: Entry) -> tuple[int, int, Any, str | None, str, int, str | None]:
    model, name, module = interned(entry.model), interned(entry.name), interned(entry.module)
    return entry.rank, entry.step, entry.kind, model, name, entry.call, module
