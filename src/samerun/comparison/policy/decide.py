"""Holding a measurement against its limit."""

import math
from typing import Any

from samerun.comparison.measure.errors import ratio
from samerun.comparison.measure.masks import same_mask
from samerun.comparison.measure.measurement import Estimate, Measurement
from samerun.comparison.measure.pair import interned, side_of
from samerun.comparison.policy.limits import LIMITS, Tolerance, limits_for
from samerun.comparison.result import Finding, Reason, Status
from samerun.core.dtypes import family
from samerun.core.entry import Entry
from samerun.core.run import Step


def decide(
    reference: Entry, candidate: Entry, measured: Measurement | None, rule: Tolerance
) -> Finding | None:
    """Return the finding for two entries, or None if they are identical."""
    if measured is None:
        return None
    if measured.reason == "gap":
        return _finding(reference, measured, "unchecked")
    assert measured.reference and measured.candidate
    one, other = measured.reference.dtype, measured.candidate.dtype
    comparable = measured.reason not in ("constant", "shape")
    if one != other and comparable and rule.default and same_mask(reference, candidate):
        return _finding(reference, _plain("dtype", reference, candidate), "close", rel_l2=0.0)
    if not (measured.errors or measured.estimate):
        return _finding(reference, measured, "different")
    kind, limit, worst = family(one or ""), None, None
    if rule.default and kind in ("float", "complex"):
        limit, worst = limits_for(reference, candidate)
    if (guess := measured.estimate) is not None:
        status: Status = "different"
        rel_l2 = None if kind == "opaque" else ratio(guess.error, guess.norm)
        exact = rule.exact or (kind == "integer" and one == other and not any(rule.bounds))
        if measured.reason == "nonfinite":
            rel_l2 = math.inf
        elif kind != "opaque" and not exact:
            status = _from_digests(guess, reference.size, rule, limit)
        reason: Reason = "near_limit" if status == "unchecked" else measured.reason
        return _finding(
            reference, measured, status, reason, rel_l2=rel_l2, limit=limit, estimated=True
        )
    errors = measured.errors
    assert errors is not None
    if limit is None:
        close = not (rule.exact or errors.mismatches or kind == "opaque")
    else:
        close, rest = errors.within(limit, worst), measured.unmasked
        if close and rest and rest.errors and not rest.errors.within(limit):
            measured, errors, close = rest, rest.errors, rest.errors.within(limit, worst)
    defined = errors.reference_norm and errors.candidate_norm
    return Finding(
        *_identity(reference), "close" if close else "different", measured.reason,
        measured.reference, measured.candidate, errors.max_abs, measured.index, errors.rel_l2,
        ratio(errors.max_abs, errors.peak), max(-1.0, min(1.0, errors.cosine)) if defined else None,
        errors.mismatches, limit,
    )  # fmt: skip


def decide_unpaired(entry: Entry, lacking: Step, *, extra: bool) -> Finding:
    """Return the finding for an entry that the step `lacking`, of the other run, does not have."""
    sides = (None, entry) if extra else (entry, None)
    if not lacking.finished:
        return _finding(entry, _plain("cut_short", *sides), "unchecked")
    reason: Reason = "absent" if lacking.entries or not lacking.whole else "no_step"
    return _finding(entry, _plain(reason, *sides), "extra" if extra else "missing")


def _from_digests(guess: Estimate, size: int, rule: Tolerance, limit: float | None) -> Status:
    margin = LIMITS.direct_margin if guess.direct else LIMITS.sketch_margin
    if limit is None:
        atol, rtol = rule.bounds.atol / guess.unit, rule.bounds.rtol
        allowed = atol * math.sqrt(size) + rtol * guess.norm
        different = (guess.error - guess.own_rounding) / margin > allowed
        different |= guess.least_worst > (atol + rtol * guess.peak) * (1 + 1e-6) + 1e-15
        close = (guess.error + guess.own_rounding) * margin <= atol
    else:
        whole, element = limit * guess.norm, limit * guess.peak
        different = guess.error > margin * whole or guess.least_worst > element
        different |= guess.direct and guess.worst > margin * element
        close = guess.error * margin <= whole and guess.worst * margin <= element
        close &= not guess.masked
    return "different" if different else "close" if close else "unchecked"


def _plain(reason: Reason, reference: Entry | None, candidate: Entry | None) -> Measurement:
    return Measurement(reason, side_of(reference), side_of(candidate))


def _finding(
    entry: Entry,
    measured: Measurement,
    status: Status,
    reason: Reason | None = None,
    **figures: Any,
) -> Finding:
    sides = measured.reference, measured.candidate
    return Finding(*_identity(entry), status, reason or measured.reason, *sides, **figures)


def _identity(entry: Entry) -> tuple[int, int, Any, str | None, str, int, str | None]:
    model, name, module = interned(entry.model), interned(entry.name), interned(entry.module)
    return entry.rank, entry.step, entry.kind, model, name, entry.call, module
