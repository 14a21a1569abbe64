"""Which NaNs and infinities of a run do harm, step by step.

A value does harm if it reaches a loss, a weight, or a result that no finite loss follows. That
clears masks, and gradients that a GradScaler throws away, with no list of what they look like.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from samerun.core.dtypes import family
from samerun.core.entry import WEIGHT_VALUE_KINDS, Entry
from samerun.symptoms.births import (
    BACKWARD,
    FORWARD,
    Birth,
    Tracer,
    counts_of,
    habit_of,
    may_be_mask,
)
from samerun.symptoms.growth import largest_number
from samerun.symptoms.steps import Site, SortedStep, WeightKey
from samerun.symptoms.thresholds import THRESHOLDS

Fate = Literal["harm", "never_recovers", "skipping", "dropped", "unsure"]
"""`harm` and `never_recovers` are faults. `unsure` is an early digest that may be a mask."""


@dataclass
class Episode:
    """A birth, and the steps in a row that it spoils."""

    birth: Birth
    reached: Entry
    """Where its values were noticed."""
    fate: Fate
    first: int
    last: int
    was_finite: bool = False
    """For a birth in a weight: an earlier step saw that weight finite."""
    scales: list[float] = field(default_factory=list)
    """A GradScaler's first and latest scale, while it skips."""

    @property
    def is_fault(self) -> bool:
        """Whether healthy runs never show it."""
        return self.fate in ("harm", "never_recovers")


class NonFinite:
    """Reads the steps of one rank in order.

    Args:
        filtered: The recording left entries out.
        early: It is from a release that recorded no losses and no optimizer steps.
    """

    def __init__(self, *, filtered: bool = False, early: bool = False) -> None:
        self._filtered, self._early = filtered, early
        self.episodes: list[Episode] = []
        self.habits: set[tuple[Site, bool]] = set()
        """The non-finite values that have been seen to do no harm."""
        self.skipped_steps = 0
        self.saw_floats = False
        self._finite_weights: set[WeightKey] = set()
        self._finite_values: set[str] = set()
        self._fault: Episode | None = None
        self._waiting: Episode | None = None
        """Gradients that are not finite, until an optimizer takes or skips them."""
        self._skipping: Episode | None = None
        """The skipped steps in a row, up to now, whose values are born in one place."""
        self._skipped: Episode | None = None
        """The latest of those."""
        self._step = self._previous = -1
        self._clean_steps, self._trains = 0, False

    def read(self, step: SortedStep) -> bool:
        """Take the next step, and return whether it is spoiled, so that no other check uses it."""
        if step.number != self._step:
            self._step, self._previous = step.number, self._step
        self._trains |= step.has_backward
        self.skipped_steps += bool(step.of["skipped"])
        self.saw_floats = self.saw_floats or any(map(_is_float, step.entries))
        for kind in ("parameter", "weight", "optimizer_weight"):
            self._finite_weights.update((e.model, e.name) for e in step.of[kind] if _is_finite(e))
        spoiled = self._read_nonfinite(step) if step.nonfinite else False
        self._settle(step)
        if not spoiled:
            self._clean_steps += 1
            self.habits.update(map(habit_of, step.nonfinite))
        self._finite_values.update(e.name for e in step.of["value"] if _is_finite(e))
        return spoiled

    def suspect(self) -> Episode | None:
        """Return the first fault so far or, without one, gradients that no GradScaler guards."""
        waiting = self._waiting if self._waiting and not self._waiting.scales else None
        stuck = self._skipped if self._skipping and _is_unscaled(self._skipping) else None
        return next((e for e in self.episodes if e.is_fault), waiting or stuck)

    def finish(self) -> list[Episode]:
        """Return the run's episodes, in order."""
        if (waiting := self._waiting) and not waiting.scales:
            # Without a record of the optimizer, a scaler shows only as weights that stay finite.
            outlived = self._early and self._step > waiting.first
            half = "float16" in (waiting.reached.dtype, waiting.reached.precision)
            waiting.fate = "dropped" if outlived or half else "harm"
            self.episodes.append(waiting)
        if skipping := self._skipping:
            skipping.fate = "never_recovers" if _is_unscaled(skipping) else "skipping"
            if (
                skipping.is_fault
                or skipping.last - skipping.first >= THRESHOLDS.skips_to_mention - 1
            ):
                self.episodes.append(skipping)
        self._waiting = self._skipping = None
        return sorted(self.episodes, key=lambda episode: episode.first)

    def _read_nonfinite(self, step: SortedStep) -> bool:
        harm = next((e for e in step.nonfinite if self._does_harm(step, e)), None)
        gradient = next((e for e in step.nonfinite if self._is_spoiled_gradient(step, e)), None)
        if self._fault and self._fault.last >= self._previous and (harm or gradient):
            self._fault.last = step.number
            return True
        tracer = Tracer(
            step, self.habits, has_history=self._clean_steps > 0, filtered=self._filtered
        )
        if gradient and self._waiting is None and (not harm or gradient.position < harm.position):
            self._waiting = self._episode(step, tracer, gradient, "harm")
            self._waiting.scales = [step.loss_scale] * 2 if step.loss_scale is not None else []
        if self._waiting and gradient:
            self._waiting.last = step.number
        if harm is not None:
            episode = self._episode(step, tracer, harm, "harm")
            arrived = {harm.kind, episode.birth.entry.kind} & WEIGHT_VALUE_KINDS
            if self._waiting and arrived and not step.of["skipped"]:
                episode, self._waiting = self._waiting, None
                episode.reached, episode.last = harm, step.number
            self.episodes.append(episode)
            self._fault = episode
        elif gradient is None and (odd := next(filter(self._is_odd, step.nonfinite), None)):
            fate: Fate = "dropped" if counts_of(odd) else "unsure"
            self.episodes.append(self._episode(step, tracer, odd, fate))
        return bool(harm or gradient)

    def _episode(self, step: SortedStep, tracer: Tracer, reached: Entry, fate: Fate) -> Episode:
        birth = tracer.birth_of(reached)
        was_finite = (birth.entry.model, birth.entry.name) in self._finite_weights
        return Episode(birth, reached, fate, step.number, step.number, was_finite)

    def _settle(self, step: SortedStep) -> None:
        """See what became of the gradients that were not finite."""
        waiting = self._waiting
        if waiting and step.of["skipped"]:
            scale = step.loss_scale if step.loss_scale is not None else math.inf
            waiting.scales = waiting.scales or [scale, scale]
            # The scale overflows in one place and another. What is left as it falls is a fault.
            if self._skipping is None or self._skipping.birth.code != waiting.birth.code:
                self._skipping = waiting
            self._skipping.scales[-1], self._skipping.last = waiting.scales[-1], step.number
            self._waiting, self._skipped = None, waiting
        elif waiting and (step.of["update"] or self._outlived(step, waiting)):
            half = "float16" in (waiting.reached.dtype, waiting.reached.precision)
            cleaned = step.of["update"] and waiting.last == step.number
            waiting.fate = "dropped" if cleaned or half or self._early else "harm"
            self.episodes += [waiting] * (not waiting.scales)
            self._waiting = None
        if step.of["update"] and not step.of["skipped"]:
            self._skipping = None

    def _outlived(self, step: SortedStep, waiting: Episode) -> bool:
        """Whether a later backward pass has come out finite, with no optimizer's step between."""
        return step.number > waiting.last and bool(step.of["parameter_gradient"])

    def _does_harm(self, step: SortedStep, entry: Entry) -> bool:
        if entry.kind == "loss":
            return not _may_be_scaled(step, entry)
        if entry.kind in WEIGHT_VALUE_KINDS:
            if (entry.model, entry.name) not in self._finite_weights or may_be_mask(entry):
                return False
            return not entry.buffer or (counts := counts_of(entry)) is None or counts.nan > 0
        if entry.kind == "output" and entry.caller is None:
            return not (may_be_mask(entry) or self._is_cleared(step, entry))
        if entry.kind == "value" and not self._trains and not may_be_mask(entry):
            counts = counts_of(entry)  # a best loss so far starts at infinity
            return counts is None or counts.nan > 0 or entry.name in self._finite_values
        return False

    def _is_cleared(self, step: SortedStep, output: Entry) -> bool:
        """Whether training went on from a model's output, so that its loss and gradients decide."""
        if habit_of(output) in self.habits:
            return True
        after = [*step.of["loss"][-1:], *step.of["gradient"][-1:]]
        if self._early:  # with no loss to ask, the gradients speak for it
            after = after * all(map(_is_finite, step.of["parameter_gradient"]))
        return any(entry.position > output.position for entry in after)

    def _is_spoiled_gradient(self, step: SortedStep, entry: Entry) -> bool:
        if entry.kind in ("parameter_gradient", "optimizer_gradient", "loss"):
            return True
        # With no weights to reach, the gradient of the model's input is the result.
        last = step.of["input_gradient"][-1:]
        return bool(last) and entry is last[0] and not step.of["parameter_gradient"]

    def _is_odd(self, entry: Entry) -> bool:
        """Whether a value that did no harm is worth a note."""
        if habit_of(entry) in self.habits:
            return False
        if (counts := counts_of(entry)) is None:
            return entry.kind == "output" and entry.caller is None
        if entry.kind in FORWARD or entry.kind in BACKWARD:
            return not may_be_mask(entry)
        if entry.kind == "optimizer_state" or (entry.model, entry.name) in self._finite_weights:
            return not may_be_mask(entry)
        return counts.nan > 0 and entry.kind in ("value", "parameter")


def _may_be_scaled(step: SortedStep, loss: Entry) -> bool:
    """Whether a loss may be infinite only because a GradScaler has multiplied it."""
    counts = counts_of(loss)
    earlier = (e for e in step.nonfinite if e.kind in FORWARD and e.position < loss.position)
    return (
        (step.loss_scale or 0) > math.sqrt(largest_number(loss.dtype))
        and not (counts and counts.nan)
        and all(map(may_be_mask, earlier))
    )


def _is_unscaled(episode: Episode) -> bool:
    return episode.scales[-1] <= THRESHOLDS.lowest_loss_scale


def _is_finite(entry: Entry) -> bool:
    return entry.digest is not None and not entry.digest.nonfinite


def _is_float(entry: Entry) -> bool:
    return entry.dtype is not None and family(entry.dtype) in ("float", "complex")
