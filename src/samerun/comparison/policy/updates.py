"""Judging an optimizer's step, and any other change of a weight, on the size of that change."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from samerun.comparison.measure.closer import blocks_of, sample_of
from samerun.comparison.measure.errors import ratio
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.measure.pair import is_identical
from samerun.comparison.measure.sketches import change_of
from samerun.comparison.policy.limits import LIMITS, own_precision, stored_precision, unit_roundoff
from samerun.comparison.policy.sources import NONE, Error
from samerun.comparison.result import Excess, Finding, Side, Status
from samerun.core.dtypes import Array, family
from samerun.core.entry import SAMPLE_ROWS, Entry
from samerun.core.errors import FormatError

Both = tuple[Entry, Entry]


class Seen(NamedTuple):
    """A weight or its gradient, as last compared."""

    entries: Both
    finding: Finding | None = None
    error: Error = NONE
    natural: float = 0.0


@dataclass
class History:
    """What is known of one weight."""

    value: Seen | None = None
    gradient: Seen | None = None
    """Its gradient since that value was recorded."""
    sample: tuple[Array, Array] | None = None
    typical: float = 0.0
    whole: float = 0.0
    """The largest typical and whole errors that its gradients have had: an optimizer remembers."""

    larger: float = 0.0
    """How many times larger than the reference's the candidate's gradients have been."""

    @property
    def remembered(self) -> float:
        """The relative error that an optimizer's moments may hold."""
        return max(self.typical, self.whole)


def settings_differences(r: Entry, c: Entry, exact: bool) -> tuple[Status, Side, Side] | None:
    """Compare the settings that both optimizers declare. Return None if they are the same."""
    one, other = _settings(r), _settings(c)
    changed = [
        k
        for k in one
        if k in other and k[:1] != "?" and repr(one[k]) != repr(other[k]) and one[k] != other[k]
    ]
    beyond = [k for k in changed if exact or not _nearly(one[k], other[k])]
    if not changed:
        return None
    sides = (", ".join(f"{k}={side[k]}" for k in beyond or changed) for side in (one, other))
    return (
        "different" if beyond else "close",
        Side(None, (), next(sides)),
        Side(None, (), next(sides)),
    )


def other_settings(r: Entry, c: Entry) -> bool:
    """Whether the optimizers differ in settings that one lacks, or that neither declares."""
    one, other = ({k: v for k, v in _settings(e).items() if k != "?initial_lr"} for e in (r, c))
    return one != other


def _settings(entry: Entry) -> dict[str, Any]:
    try:
        return dict(json.loads(entry.constant[1] if entry.constant else "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the settings of {entry.name} are damaged") from error


def _nearly(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(map(_nearly, one, other))
    floats = isinstance(one, float) and isinstance(other, float)
    return math.isclose(one, other, rel_tol=LIMITS.setting) if floats else bool(one == other)


def state_difference(
    r: Entry, c: Entry, history: History, exact: bool
) -> tuple[Side, Side, Excess | None] | None:
    """Compare the sampled states before a step, and keep the samples for judging the step."""
    history.sample = None
    if not (r.labels and c.labels and r.full and c.full and r.dtype and c.dtype):
        return None
    names = [entry.labels[1:] for entry in (r, c)]
    if bool(names[0]) != bool(names[1]):
        return _state_side(names[0]), _state_side(names[1]), None
    if r.labels[0] != c.labels[0] or r.shape[1] != c.shape[1] or is_identical(r, c):
        return None
    one, other = (_finite(e.source.view(e)) for e in (r, c))
    history.sample, first = (one[: len(SAMPLE_ROWS)], other[: len(SAMPLE_ROWS)]), len(SAMPLE_ROWS)
    unit = history.value.error.unit if history.value else 0.0
    # A second moment has twice its gradient's error, and a first one can cancel.
    limit = (
        LIMITS.update_floor + LIMITS.parent_roundings * unit + 2 * LIMITS.gain * history.remembered
    )
    gradients = one[first - 1], other[first - 1]
    history.typical = max(history.typical, _typical(gradients[1] - gradients[0], *gradients))
    if r.stateful and history.remembered and not exact:  # a search keeps differences of gradients
        return None
    for row, name in enumerate(names[0], first):
        if name in names[1]:
            ours, theirs = one[row], other[first + names[1].index(name)]
            if (error := _typical(theirs - ours, ours, theirs)) > limit or (exact and error):
                at = int(np.abs(theirs - ours).argmax())
                sides = (
                    Side(None, (), f"{name.removeprefix('state.')}={v[at]:.6g}")
                    for v in (ours, theirs)
                )
                return next(sides), next(sides), Excess("whole", error, limit)
    return None


def _finite(sample: Array) -> Array:
    """NaNs and infinities are compared in the whole tensors."""
    return np.where(np.isfinite(sample), sample, 0).astype(np.float64)


def _state_side(names: tuple[str, ...]) -> Side:
    return Side(None, (), ", ".join(name.removeprefix("state.") for name in names) or "no state")


def _typical(errors: Array, one: Array, other: Array) -> float:
    """Return the median error, over the larger size, of the elements that are not zero."""
    sizes = np.maximum(np.abs(one), np.abs(other))
    used = sizes > 0
    relative = np.abs(errors[used]) / sizes[used]
    relative.sort()
    return float(relative[(relative.size - 1) // 2]) if relative.size else 0.0


class Step(NamedTuple):
    """The outcome of judging a change, and its error over its own size."""

    status: Status
    excess: Excess | None = None
    size: float = 0.0


def judge_change(now: Both, measured: Measurement, history: History, drift: float) -> Step:
    """Judge how a weight has changed since `history.value`. With no gradient to explain it, the
    change may follow other weights, whose error is `drift` times their last step."""
    assert history.value is not None and measured.figures is not None
    before, gradient = history.value.entries, history.gradient
    unit = unit_roundoff(stored_precision(*now))
    size, other_size, error = change_of(before, now)
    if gradient is not None and history.larger > 1:  # noise, of which the reference has less
        size = max(
            size, min(other_size, LIMITS.gain * history.larger * size if size else other_size)
        )
    rounding = LIMITS.update_roundings * unit * measured.figures.norm
    was = history.value.finding
    carried = (
        (was.rel_l2 or 0.0) * (before[0].digest.norm if before[0].digest else 0.0) if was else 0.0
    )
    floor = LIMITS.update_floor + LIMITS.parent_roundings * unit_roundoff(
        own_precision(*now) if now[0].computed_in else None
    )
    if now[0].stateful and (history.remembered or carried):  # a search mixes many gradients
        floor = max(floor, LIMITS.update_look)
    relative = ratio(max(error - rounding, 0.0), size)
    if gradient is None:
        limit = floor + LIMITS.gain * drift + ratio(LIMITS.sketch_over * carried, size)
        longer = ratio(max(abs(other_size - size) - rounding - carried, 0.0), size)
        over = relative > LIMITS.sketch_over * limit or longer > floor + drift
        return (
            Step("different", Excess("update", relative, min(limit, floor + drift)), size)
            if over
            else Step("close", None, size)
        )
    entries = [*before, *now, *(e for e in gradient.entries if e.dtype)]
    whole = all(
        e.full and e.shape == now[0].shape and family(e.dtype or "") == "float" for e in entries
    )
    whole = whole and len(entries) == 6
    if history.sample is None and whole:
        rows = [_finite(sample_of(entry)) for entry in entries]
        history.sample = np.stack(rows[0::2]), np.stack(rows[1::2])
    stride = size / math.sqrt(now[0].size)
    with np.errstate(all="ignore"):
        if history.sample is not None:
            (b, a, g), (b2, a2, g2) = history.sample
        limit = floor + LIMITS.gain * max(history.remembered, history.value.error.whole)
        if history.sample is not None:
            step, step2 = a - b, a2 - b2
            beyond = np.maximum(np.abs(step2 - step) - 2 * unit * np.abs(b), 0)
            typical = _typical(beyond, step, step2)
            if typical > limit:
                return Step(
                    "different" if typical > LIMITS.doubt * limit else "unchecked",
                    Excess("update", typical, limit),
                    size,
                )
            stride = max(
                stride, float(np.abs(step).max()), min(float(np.abs(step2).max()), 8 * stride)
            )
    longer = ratio(abs(other_size - size), max(size, other_size))
    moved = (
        history.sample is None
        or np.count_nonzero(step) + np.count_nonzero(step2) >= LIMITS.scale_elements
    )
    # Steps under one rounding are kept by one dtype and lost by another. In one dtype, as many
    # elements of each run cross to the next number.
    least = (
        2 * unit * measured.figures.norm
        if now[0].dtype != now[1].dtype
        else rounding / LIMITS.scale_elements
    )
    if (
        moved
        and longer > LIMITS.update_size + limit + history.whole
        and max(size, other_size) > least
    ):
        return Step("different", Excess("update", longer, LIMITS.update_size + limit), size)
    exact_inputs = not (history.whole or history.typical or carried)
    if exact_inputs and (
        measured.errors
        and measured.errors.max_abs
        > LIMITS.update_roundings * unit * measured.errors.peak + LIMITS.step_doubt * floor * stride
    ):
        return Step("different", Excess("update", max(relative, floor), floor), size)
    if relative <= (LIMITS.sketch_over * floor if exact_inputs else max(limit, LIMITS.update_look)):
        return Step("close", None, size)
    if whole:
        left = ratio(_unexplained(entries, stride, limit, unit), size)
        limit += math.sqrt(history.whole)  # the signs that earlier gradients had flipped
        if left <= limit:
            return Step("close", None, size)
        return Step(
            "different" if left > LIMITS.doubt * limit else "unchecked",
            Excess("update", left, limit),
            size,
        )
    # A share of the gradients that are mere noise gives Adam's step that share's root as error.
    share = history.whole + (3 / len(g) if history.sample is not None else 0.0)
    if history.sample is not None:
        share += float(np.mean(np.minimum(1, LIMITS.step_doubt * _doubt(g, g2)) ** 2))
    reach = 0.0 if exact_inputs else 2 * math.sqrt(share) + ratio(carried, size)
    if relative <= limit + reach:
        return Step("close", None, size)
    status: Status = (
        "different" if exact_inputs or relative > 2 * LIMITS.sketch_over + reach else "unchecked"
    )
    return Step(status, Excess("update", relative, limit + reach), size)


def _doubt(r: Array, c: Array) -> Array:
    """Return how unsure each element of a gradient is, from 0 to 1."""
    doubt: Array = np.abs(c - r) / (np.abs(r) + np.abs(c) + np.finfo(r.dtype).tiny)
    return doubt


def _unexplained(entries: list[Entry], stride: float, limit: float, unit: float) -> float:
    """Return the norm of the error in a step that its inputs' errors leave unexplained.

    Adam moves each element about equally far, whatever its gradient's size. So an element may be
    off by a step times its gradient's own relative error, and may go on drifting if it has begun.
    """
    total = 0.0
    with np.errstate(all="ignore"):
        for b, b2, a, a2, g, g2 in blocks_of(entries):
            step, step2 = a - b, a2 - b2
            # The reference's step counts, so that a candidate which jumps cannot excuse itself.
            longest = max(stride, float(np.abs(step).max()))
            reach = LIMITS.gain * np.abs(b2 - b) + LIMITS.update_roundings * unit * np.abs(b)
            reach += longest * np.minimum(2, LIMITS.step_doubt * _doubt(g, g2) + limit)
            rest = np.fmax(np.abs(step2 - step) - reach, 0)
            total += float(np.square(rest, dtype=np.float64).sum())
    return math.sqrt(total)
