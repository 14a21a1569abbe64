"""Updates that are too small to change a weight.

Floats are dense near zero, so a few elements of such a weight move all the same, and its hash
changes. The optimizer's sample of elements shows how many never do.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.precision import mantissa_bits
from samerun.core.text import count, short
from samerun.symptoms.result import Symptom
from samerun.symptoms.steps import SortedStep, WeightKey, inline_array, symptom_at
from samerun.symptoms.thresholds import THRESHOLDS


@dataclass(slots=True)
class _Weight:
    """What the optimizer's steps so far have done to one parameter that had a gradient."""

    first: Entry
    pushed: Entry | None = None
    """Its first update with a learning rate above 0."""
    steps: int = 0
    resting_steps: int = 0
    """Those with a learning rate of 0."""
    rate: float | None = None
    highest_rate: float = 0.0
    warming: bool = False
    settings: str = ""
    changed: bool = False
    learns: bool = False
    had_gradient: Array | None = None
    moved: Array | None = None
    typical: float = 0.0
    stalled: Entry | None = None
    """The first of the updates in a row that have changed nothing."""
    stalled_steps: int = 0

    @property
    def stuck(self) -> float:
        """The share of its elements with a gradient that have never moved."""
        if not self.changed:
            return 1.0
        if self.learns or self.had_gradient is None or self.moved is None:
            return 0.0
        pushed = int(self.had_gradient.sum())
        stuck = int((self.had_gradient & ~self.moved).sum())
        return stuck / pushed if pushed >= THRESHOLDS.sampled else 0.0


class LostUpdates:
    """Reads the steps of one rank in order."""

    def __init__(self) -> None:
        self._weights: dict[WeightKey, _Weight] = {}

    def read(self, step: SortedStep) -> None:
        """Take the next step."""
        before, gradients, settings, samples = (
            {(e.model, e.name, e.call): e for e in step.of[kind]}
            for kind in ("optimizer_weight", "optimizer_gradient", "settings", "optimizer_state")
        )
        for after in step.of["update"]:
            key = after.model, after.name, after.call
            old, gradient, text = before.get(key), gradients.get(key), settings.get(key)
            if not (old and old.digest and after.digest and text and text.constant):
                continue
            if not (gradient and gradient.digest and gradient.digest.norm):
                continue
            if (weight := self._weights.get(key[:2])) is None:
                weight = self._weights[key[:2]] = _Weight(after)
            _note_rate(weight, text.constant[1])
            if weight.rate == 0:
                weight.resting_steps += 1
                continue
            weight.pushed, weight.steps = weight.pushed or after, weight.steps + 1
            if old.digest.hash == after.digest.hash:
                weight.stalled, weight.stalled_steps = (
                    weight.stalled or after,
                    weight.stalled_steps + 1,
                )
            else:
                weight.changed, weight.stalled, weight.stalled_steps = True, None, 0
            if not weight.learns and (sample := samples.get(key)) and sample.inline:
                _note_sample(weight, inline_array(sample))

    def finish(self) -> Iterator[Symptom]:
        """Yield a symptom for each weight that has one."""
        weights = list(self._weights.values())
        idle = all(weight.pushed is None for weight in weights)
        # For each group of the optimizer, how many more elements are stuck than make it stuck.
        excess: dict[str, float] = defaultdict(float)
        for weight in weights:
            excess[weight.settings] += weight.first.size * (weight.stuck - THRESHOLDS.stuck)
        largest: dict[object, int] = defaultdict(int)
        for entry in (weight.first for weight in weights):
            largest[entry.model, entry.module] = max(largest[entry.model, entry.module], entry.size)
        for weight in weights:
            entry = weight.first
            if weight.pushed is None:
                if weight.resting_steps >= THRESHOLDS.stuck_steps:
                    yield _resting(weight, idle)
            elif weight.stuck > THRESHOLDS.partly_stuck:
                # A bias can have a gradient that is only rounding noise, and so can any small
                # gradient be lost in float32, while the rest of its group learns.
                main = entry.size == largest[entry.model, entry.module]
                yield from _stuck(weight, main if _is_half(entry) else excess[weight.settings] > 0)
            elif weight.stalled and weight.stalled_steps >= THRESHOLDS.stalled_steps:
                seen = "From here to the end, no update changes it."
                yield symptom_at(
                    weight.stalled, "lost_update", "note", "update", "stalled", seen,
                    steps=weight.stalled_steps,
                )  # fmt: skip


def _resting(weight: _Weight, idle: bool) -> Symptom:
    seen = f"Its learning rate is 0 in all {count(weight.resting_steps, 'step')}."
    fault = idle and weight.resting_steps >= THRESHOLDS.stalled_steps
    return symptom_at(
        weight.first, "lost_update", "fault" if fault else "note", "update", "zero_rate", seen,
        steps=weight.resting_steps,
    )  # fmt: skip


def _stuck(weight: _Weight, matters: bool) -> Iterator[Symptom]:
    entry, share = weight.pushed, weight.stuck
    assert entry is not None
    if share < THRESHOLDS.stuck and not _is_half(entry):
        return
    what = "it never changes" if not weight.changed else f"{share:.0%} of its elements never change"
    seen = f"In {count(weight.steps, 'update')} with a gradient, {what}."
    if weight.typical and (bits := mantissa_bits(entry.dtype)) is not None:
        least = 2.0 ** (np.floor(np.log2(weight.typical)) - bits - 1)
        seen += f" At a size of {short(weight.typical)}, {entry.dtype} drops a step"
        seen += f" under {short(least)}."
    if weight.highest_rate:
        seen += f" The learning rate is at most {short(weight.highest_rate)}"
        seen += ", and still rising." if weight.warming else "."
    sure = share >= THRESHOLDS.stuck and weight.steps >= THRESHOLDS.stuck_steps
    yield symptom_at(
        entry, "lost_update", "fault" if matters and sure and not weight.warming else "note",
        "update", "rounded" if _is_half(entry) else "tiny", seen, steps=weight.steps,
    )  # fmt: skip


def _note_rate(weight: _Weight, settings: str) -> None:
    rate = _learning_rate(settings)
    if rate is not None and weight.rate is not None:
        weight.warming = rate > weight.highest_rate
    weight.rate, weight.settings = rate, settings
    weight.highest_rate = max(weight.highest_rate, rate or 0.0)


def _note_sample(weight: _Weight, sample: Array) -> None:
    before, after, gradient = sample[:3]
    if weight.moved is None or weight.had_gradient is None or weight.moved.shape != before.shape:
        weight.moved, weight.had_gradient = np.zeros((2, before.size), bool)
        weight.typical = float(np.sort(np.abs(before))[before.size // 2])
    assert weight.moved is not None and weight.had_gradient is not None
    weight.moved |= before != after
    weight.had_gradient |= gradient != 0
    weight.learns = np.count_nonzero(weight.moved) >= (1 - THRESHOLDS.partly_stuck) * before.size


@lru_cache(maxsize=64)
def _learning_rate(settings: str) -> float | None:
    try:
        rate = msgspec.json.decode(settings, type=dict[str, Any]).get("lr")
    except msgspec.DecodeError:  # a rate of NaN, which shows in the weights
        return None
    return abs(rate) if isinstance(rate, int | float) else None


def _is_half(entry: Entry) -> bool:
    return (mantissa_bits(entry.dtype) or 52) < 23
