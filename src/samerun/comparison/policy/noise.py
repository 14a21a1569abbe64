"""Setting aside gradients that are rounding noise, and what an optimizer makes of them.

A key bias, or a bias before BatchNorm, has a gradient of zero in theory. What is computed is
rounding error, with no scale of its own, and Adam turns it into a full-sized step.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from samerun.comparison.measure.errors import exact_floats
from samerun.comparison.measure.kernel import BLOCK
from samerun.comparison.measure.sketches import distance
from samerun.comparison.policy.limits import LIMITS, precision_of, unit_roundoff
from samerun.comparison.policy.outcome import Outcome
from samerun.core.dtypes import Array
from samerun.core.entry import GRADIENT_KINDS, Entry

Key = tuple[str | None, str | None]


@dataclass
class _History:
    """A parameter in the step before."""

    weights: Outcome
    gradients: list[Outcome]
    """Its latest gradients, which the optimizer's moments remember."""
    noisy: bool = False


@dataclass
class _Carried:
    """The relative error of the weights that a step has used so far and that were set aside."""

    rel_l2: float = 0.0
    rel_max: float = 0.0

    def add(self, pair: Outcome) -> None:
        found = pair.finding
        # A bias starts at zero, so its relative error says nothing about its effect.
        if found and found.reason == "noise" and not (pair.entry.buffer or "bias" in found.name):
            self.rel_l2 = min(math.hypot(self.rel_l2, found.rel_l2 or 0), LIMITS.most_carried)
            self.rel_max = min(max(self.rel_max, found.rel_max or 0), 50 * LIMITS.most_carried)

    def explains(self, pair: Outcome) -> bool:
        found = pair.finding
        if not (self.rel_l2 and found and found.limit) or found.rel_l2 is None:
            return False
        gain = LIMITS.carried_gain[found.kind in GRADIENT_KINDS]
        return (
            found.reason == "values"
            and found.rel_l2 <= found.limit + gain * self.rel_l2
            and (found.rel_max or 0) <= found.limit + gain * self.rel_max
        )


class _GradientScales:
    """For each module, the norm of the gradients that its parameters' are sums of."""

    def __init__(self) -> None:
        self._outputs: dict[Key, float] = defaultdict(float)
        self._siblings: dict[Key, float] = defaultdict(float)

    def read(self, pairs: list[Outcome]) -> None:
        for entry in (pair.entry for pair in pairs if pair.entry.kind in GRADIENT_KINDS):
            site, norm = (entry.model, entry.module), entry.digest.norm if entry.digest else 0.0
            if entry.kind == "gradient":
                self._outputs[site] = math.hypot(self._outputs[site], norm)
            elif entry.kind == "parameter_gradient":
                self._siblings[site] = max(self._siblings[site], norm)

    def __getitem__(self, site: Key) -> float:
        return max(self._outputs[site], self._siblings[site])


class Noise:
    """Follows one rank from step to step, and turns what noise explains into `close`."""

    def __init__(self) -> None:
        self._history: dict[Key, _History] = {}
        self._received: dict[Key, float] = defaultdict(float)
        """The largest shift that each module's input has carried, which a running mean follows."""
        self._carried = _Carried()
        self.next_step()

    def next_step(self) -> None:
        """Forget what holds within one step only."""
        self._earlier, self._carried = self._carried, _Carried()
        self._scales = _GradientScales()
        self._drift: dict[Key, float] = {}
        self._moved: dict[Key, tuple[Entry, Entry]] = {}

    def set_aside(self, pairs: list[Outcome]) -> None:
        """Revise the judged pairs of a step, or of its next stretch, in place."""
        scales, drift, moved, earlier = self._scales, self._drift, self._moved, self._earlier
        scales.read(pairs)
        inherited: dict[tuple[str, str], float] = {}
        for at, pair in enumerate(pairs):
            entry, found = pair.entry, pair.finding
            # A Python float may be a setting, which no weight has touched.
            if entry.model is None and entry.dtype != "float64" and self._carried.explains(pair):
                pair = pairs[at] = _excused(pair)
            if entry.model is None or not (pair.reference and pair.candidate):
                continue
            key, site = (entry.model, entry.name), (entry.model, entry.module)
            suspect = found is not None and found.reason in ("values", "near_limit")
            if entry.kind == "parameter_gradient":
                noisy = suspect and _is_noise(pair, scales[site])
                if noisy:
                    pair = pairs[at] = _excused(pair)
                if key in self._history:
                    self._history[key].gradients.append(pair)
                    self._history[key].noisy |= noisy
            elif entry.kind == "parameter":
                before = self._history.get(key)
                if before and not (entry.buffer or before.noisy):
                    moved[site] = before.weights.entry, entry
                # Noise below Adam's epsilon hardly moves a bias, so its module's weight tells
                # how far coarser noise would.
                stride = _stride(*moved[site]) if before and before.noisy and site in moved else 0
                received = self._received[site]
                if suspect and before and _optimizer_explains(before, pair, received, stride):
                    pair = pairs[at] = _excused(pair)
                elif suspect and before and _digests_cannot_tell(before, pair):
                    pair = pairs[at] = pair.revised(status="unchecked", reason="near_limit")
                if suspect and pair.status != "different" and before and _is_bias(entry):
                    drift[site] = max(drift.get(site, 0.0), _largest_error(pair))
                recent = before.gradients[-LIMITS.noise_memory :] if before else []
                self._history[key] = _History(pair, recent, bool(before and before.noisy))
            elif suspect and entry.kind in ("input", "output"):
                # A bias that noise moved shifts its module's output, and whatever receives that.
                hashes = _hashes(pair)
                shift = inherited.get(hashes, drift.get(site, 0) if entry.kind == "output" else 0)
                if shift and (pair.status == "close" or _shift_explains(pair, shift)):
                    pair = pairs[at] = _excused(pair)
                    inherited[hashes] = shift
                    if entry.kind == "input":
                        self._received[site] = max(self._received[site], shift)
            if entry.kind == "parameter" and not entry.buffer:
                self._carried.add(pair)
            elif suspect and (earlier if entry.buffer else self._carried).explains(pair):
                pair = pairs[at] = _excused(pair)


def _excused(pair: Outcome) -> Outcome:
    return pair if pair.status == "close" else pair.revised(status="close", reason="noise")


def _hashes(pair: Outcome) -> tuple[str, str]:
    assert pair.reference and pair.reference.digest and pair.candidate and pair.candidate.digest
    return pair.reference.digest.hash, pair.candidate.digest.hash


def _is_bias(entry: Entry) -> bool:
    return not entry.buffer and max(entry.shape, default=1) == entry.size


def _is_noise(pair: Outcome, scale: float) -> bool:
    reference, candidate = pair.reference, pair.candidate
    assert reference and candidate
    # Only a bias is a plain sum of its module's output gradients. A weight's scale is its input's.
    if not (reference.digest and candidate.digest) or not _is_bias(reference):
        return False
    share = min(
        LIMITS.noise_roundings * unit_roundoff(precision_of(reference, candidate)),
        LIMITS.noise_share,
    )
    return max(reference.digest.norm, candidate.digest.norm) <= share * scale


def _largest_error(pair: Outcome) -> float:
    """Return the worst element's error or, from digests, the L2 error, which is no smaller."""
    found, digest = pair.finding, pair.entry.digest
    assert found is not None and digest is not None
    return found.max_abs if found.max_abs is not None else (found.rel_l2 or 0.0) * digest.norm


def _shift_explains(pair: Outcome, shift: float) -> bool:
    found, digest = pair.finding, pair.entry.digest
    assert found is not None and digest is not None
    limit = found.limit or 0.0
    if found.max_abs is not None:
        return found.max_abs <= shift + limit * digest.peak
    return _largest_error(pair) <= shift * math.sqrt(pair.entry.size) + limit * digest.norm


def _stride(old: Entry, new: Entry) -> float:
    """Estimate how far a step moved a typical element of a weight."""
    comparable = old.digest and new.digest and old.shape == new.shape and new.size
    return distance(old, new) / math.sqrt(new.size) if comparable else 0.0


def _optimizer_explains(before: _History, now: Outcome, received: float, stride: float) -> bool:
    """Whether gradients that agreed, or were noise, can have moved the weights this far apart."""
    assert now.finding is not None
    if now.finding.status == "close":
        return False
    if now.entry.buffer:
        return now.entry.name.endswith("running_mean") and _shift_explains(now, received)
    statuses = {pair.status for pair in (before.weights, *before.gradients)}
    if not before.gradients or "close" not in statuses or statuses - {"identical", "close"}:
        return False
    pairs = (before.weights, now, *before.gradients)
    entries = [side for pair in pairs for side in (pair.reference, pair.candidate) if side]
    if any(entry.shape != now.entry.shape or entry.dtype is None for entry in entries):
        return False
    if all(entry.full for entry in entries):
        return _within_adam_reach([_flat(entry) for entry in entries], now, before.noisy, stride)
    old_r, old_c, new_r, new_c = entries[:4]
    reach = 2 * distance(old_r, old_c) + 8 * distance(old_r, new_r)
    reach += stride * math.sqrt(now.entry.size)
    return before.noisy and distance(new_r, new_c) <= reach


def _digests_cannot_tell(before: _History, now: Outcome) -> bool:
    """Whether Adam may have done this, through some elements whose gradients are noise.

    Those are a few of a matrix's, and a third of a fused query, key and value bias's.
    """
    assert now.finding is not None
    old, statuses = before.weights, {pair.status for pair in before.gradients}
    if not now.finding.estimated or "close" not in statuses or statuses - {"identical", "close"}:
        return False
    if old.status == "different" or now.status == "close":
        return False
    step = _stride(old.entry, now.entry) * math.sqrt(now.entry.size)
    carried = _largest_error(old) if old.finding and old.entry.digest else 0.0
    return _largest_error(now) <= 2 * carried + step * (1 if _is_bias(now.entry) else 0.01)


def _flat(entry: Entry) -> Array:
    flat: Array = entry.source.view(entry).reshape(-1)
    return flat


def _within_adam_reach(arrays: list[Array], now: Outcome, noisy: bool, stride: float) -> bool:
    """Adam steps each element by about the same length, whatever its gradient's size. So an
    element may be off by that length times its gradient's own relative error, and no more."""
    assert now.finding is not None and now.entry.digest is not None
    starts = range(0, arrays[0].size, BLOCK)

    def blocks(start: int, count: int) -> list[Array]:
        return [exact_floats(array[start : start + BLOCK]) for array in arrays[:count]]

    for start in starts:
        old_r, old_c, new_r, new_c = blocks(start, 4)
        moves = (float(np.abs(new_r - old_r).max()), float(np.abs(new_c - old_c).max()))
        # The reference's stride counts, so a candidate that jumps cannot excuse itself.
        stride = max(stride, moves[0], min(moves[1], 8 * moves[0]))
    unexplained = worst = 0.0
    for start in starts:
        old_r, old_c, new_r, new_c, *gradients = blocks(start, len(arrays))
        doubt = np.full(old_r.shape, float(noisy))
        for r, c in zip(gradients[::2], gradients[1::2], strict=True):
            doubt = np.maximum(doubt, np.abs(c - r) / (np.abs(r) + np.abs(c) + 1e-300))
        reach = 2 * np.abs(old_c - old_r) + stride * np.minimum(2, 8 * doubt)
        rest = np.maximum(np.abs(new_c - new_r) - reach, 0)
        unexplained, worst = unexplained + float((rest**2).sum()), max(worst, float(rest.max()))
    limit, digest = now.finding.limit or 0.0, now.entry.digest
    return math.sqrt(unexplained) <= limit * digest.norm and worst <= limit * digest.peak
