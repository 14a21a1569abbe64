"""Which quantised modules lose most: the error that each adds to the error that it was given."""

import math
from collections import defaultdict

import numpy as np

from samerun.comparison.align.alignment import Alignment
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import Loss
from samerun.core.dtypes import Array, family, widen
from samerun.core.entry import Entry, view_to_measure

Module = tuple[str | None, str | None]


class Losses:
    """Reads outcomes, and keeps each quantised module's largest loss."""

    def __init__(self) -> None:
        self._found: dict[Module, Loss] = {}

    def read(self, aligned: Alignment, outcomes: list[Outcome]) -> None:
        """Take in one rank's step."""
        for side, step in enumerate((aligned.reference, aligned.candidate)):
            weights: dict[Module, list[Entry]] = defaultdict(list)
            for entry in step.entries:
                if entry.quantised:
                    weights[entry.model, entry.module].append(entry)
            if weights:
                self._read_side(side, weights, outcomes)

    def ranked(self) -> tuple[Loss, ...]:
        """Return the losses, largest first."""
        return tuple(sorted(self._found.values(), key=lambda loss: -loss.error))

    def _read_side(
        self, side: int, weights: dict[Module, list[Entry]], outcomes: list[Outcome]
    ) -> None:
        inputs: dict[object, list[Outcome]] = defaultdict(list)
        seen: set[object] = set()
        for pair in outcomes:
            r, c = pair.reference, pair.candidate
            if not (r and c and r.shape == c.shape and family(r.dtype or "") == "float"):
                continue
            call, quantised = (r.model, r.module, r.call), (r, c)[side]
            stored = weights.get((quantised.model, quantised.module))
            if r.kind == "input":
                inputs[call].append(pair)
            elif r.kind == "output" and stored and (error := _error(pair)):
                if (own := (quantised.model, quantised.name, quantised.call)) in seen:
                    continue  # the other run's outer module returns the same tensor
                seen.add(own)
                added, measured = _added(pair, error, inputs[call], stored)
                known = self._found.get(key := (r.model, r.module))
                if known is None or added > known.error:
                    self._found[key] = Loss(r.model or "", r.module or "", added, not measured)


def _added(
    output: Outcome, error: float, inputs: list[Outcome], weights: list[Entry]
) -> tuple[float, bool]:
    """Return the relative error that a call adds, and whether that is measured or estimated."""
    given = max(map(_error, inputs), default=0.0)
    if not given:
        return error, True
    if len(inputs) == len(weights) == 1 and weights[0].full:
        # What a linear layer makes of its input's error is known, and the rest is its own.
        weight, into, out = weights[0], _difference(inputs[0]), _difference(output)
        if into is not None and out is not None and into.shape[:-1] == out.shape[:-1]:
            matrix, norm = widen(view_to_measure(weight)), np.linalg.norm(out) / error
            fitting = [
                m for m in (matrix, matrix.T) if m.shape == (*into.shape[-1:], *out.shape[-1:])
            ]
            if fitting:
                return float(min(np.linalg.norm(out - into @ m) for m in fitting) / norm), True
    return math.sqrt(max(error**2 - given**2, 0.0)), False


def _error(pair: Outcome) -> float:
    error = pair.finding.rel_l2 if pair.finding else None
    return error if error and math.isfinite(error) else 0.0


def _difference(pair: Outcome) -> Array | None:
    r, c = pair.reference, pair.candidate
    if not (r and c and r.full and c.full and r.shape):
        return None
    difference: Array = widen(view_to_measure(c)) - widen(view_to_measure(r))
    return difference
