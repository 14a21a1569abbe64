"""Deciding on weights: their first values, their gradients, and each change from then on."""

from __future__ import annotations

import math
from collections import defaultdict

from msgspec import structs

from samerun.comparison.align.alignment import Pair, content_of
from samerun.comparison.measure.errors import ratio
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.policy import updates
from samerun.comparison.policy.calls import CallLimits, Context, added_by_call, limit_from
from samerun.comparison.policy.decide import decide, finding, measured_finding
from samerun.comparison.policy.limits import (
    LIMITS,
    Limit,
    Tolerance,
    default_limit,
    precision_of,
    stored_precision,
    unit_roundoff,
)
from samerun.comparison.policy.sources import NONE, Error, Sources
from samerun.comparison.policy.updates import History, Seen
from samerun.comparison.result import Excess, Finding
from samerun.core.dtypes import family
from samerun.core.entry import Entry


def error_of(
    measured: Measurement | None, found: Finding | None, limit: Limit, unit: float
) -> Error:
    """Return the error that an entry passes on. One that differs passes on only its limit, so
    that what follows from it differs too."""
    if measured is None or found is None or measured.figures is None or found.reason == "dtype":
        return Error(unit=unit)
    figures = (measured.unmasked or measured).figures or measured.figures
    # One huge row can hide the error of all the others, which a normalisation brings out again.
    whole = max(figures.whole, figures.spread)
    row, scale = max(figures.row, figures.element), abs(figures.scale)
    if limit.natural > figures.norm:
        share, whole = figures.norm / limit.natural, figures.error / limit.natural
        row, scale = (row * share, scale * share) if share else (whole, 0.0)
    if found.status == "different":
        most = limit.whole / LIMITS.gain
        return Error(
            min(whole, most), min(row, most), min(scale, most, limit.scale / LIMITS.gain), unit
        )
    return Error(min(whole, 1.0), min(row, 1.0), min(scale, whole, 1.0), unit)


class WeightPolicy:
    """Follows the weights of one rank from step to step."""

    def __init__(self, sources: Sources, calls: CallLimits, rule: Tolerance) -> None:
        self._sources, self._calls, self._rule = sources, calls, rule
        self._known: dict[tuple[str | None, str], History] = defaultdict(History)
        self._drift: dict[tuple[int, ...], float] = defaultdict(float)
        self._moved: dict[tuple[int, ...], float] = defaultdict(float)
        """By shape: the largest error of a trained weight over its last step, and over itself. An
        average or a copy follows a weight of its shape."""
        self._norms = [0.0, 0.0]
        """The squared error and norm of this step's gradients, whose ratio clipping passes on."""

    def history(self, entry: Entry) -> History:
        """Return what is known of an entry's weight."""
        return self._known[entry.model, entry.name]

    def next_step(self) -> None:
        """Forget what holds within one step only."""
        self._norms = [0.0, 0.0]

    def is_repeat(self, r: Entry, c: Entry) -> bool:
        """Whether a weight or its gradient is, in both runs, what was last compared."""
        history = self.history(r)
        known = history.gradient if r.kind == "optimizer_gradient" else history.value
        content = content_of(r, c)
        return known is not None and content is not None and content == content_of(*known.entries)

    def value(self, r: Entry, c: Entry, measured: Measurement | None) -> Finding | None:
        """Decide on a `parameter`, `weight` or `update` entry."""
        history, unit = self.history(r), unit_roundoff(stored_precision(r, c))
        known, natural = history.value, self._natural(r)
        limit, repeat = self._first_limit(r, c, unit, natural), self.is_repeat(r, c)
        found = decide(r, c, measured, self._rule, limit)
        floats = (
            bool(measured and measured.figures and unit)
            and measured
            and measured.reason != "nonfinite"
        )
        if found and measured and known and floats and self._rule.default:
            was = known.finding
            if repeat and was:
                found = structs.replace(
                    found, status=was.status, reason=was.reason, limit=was.limit, excess=was.excess
                )
            elif (
                not r.buffer
                and _can_follow(known.entries, (r, c))
                and not (was and was.status == "different")
            ):
                found = self._changed(r, c, measured, history, limit)
            elif r.buffer and _is_rescaled(r, found, limit):
                excess = Excess("scale", abs((found.scale or 1) - 1), LIMITS.doubt * limit.whole)
                found = structs.replace(found, status="different", reason="values", excess=excess)
        error = known.error if repeat and known else error_of(measured, found, limit, unit)
        if not repeat and measured and measured.figures and max(r.shape, default=1) == r.size:
            # A vector is one more column of its module's weight, so each element is a row's error.
            each = max(natural, measured.figures.norm) / math.sqrt(r.size or 1)
            worst = ratio(measured.errors.max_abs, each) if measured.errors and unit else error.row
            error = (
                error._replace(row=min(worst, 1.0))
                if found and found.status != "different"
                else error
            )
        history.value = Seen((r, c), found, error)
        if not repeat or r.kind == "update":
            history.gradient = history.sample = None
        self._sources.weight_has(r, error._replace(unit=0.0) if r.buffer else error)
        return found

    def excuse(self, entry: Entry, found: Finding) -> None:
        """Replace the finding of the value that was just decided."""
        history = self.history(entry)
        history.value = history.value and history.value._replace(finding=found)

    def _natural(self, entry: Entry) -> float:
        """A running mean is near zero, and as wrong as the activations that it averages."""
        if not entry.buffer:
            return self._sources.natural_norm(entry)
        return self._sources.activation_size((entry.model, entry.module)) * math.sqrt(entry.size)

    def _first_limit(self, r: Entry, c: Entry, unit: float, natural: float) -> Limit:
        """The limit of a buffer, or of a weight whose change cannot be followed."""
        known, given = self.history(r).value, NONE
        if r.buffer and (known or r.step):
            given = self._sources.earlier((r.model, r.module)) | (known.error if known else NONE)
            if not self._sources.activation_size((r.model, r.module)):  # a copy of another's
                given |= self._sources.most_ever
        elif self._moved.get(r.shape):
            given = Error(*[self._moved[r.shape]] * 3)
        elif not r.buffer:
            natural = 0.0
        added = added_by_call(r.kind, max(unit, given.unit), LIMITS.stored_roundings)
        limit = limit_from(
            given, NONE, max(unit, given.unit), added, r.kind, natural if given.whole else 0.0
        )
        doubt = LIMITS.doubt if given.whole else 1.0
        return limit._replace(doubt=doubt, scale=max(limit.scale, LIMITS.gain * given.whole))

    def _changed(
        self, r: Entry, c: Entry, measured: Measurement, history: History, limit: Limit
    ) -> Finding:
        trained, figures = history.gradient is not None, measured.figures
        assert figures is not None
        step = updates.judge_change((r, c), measured, history, self._drift[r.shape])
        self._sources.trained_apart = True
        if trained and step.status != "different":
            self._drift[r.shape] = max(
                self._drift[r.shape], min(ratio(figures.error, step.size), 1.0)
            )
            self._moved[r.shape] = max(self._moved[r.shape], min(figures.whole, 1.0))
        if r.stateful and step.status == "different" and history.remembered:
            step = step._replace(status="unchecked")
        found = measured_finding(r, measured, step.status, limit, step.excess)
        noise = step.status == "close" and figures.whole > default_limit(precision_of(r, c), r.kind)
        if step.status == "close":
            return structs.replace(found, reason="noise" if noise else measured.reason, limit=None)
        return structs.replace(found, limit=None)

    def gradient_context(self, pair: Pair, r: Entry, c: Entry) -> Context:
        """Return the context of a gradient: as backward left it, or as an optimizer got it."""
        known = self.history(r).gradient
        if r.kind == "parameter_gradient" or known is None:
            return self._calls.of_weight_gradient(pair, r, c, known.error if known else NONE)
        raw = known.entries[0].digest
        natural = (
            known.natural * r.digest.norm / raw.norm
            if raw and raw.norm and r.digest
            else known.natural
        )
        # Clipping scales all gradients by their joint norm.
        joint = math.sqrt(ratio(*self._norms))
        given = known.error | Error(joint, joint, joint / LIMITS.scale_gain)
        unit = max(unit_roundoff(stored_precision(r, c)), known.error.unit)
        added = added_by_call(r.kind, unit, LIMITS.roundings)
        return Context(limit_from(given, NONE, unit, added, r.kind, natural), given)

    def gradient(
        self, r: Entry, c: Entry, found: Finding | None, error: Error, natural: float
    ) -> None:
        """Note a gradient that has been decided."""
        history = self.history(r)
        history.gradient = Seen((r, c), found, error, natural)
        if found and found.status != "different":
            history.whole = max(history.whole, min(found.rel_l2 or 0.0, 1.0))
            history.larger = max(history.larger, found.rel_l2 or 0.0)
        if r.kind == "parameter_gradient" and r.digest:
            self._norms[0] += (error.whole * max(r.digest.norm, natural)) ** 2
            self._norms[1] += min(r.digest.norm, 1e150) ** 2

    def settings(self, r: Entry, c: Entry) -> Finding | None:
        """Decide on the settings that an optimizer had for one weight."""
        if r.constant == c.constant or not (
            differs := updates.settings_differences(r, c, self._rule.exact)
        ):
            return None
        return finding(r, Measurement("constant", *differs[1:]), differs[0])

    def state(self, r: Entry, c: Entry) -> Finding | None:
        """Decide on the state that an optimizer had for one weight."""
        differs = updates.state_difference(r, c, self.history(r), self._rule.exact)
        if differs is None or not (self._rule.default or self._rule.exact or differs[2] is None):
            return None
        return finding(r, Measurement("constant", *differs[:2]), "different", excess=differs[2])


def _is_rescaled(entry: Entry, found: Finding, limit: Limit) -> bool:
    """Noise may swamp a running mean, but does not multiply all its elements by one factor."""
    spread_out = entry.digest is not None and 2 * entry.digest.peak**2 < entry.digest.norm**2
    return spread_out and abs((found.scale or 1) - 1) > LIMITS.doubt * limit.whole


def _can_follow(before: tuple[Entry, Entry], now: tuple[Entry, Entry]) -> bool:
    return all(
        e.digest and e.shape == now[0].shape and e.size and family(e.dtype or "") == "float"
        for e in (*before, *now)
    )
