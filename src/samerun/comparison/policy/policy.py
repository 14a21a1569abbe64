"""Deciding on the pairs of one rank in execution order, each by what fed it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import structs

from samerun.comparison.align.alignment import Alignment, Pair, content_of
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.policy.calls import CallLimits, Context, Facts
from samerun.comparison.policy.choices import may_have_flipped, past_kinks
from samerun.comparison.policy.decide import decide, decide_unpaired, finding
from samerun.comparison.policy.limits import (
    LIMITS,
    Limit,
    Tolerance,
    own_precision,
    stored_limit,
    stored_precision,
    unit_roundoff,
)
from samerun.comparison.policy.noise_runs import NoiseRuns
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.policy.padding import Masks, mark_padding
from samerun.comparison.policy.sources import NONE, Error, Sources
from samerun.comparison.policy.sums import with_terms
from samerun.comparison.policy.unobserved import observed
from samerun.comparison.policy.weights import WeightPolicy, error_of
from samerun.comparison.result import Finding, Horizon, Side
from samerun.core.entry import GRADIENT_KINDS, LATER_WEIGHT_KINDS, WEIGHT_VALUE_KINDS, Entry
from samerun.core.run import Step

_ACTIVATIONS = frozenset({"input", "output", "gradient", "input_gradient"})
_OFTEN_REPEATS = LATER_WEIGHT_KINDS | {"update", "optimizer_gradient"}
_REMEMBERED = 50_000
_NO_LIMIT = Limit(0.0)


class Policy:
    """Turns one rank's measurements into outcomes, and remembers what later steps need."""

    def __init__(self, rule: Tolerance, facts: Facts, noise: NoiseRuns) -> None:
        self._rule, self._facts, self._noise = rule, facts, noise
        self._sources = Sources()
        self._calls = CallLimits(self._sources, facts)
        self._weights = WeightPolicy(self._sources, self._calls, rule)
        self._watched = self._differs = False
        self.parted: Horizon | None = None
        """Where the runs stopped being the same computation, through no call's fault."""
        self.left_out: dict[str, None] = {}
        self.next_step()

    def next_step(self) -> None:
        """Forget what holds within one step only."""
        self._masks: Masks = {}
        self._decided: dict[object, tuple[Finding, Error]] = {}
        self._recomputed = NONE
        self._sources.next_step()
        self._weights.next_step()

    def decide(self, aligned: Alignment, measured: Sequence[Measurement | None]) -> list[Outcome]:
        """Return the outcomes of a step, or of its next stretch."""
        pairs, whole = aligned.pairs, aligned.reference.whole and aligned.candidate.whole
        self.left_out |= dict.fromkeys(aligned.left_out)
        self._watched = self._watched or any(pair.entry.model is not None for pair in pairs)
        follow = self._watched and self._rule.default and (not whole or any(measured))
        if follow:
            self._sources.preview(aligned)
        # A module may use a weight before the entry for it comes, so those go first.
        early = {
            at: self._weight(pair.reference, pair.candidate, measured[at])
            for at, pair in enumerate(pairs)
            if pair.entry.kind == "parameter" and pair.reference and pair.candidate
        }
        outcomes = []
        found: Finding | None
        for at, pair in enumerate(pairs):
            r, c, kind = pair.reference, pair.candidate, pair.entry.kind
            if c is None and pair.ported:
                self._sources.passed(pair, *self._calls.of_unseen(pair.entry))
                continue
            if r is None or c is None:
                found = self._unpaired(pair, aligned)
            elif kind == "parameter":
                found = early[at]
            elif kind in _OFTEN_REPEATS and self._weights.is_repeat(r, c):
                if kind == "update":
                    self._weights.value(r, c, measured[at])
                found = None
                if measured[at] is not None:
                    continue
            elif kind in WEIGHT_VALUE_KINDS:
                found = self._weight(r, c, measured[at])
            elif kind == "settings":
                found = self._weights.settings(r, c)
            elif kind == "optimizer_state":
                found = self._weights.state(r, c)
            elif follow:
                found = self._by_sources(pairs, at, r, c, measured[at])
            else:
                found = self._on_its_own(r, c, measured[at])
            if found is not None:
                found = self._within_horizon(pair.entry, found)
            if not pair.ignored:
                outcomes.append(Outcome(r, c, pair.entry, pair.position, found))
        outcomes = observed(outcomes, aligned.reference, aligned.candidate, self.left_out)
        mark_padding(outcomes, self._rule, self._masks)
        if self._facts.replayed:
            outcomes = [_if_replayed(outcome, aligned.reference) for outcome in outcomes]
        self._differs = self._differs or any(o.status == "different" for o in outcomes)
        return outcomes

    def _on_its_own(self, r: Entry, c: Entry, measured: Measurement | None) -> Finding | None:
        limit = stored_limit(stored_precision(r, c)) if self._facts.stored and measured else None
        found = decide(r, c, measured, self._rule, limit)
        if r.kind in ("parameter_gradient", "optimizer_gradient"):
            self._weights.gradient(r, c, found, NONE, 0.0)
        self._note_rows(measured)
        return found

    def _note_rows(self, measured: Measurement | None) -> None:
        if measured and measured.estimate and not measured.estimate.has_rows:
            self.left_out["Single rows of tensors whose digests hold no sketch of rows."] = None

    def _weight(self, r: Entry, c: Entry, measured: Measurement | None) -> Finding | None:
        found = self._weights.value(r, c, measured)
        if len(r.tied) != len(c.tied) and r.kind == "parameter" and not self._facts.early:
            sides = (f"shared with {', '.join(e.tied)}" if e.tied else "not shared" for e in (r, c))
            one, other = (Side(None, (), side) for side in sides)
            return finding(r, Measurement("tie", one, other), "different")
        if (
            found
            and found.status == "unchecked"
            and measured
            and measured.figures
            and self._noise.runs
        ):
            noise = (min(a.error, b.error) for a, b in self._noise.distances(r, c))
            if measured.figures.error <= LIMITS.over_noise * max(noise, default=0.0):
                found = structs.replace(found, status="close", reason="values", excess=None)
                self._weights.excuse(r, found)
        return found

    def _unpaired(self, pair: Pair, aligned: Alignment) -> Finding:
        entry, extra = pair.entry, pair.reference is None
        found = decide_unpaired(
            entry, aligned.reference if extra else aligned.candidate, extra=extra
        )
        if entry.kind in _ACTIVATIONS and entry.model is not None:
            _, _, given = self._sources.maker(entry)
            if entry.selects and entry.kind == "input" and given.whole:  # an expert with no token
                return self._part(found, "flipped")
            # What it adds cannot be measured, so the call that gets it is taken to be given that.
            unit = unit_roundoff(own_precision(entry, entry))
            self._sources.passed(pair, given._replace(unit=unit_roundoff(entry.dtype)), unit)
            self._sources.ran_unpaired(entry, unit)
        return found

    def _by_sources(
        self, pairs: list[Pair], at: int, r: Entry, c: Entry, measured: Measurement | None
    ) -> Finding | None:
        pair, kind = pairs[at], r.kind
        unit = unit_roundoff(stored_precision(r, c))
        found, error, natural = None, Error(unit=unit), 0.0
        if kind in ("parameter_gradient", "optimizer_gradient") and measured is None:
            natural = self._sources.natural_norm(r)
        elif measured is not None:
            self._note_rows(measured)
            content = _content(r, c)
            if (known := self._decided.get(content)) is not None and kind != "parameter_gradient":
                found, error = (
                    self._repeated(r, c, measured, known[0]),
                    known[1]._replace(unit=unit),
                )
            else:
                context = self._context(pairs, at, r, c)
                if self._sources.trained_apart:
                    aligned = LIMITS.scale_aligned * context.given.whole
                    context = context._replace(limit=context.limit._replace(aligned=aligned))
                found, natural = self._judged(r, c, measured, context), context.limit.natural
                if found and found.status != "different" and kind in ("input", "output"):
                    found = self._by_terms(pair, found, context)
                error = error_of(measured, found, context.limit, unit) if unit else NONE
                if found and content and len(self._decided) < _REMEMBERED:
                    self._decided[content] = found, error
        if kind in _ACTIVATIONS:
            forward = kind in ("input", "output")
            self._sources.passed(
                pair, error, unit_roundoff(own_precision(r, c)) if forward else 0.0
            )
            drifted = kind == "output" and r.caller is None and error.whole > LIMITS.drift
            if (
                drifted
                and found
                and found.status != "different"
                and r.size >= LIMITS.scale_elements
            ):
                found = self._part(found, "drifted")
        elif kind in GRADIENT_KINDS:
            self._weights.gradient(r, c, found, error, natural)
        elif kind == "recomputed":
            self._recomputed |= error
        elif kind == "loss":
            script = self._sources.script
            script.kinked |= r.kinked or c.kinked
            script.given |= Error(unit=unit_roundoff(own_precision(r, c)))
            self._sources.outputs_are_fresh = False
        return found

    def _by_terms(self, pair: Pair, found: Finding, context: Context) -> Finding:
        code, r, c = context.code, pair.reference, pair.candidate
        if not (pair.ported and code and code.has_children and r and c and found.rel_l2):
            return found
        if self._differs or self.parted or self._sources.trained_apart:
            return found
        found = with_terms(found, (r, c), code.terms, context.given.unit)
        self._differs |= found.status == "different"
        return found

    def _repeated(
        self, r: Entry, c: Entry, measured: Measurement, known: Finding
    ) -> Finding | None:
        """A tensor that is passed on as it is keeps its status."""
        found = decide(r, c, measured, self._rule, _NO_LIMIT)
        if found is None or found.rel_l2 == 0:
            return found
        return structs.replace(
            found, status=known.status, reason=known.reason, limit=known.limit, scale=known.scale,
            excess=known.excess,
        )  # fmt: skip

    def _context(self, pairs: list[Pair], at: int, r: Entry, c: Entry) -> Context:
        if r.kind in _ACTIVATIONS:
            return self._calls.of_activation(pairs[at], r, c)
        if r.kind in GRADIENT_KINDS:
            return self._weights.gradient_context(pairs[at], r, c)
        if r.kind == "loss":
            later = (p.entry for p in pairs[at : at + 20] if p.entry.kind == "gradient")
            return self._calls.of_loss(r, c, next((e.digest.norm for e in later if e.digest), 1.0))
        if r.kind == "recomputed":
            return self._calls.of_recomputed(r, c, self._recomputed)
        return self._calls.of_logged(r, c)

    def _judged(
        self, r: Entry, c: Entry, measured: Measurement, context: Context
    ) -> Finding | None:
        found = decide(r, c, measured, self._rule, context.limit)
        if found is None or found.status == "close" or self._differs or self.parted:
            return found
        if self._noise.runs and found.limit is not None:
            context = context._replace(limit=self._noise.widened(r, c, context.limit))
            found = decide(r, c, measured, self._rule, context.limit)
            if found is None or found.status == "close":
                return found
        if r.kind in GRADIENT_KINDS and found.limit is not None:
            forward = context.code.forward if context.code else self._sources.everything.whole
            found = past_kinks(r, c, measured, context, found, forward)
        is_data = r.kind == "input" and r.caller is None and not self._sources.outputs_are_fresh
        if (
            r.kind not in GRADIENT_KINDS
            and not is_data
            and may_have_flipped(r, c, measured, context)
        ):
            if r.kind == "value":  # it feeds nothing
                return structs.replace(found, status="unchecked", reason="near_limit")
            return self._part(found, "flipped")
        self._differs |= found.status == "different"
        return found

    def _part(self, found: Finding, reason: Literal["flipped", "drifted"]) -> Finding:
        if self._differs:
            return found
        found = structs.replace(found, status="unchecked", reason="horizon")
        self.parted = self.parted or Horizon(found, reason)
        return found

    def _within_horizon(self, entry: Entry, found: Finding) -> Finding:
        """Once the runs have parted, only their settings and their data can still be compared."""
        if self.parted is None or found is self.parted.finding or entry.kind == "settings":
            return found
        data = (
            entry.kind == "input" and entry.caller is None and not self._sources.outputs_are_fresh
        )
        if (data and not unit_roundoff(entry.dtype)) or found.reason in (
            "no_step",
            "cut_short",
            "tie",
        ):
            return found
        if entry.kind == "parameter" and entry.step == self.parted.finding.step:
            return found
        return structs.replace(found, status="unchecked", reason="horizon", excess=None)


def _content(r: Entry, c: Entry) -> object:
    """A number counts by its value, so that `loss.item()` is known for the loss."""
    if (
        r.size == c.size == 1
        and r.inline is not None
        and c.inline is not None
        and unit_roundoff(r.dtype)
    ):
        return r.source.view(r).item(), c.source.view(c).item()
    return content_of(r, c)


def _if_replayed(outcome: Outcome, reference: Step) -> Outcome:
    """Without the reference's tensor, a boundary carries the error of all that came before it."""
    own, found = outcome.reference, outcome.finding
    unfollowed = (reference.whole and not reference.entries) or (
        own and not own.full and own.kind not in WEIGHT_VALUE_KINDS
    )
    if found and unfollowed and found.reason not in ("gap", "cut_short", "shape", "dtype"):
        return outcome.revised(status="unchecked", reason="not_replayed")
    return outcome
