"""Activations and gradients that leave their own history."""

import math
from dataclasses import dataclass, replace

from samerun.core.dtypes import family
from samerun.core.entry import GRADIENT_KINDS, Entry
from samerun.core.text import short
from samerun.symptoms.births import Birth, call_of, maker_of
from samerun.symptoms.cures import CURES
from samerun.symptoms.result import Symptom
from samerun.symptoms.steps import Site, SortedStep, label, magnitude, symptom_at
from samerun.symptoms.thresholds import THRESHOLDS

_ACTIVATIONS = ("input", "output")
_GRADIENTS = ("gradient", "input_gradient", "parameter_gradient")


@dataclass(slots=True)
class _Ceiling:
    """The largest magnitude of a tensor's recent steps."""

    height: float
    steps: int = 1


class Spikes:
    """Reads the steps of one rank in order, and keeps one number for each tensor."""

    def __init__(self) -> None:
        self._ceilings: dict[Site, _Ceiling] = {}
        self._found: dict[object, Symptom] = {}
        self._open: object = None
        """The place of the spike that the previous step was part of."""
        self._weights: list[Entry] = []
        self._worst_loss = self._latest_loss = 0.0
        self._blown: tuple[object, float] | None = None
        """A spike that the loss has not come back from, and the worst loss before it."""
        self._blown_steps = 0
        self.had_history = False

    def read(self, step: SortedStep) -> None:
        """Take the next step."""
        activations = self._rises(step, _ACTIVATIONS, 1.0)
        gradients = self._rises(step, _GRADIENTS, step.loss_scale or 1.0)
        # A small last batch scales the gradient of every activation, and hardly that of a weight.
        weights = [rise for rise in gradients if rise[1].kind == "parameter_gradient"]
        rises = activations if _is_spike(activations) else gradients if _is_spike(weights) else None
        if rises is None:
            self._open = None
        elif self._open is not None:
            self._count(self._open)
        else:
            symptom = self._describe(step, rises)
            self._open = symptom.model, symptom.module, symptom.phase
            if self._found.setdefault(self._open, symptom) is not symptom:
                self._count(self._open)
        self._follow_loss(step)
        self._weights = step.of["parameter"] or self._weights

    def finish(self) -> list[Symptom]:
        """Return the spikes. One that the loss never comes back from is a fault."""
        if self._blown is not None and self._blown_steps >= THRESHOLDS.diverged_steps:
            place, before = self._blown
            seen = (
                f"{self._found[place].seen} The loss was at most {short(before)} before, and ends "
                f"at {short(self._latest_loss)}."
            )
            self._found[place] = replace(
                self._found[place], severity="fault", reason="diverged", seen=seen,
                cure=CURES["spike", "diverged"],
            )  # fmt: skip
        return list(self._found.values())

    def _count(self, place: object) -> None:
        self._found[place] = replace(self._found[place], steps=self._found[place].steps + 1)

    def _follow_loss(self, step: SortedStep) -> None:
        if not step.losses:
            return
        self._latest_loss = loss = max(step.losses)
        if self._open is not None and self._blown is None and self._worst_loss:
            self._blown, self._blown_steps = (self._open, self._worst_loss), 0
        if self._blown is None:
            self._worst_loss = max(self._worst_loss, abs(loss))
        elif loss > THRESHOLDS.diverged * self._blown[1]:
            self._blown_steps += 1
        else:
            self._blown, self._blown_steps = self._blown if self._open else None, 0

    def _rises(
        self, step: SortedStep, kinds: tuple[str, ...], scale: float
    ) -> list[tuple[float, Entry, float]]:
        """Move each tensor's ceiling. Return the factor, entry and ceiling of those above it."""
        rises = []
        for kind in kinds:
            peaks: dict[Site, tuple[float, Entry]] = {}
            for entry in step.of[kind]:
                if (peak := magnitude(entry)) and family(entry.dtype or "") == "float":
                    site = kind, entry.model, entry.name
                    if not entry.call or peak > peaks.get(site, (0.0,))[0]:
                        peaks[site] = peak, entry
            for site, (peak, entry) in peaks.items():
                peak /= scale
                if (ceiling := self._ceilings.get(site)) is None:
                    self._ceilings[site] = _Ceiling(peak)
                elif ceiling.steps < THRESHOLDS.history:
                    ceiling.height, ceiling.steps = max(ceiling.height, peak), ceiling.steps + 1
                elif peak > (height := ceiling.height):
                    rises.append((peak / height if height else math.inf, entry, height))
                    ceiling.height = min(peak, height * THRESHOLDS.ceiling_rise)
                    self.had_history = True
                else:
                    ceiling.height = max(peak, height * THRESHOLDS.ceiling_fall)
                    self.had_history = True
        return rises

    def _describe(self, step: SortedStep, rises: list[tuple[float, Entry, float]]) -> Symptom:
        # The tensor where it starts may fall a little short of what the later ones reach.
        least = min(THRESHOLDS.spike, max(factor for factor, *_ in rises) / 2)
        factor, entry, height = min(
            (rise for rise in rises if rise[0] >= least), key=lambda rise: rise[1].position
        )
        code, backward = maker_of(entry), entry.kind in GRADIENT_KINDS
        model, module, call = call_of(step, Birth(entry, code)) or (entry.model, "", 0)
        seen = (
            f"The largest magnitude in {label(entry)} is {short(factor * height)}, which is "
            f"{short(factor)} times that of its recent steps."
        )
        if code is None:
            seen += " The loss sent that in." if backward else " The script passed that in."
        elif not backward:
            seen += self._jumped_weight(step, model, module)
        types = (e.module_type for e in step.of["output"] if (e.model, e.module) == (model, module))
        return symptom_at(
            entry, "spike", "note", "backward" if backward else "forward",
            "gradient" if backward else "activation" if code else "data", seen,
            model=model, module=module, call=call, module_type=next(types, None),
        )  # fmt: skip

    def _jumped_weight(self, step: SortedStep, model: str | None, module: str) -> str:
        before = {e.name: magnitude(e) for e in self._weights if e.model == model}
        for entry in step.of["parameter"]:
            own = (entry.model, entry.module) == (model, module) and not entry.buffer
            if own and magnitude(entry) > THRESHOLDS.growth * before.get(entry.name, math.inf) > 0:
                return (
                    f" Since the step before, {entry.name} has gone from "
                    f"{short(before[entry.name])} to {short(magnitude(entry))}."
                )
        return ""


def _is_spike(rises: list[tuple[float, Entry, float]]) -> bool:
    return any(factor >= THRESHOLDS.spike for factor, *_ in rises)
