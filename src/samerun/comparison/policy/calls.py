"""The limit for each entry: a call may add a few roundings to the error that it was given."""

import math
from typing import NamedTuple

from samerun.comparison.align.alignment import Pair
from samerun.comparison.policy.limits import (
    LIMITS,
    Limit,
    default_limit,
    flat_limit,
    own_precision,
    precision_of,
    replay_limit,
    stored_precision,
    sum_roundoff,
    unit_roundoff,
)
from samerun.comparison.policy.sources import NONE, Code, Error, Module, Sources, typical_element
from samerun.core.entry import GRADIENT_KINDS, Entry
from samerun.core.precision import coarser

_HALF_SUBNORMAL = 2.0**-25
"""What rounding to float16 loses of a very small number."""


class Context(NamedTuple):
    """What is known of the code that made an entry."""

    limit: Limit
    given: Error = NONE
    code: Code | None = None
    kinked: bool = False


class Facts(NamedTuple):
    """What holds for the two runs as a whole."""

    replayed: bool = False
    filtered: bool = False
    """Entries were left out of a recording, so what fed the others is not all known."""
    early: bool = False
    """A run lacks the facts that newer recorders write."""
    stored: bool = False
    """Both are checkpoint files."""


def added_by_call(kind: str, unit: float, roundings: float) -> float:
    """Return the relative error that one call may add."""
    sums = LIMITS.sums * sum_roundoff(unit)
    if kind not in GRADIENT_KINDS:
        return sums + roundings * unit
    long = (
        LIMITS.gradient_sums
        if kind in ("gradient", "input_gradient")
        else LIMITS.weight_gradient_sums
    )
    return long * sums + LIMITS.backward * roundings * unit


def limit_from(
    given: Error, weights: Error, unit: float, added: float, kind: str, natural: float = 0.0
) -> Limit:
    """Return the limit of a call that may add `added` to the errors of its inputs and weights."""
    moved = LIMITS.weight_gain * max(weights.whole, weights.row)
    whole, row = max(given.whole, moved), max(given.whole, given.row, moved)
    own_scale = LIMITS.scale_sums * sum_roundoff(unit) + LIMITS.scale_roundings * unit
    gradient = kind in GRADIENT_KINDS
    scale = (
        own_scale * (LIMITS.backward if gradient else 1) + LIMITS.scale_gain * given.scale + moved
    )
    most = added + LIMITS.gain * whole
    if gradient:  # a token's gradient can be all cancellation, so its rows are not judged
        element = LIMITS.row * (LIMITS.row * added + LIMITS.gain * row)
        return Limit(most, math.inf, element, scale, math.inf, natural, LIMITS.doubt, most)
    rows = LIMITS.row * added + LIMITS.gain * row
    row_scale = LIMITS.row * added + LIMITS.row_scale_gain * row
    return Limit(most, rows, rows, scale, row_scale, natural, LIMITS.doubt, most)


class CallLimits:
    """Gives the pairs of one rank their limits, from `sources`."""

    def __init__(self, sources: Sources, facts: Facts) -> None:
        self._sources, self._facts = sources, facts

    def of_activation(self, pair: Pair, r: Entry, c: Entry) -> Context:
        """Return the context of a module's input or output, or of the gradient of one."""
        sources, kind = self._sources, r.kind
        code, module, given = sources.maker(r)
        weights = sources.weights_of(module) if module else NONE
        forward = kind in ("input", "output")
        own = own_precision(r, c) if forward or self._facts.early else _lowest_stored(r, c)
        unit = max(unit_roundoff(own), given.unit, weights.unit if not code.has_children else 0.0)
        natural = 0.0
        if r.size < LIMITS.scale_elements and code.latest and forward and given.whole:
            # A few numbers may all lie near zero, and an error is no smaller for that.
            natural = typical_element(code.latest.entry) * math.sqrt(r.size)
        added = self._added(pair, r, c, unit, module, code.has_children or module is None)
        if self._facts.replayed:
            if weights.whole <= unit:  # as after a cast, which a replay's limit allows for
                weights = NONE
            limit = limit_from(NONE, weights, unit, replay_limit(r, c), kind)
            loose = max(
                limit.row, LIMITS.replay_row * limit.whole, default_limit(precision_of(r, c), kind)
            )
            limit = limit._replace(
                row=loose, element=loose, scale=math.inf, row_scale=math.inf, doubt=1.0
            )
        else:
            limit = limit_from(given, weights, unit, added, kind, natural)
        if self._is_vague(module):
            limit = limit._replace(scale=limit.scale + added / LIMITS.gain)
        return Context(limit, given._replace(unit=unit), code, code.kinked or self._facts.early)

    def of_unseen(self, entry: Entry) -> tuple[Error, float]:
        """Return the error that a tensor with no counterpart may carry, and its code's rounding."""
        code, module, given = self._sources.maker(entry)
        unit = max(unit_roundoff(own_precision(entry, entry)), given.unit)
        if not unit_roundoff(entry.dtype):
            return NONE, 0.0
        if entry.kind in ("output", "input_gradient") and not code.has_children:
            given |= self._sources.weights_of(module) if module else NONE
            own = added_by_call(entry.kind, unit, LIMITS.roundings) / LIMITS.gain
            most = max(default_limit(entry.computed_in, entry.kind), LIMITS.unseen) / LIMITS.gain
            adds = own, own, (LIMITS.scale_sums * sum_roundoff(unit) + unit) / LIMITS.gain
            grown = (min(math.hypot(a, b), max(a, most)) for a, b in zip(given, adds, strict=False))
            given = Error(*grown)
        return given._replace(unit=unit), unit

    def of_weight_gradient(self, pair: Pair, r: Entry, c: Entry, summed: Error) -> Context:
        """Return the context of a weight's gradient. `summed` is the error that it adds to."""
        given, users = self._sources.of_weight_gradient(r)
        unseen = users[0][1] != r.module or self._facts.early or not given.unit
        unit = max(
            given.unit, unit_roundoff(precision_of(r, c) if unseen else _lowest_stored(r, c))
        )
        added = self._added(pair, r, c, unit, users[0], True)
        if self._facts.replayed:
            given, added = self._sources.weights_of(users[0]), max(added, replay_limit(r, c))
        limit = limit_from(given | summed, NONE, unit, added, r.kind, self._sources.natural_norm(r))
        # Terms that cancel turn errors of any kind into one of scale, and so does one element
        # that dwarfs the others.
        top = r.digest.peak / r.digest.norm if r.digest and r.digest.norm else 1.0
        share = min(max(LIMITS.gain * top, 1 / LIMITS.gain), 1.0)
        limit = limit._replace(scale=max(limit.scale, share * limit.whole))
        kinked = any(map(self._sources.is_kinked, users)) or self._facts.early
        return Context(limit, given._replace(unit=unit), None, kinked)

    def of_logged(self, r: Entry, c: Entry) -> Context:
        """Return the context of a logged value, which may come from anything before it."""
        sources = self._sources
        number = r.dtype == c.dtype == "float64" and not r.shape
        precision = stored_precision(r, c) if number else precision_of(r, c)
        if r.independent and c.independent:
            return Context(flat_limit(precision, r.kind))
        carried = Error(sources.carried, sources.carried, sources.carried)
        given = sources.within_reach() | Error(*(n / LIMITS.gain for n in sources.gradients[:3]))
        given = given if given.whole else carried
        unit = unit_roundoff("float32" if number else precision)
        added = (
            LIMITS.number_roundings * unit
            if number
            else added_by_call(r.kind, unit, LIMITS.parent_roundings)
        )
        if self._facts.filtered or self._facts.replayed:
            added = max(added, default_limit("float32" if number else precision, r.kind))
            added = max(added, LIMITS.parent_roundings * sources.everything.unit)
        # What it was made from may be its error's only measure, so its scale is not judged.
        limit = limit_from(given, NONE, unit, added, r.kind)
        # A hook may have passed it something from deeper inside, so up to that it is in doubt.
        doubt = max(limit.doubt, LIMITS.gain * sources.everything.whole / (limit.whole or math.inf))
        limit = limit._replace(scale=math.inf, row_scale=math.inf, doubt=doubt)
        return Context(limit, given, sources.script)

    def of_loss(self, r: Entry, c: Entry, slope: float) -> Context:
        """Return the context of the loss at `backward`. `slope` is the norm of its gradient."""
        script = self._sources.script
        given = script.given | Error(self._sources.everything.whole if not script.latest else 0.0)
        unit = max(unit_roundoff(own_precision(r, c)), given.unit)
        added = added_by_call(r.kind, unit, LIMITS.parent_roundings)
        if self._facts.filtered or self._facts.replayed or not script.latest:
            added = max(added, LIMITS.parent_roundings * self._sources.everything.unit)
        # A loss near zero is as wrong as the outputs that it sums, times its slope.
        terms = script.latest.entry.digest if script.latest else None
        natural = terms.norm * min(slope, 1.0) if terms and given.whole else 0.0
        return Context(limit_from(given, NONE, unit, added, r.kind, natural), given, script)

    def of_recomputed(self, r: Entry, c: Entry, before: Error) -> Context:
        """Return the context of an output that a gradient checkpoint computed again."""
        given = before | self._sources.earlier((r.model, r.module))
        unit = max(given.unit, unit_roundoff(precision_of(r, c)))
        added = added_by_call("output", unit, LIMITS.parent_roundings)
        return Context(limit_from(given, NONE, unit, added, "output"))

    def _is_vague(self, module: Module | None) -> bool:
        return self._facts.filtered or (module is not None and self._sources.hidden[module] > 1)

    def _added(
        self, pair: Pair, r: Entry, c: Entry, unit: float, module: Module | None, parent: bool
    ) -> float:
        hidden = self._sources.hidden[module] if module else 0
        ported = pair.ported and r.module_type != (pair.candidate or r).module_type
        roundings = LIMITS.parent_roundings if parent or hidden or ported else LIMITS.roundings
        added = added_by_call(r.kind, unit, roundings)
        if hidden > 1 or self._facts.filtered or r.extended:  # any number of calls, seen as one
            most = default_limit(precision_of(r, c), r.kind)
            added = max(
                added, most if self._facts.filtered else min(most, added * math.sqrt(hidden or 16))
            )
        if unit == unit_roundoff("float16") and r.digest and r.digest.norm:
            lost = _HALF_SUBNORMAL * max(
                pair.rescaled, 1.0 if "float16" in (r.dtype, r.precision) else 0.0
            )
            added += LIMITS.roundings * lost * math.sqrt(r.size) / r.digest.norm
        return added


def _lowest_stored(r: Entry, c: Entry) -> str | None:
    """A gradient's `precision` is the lowest in its whole step, which says nothing of its call."""
    return coarser(coarser(r.dtype, c.dtype), coarser(r.computed_in, c.computed_in))
