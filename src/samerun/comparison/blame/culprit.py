"""Finding the module where a difference starts, and its cause."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from samerun.comparison.blame.hints import shuffled_axis
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.policy.updates import other_settings
from samerun.comparison.result import DIFFERENCES, STATUSES, Cause, Culprit, CulpritReason
from samerun.core.entry import LATER_WEIGHT_KINDS, TRAINING_KINDS, WEIGHT_VALUE_KINDS, Entry

_OPTIMIZER_REASONS: dict[str, CulpritReason] = {
    "settings": "settings",
    "optimizer_gradient": "gradient",
    "skipped": "gradient",
    "optimizer_state": "state",
    "update": "rule",
}
_LARGEST = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4e38}


@dataclass
class Lead:
    """The entry that a report leads with, and how many entries of each status come before it."""

    pair: Outcome
    before: dict[str, int]
    culprit: Culprit | None


@dataclass
class _Suspect:
    pair: Outcome
    step: list[Outcome]
    before: dict[str, int]
    seen_before: bool = False
    """For a weight: it has been compared before, or training has begun."""


class Blame:
    """Reads outcomes in execution order.

    Each has been judged by what it adds, so the culprit is the first that differs. Missing and
    extra calls count only if no number differs.
    """

    def __init__(self, replayed: bool, trained: bool, knows_optimizers: bool) -> None:
        self._replayed, self._trained, self._knows_optimizers = replayed, trained, knows_optimizers
        self.faults: dict[tuple[str, str], Culprit] = {}
        """In a replay, where each module stands alone: every module that differs."""
        self.counts: Counter[str] = Counter(dict.fromkeys(STATUSES, 0))
        self.training: Counter[str] = Counter()
        """Entries of `Run.training` that agree, which `counts` leaves out."""
        self._origin: _Suspect | None = None
        self._structure: _Suspect | None = None
        self._padded: _Suspect | None = None
        self._first: _Suspect | None = None
        self._doubts: dict[object, _Suspect] = {}
        self._seen: set[tuple[str | None, str]] = set()

    def read(self, pairs: list[Outcome]) -> None:
        """Take in one step."""
        for pair in pairs:
            entry = pair.entry
            if self._origin is None:
                if pair.finding is not None and pair.finding.status != "close":
                    self._weigh(pair, pairs)
                if entry.kind in WEIGHT_VALUE_KINDS:
                    self._seen.add((entry.model, entry.name))
                elif entry.kind in ("parameter_gradient", "loss"):
                    self._trained = True
            alone = (
                self._replayed and pair.status == "different" and entry.kind not in TRAINING_KINDS
            )
            if alone and (fault := self._culprit(_Suspect(pair, pairs, {}))):
                self.faults.setdefault((fault.model, fault.module), fault)
            if pair.status in ("identical", "close") and entry.kind in TRAINING_KINDS:
                self.training[pair.status] += 1
            else:
                self.counts[pair.status] += 1

    def lead(self) -> Lead | None:
        """Return the culprit's entry or, without a culprit, the first difference."""
        numeric = self._origin or self._padded
        suspect = numeric or self._structure
        # A logged number that differs is a number too, and structure must not stand in for it.
        if suspect is None or (numeric is None and self.counts["different"]):
            return Lead(self._first.pair, self._first.before, None) if self._first else None
        return Lead(suspect.pair, suspect.before, self._culprit(suspect))

    def _weigh(self, pair: Outcome, step: list[Outcome]) -> None:
        entry, found = pair.entry, pair.finding
        assert found is not None
        site = entry.rank, entry.kind, entry.model, entry.name
        doubtful = found.reason == "near_limit" and found.excess and len(self._doubts) < 16
        if found.status not in DIFFERENCES and not doubtful:
            return
        # Any model's gradients count: an average or a target network has none of its own.
        known = (entry.model, entry.name) in self._seen
        moved = (known and entry.buffer) or (
            self._trained and (known or entry.kind in LATER_WEIGHT_KINDS)
        )
        suspect = _Suspect(pair, step, dict(self.counts), moved)
        if doubtful:
            self._doubts.setdefault(site, suspect)
            return
        self._first = self._first or suspect
        if entry.kind == "value" or found.reason == "no_step":
            return
        if entry.kind == "loss":  # a weight that no model holds shows only at its optimizer
            lone = (
                p for p in step if p.entry.kind == "optimizer_weight" and p.status == "different"
            )
            first = next((p for p in lone if (p.entry.model, p.entry.name) not in self._seen), None)
            suspect = _Suspect(first, step, suspect.before) if first else suspect
        if found.reason == "padding":  # it must not hide a fault at the real positions
            self._padded = self._padded or suspect
        elif found.status == "different" or entry.kind in TRAINING_KINDS:
            # A fault that was first too small to be sure of started there.
            self._origin = self._doubts.get(site, suspect)
        else:
            self._structure = self._structure or suspect

    def _culprit(self, suspect: _Suspect) -> Culprit | None:
        pair = suspect.pair
        entry, found = pair.entry, pair.finding
        assert found is not None
        ranks = [p for p in suspect.step if p.entry.rank == entry.rank]
        model = entry.model or _trained_model(ranks, pair)
        if model is None or entry.kind == "value":
            return None
        own = [p for p in ranks if p.entry.model == model]
        module, cause, reason = self._locate(suspect, own)
        inputs = [p for p in own if p.entry.kind == "input" and p.entry.module == module]
        if entry.kind == "output":
            inputs = [p for p in inputs if p.entry.call == entry.call]
        weights = [p for p in own if p.entry.kind == "parameter" and p.entry.module == module]
        r, c = (side and side.random for side in (pair.reference, pair.candidate))
        if optimised := _optimiser_error(pair):
            module, reason = "", "compiler"
        elif cause == "forward" and _overflows(pair, inputs):
            reason = "overflow"
        elif cause == "forward" and r and c and r != c:
            reason = "random"
        elif cause == "parameter" and reason is None and shuffled_axis(pair) is not None:
            reason = "permuted"
        types = {p.entry.module: p.entry.module_type for p in own}
        # An update shows in the step after the one that made it.
        step = entry.step + (cause == "update" and entry.kind != "parameter")
        return Culprit(
            step, entry.rank, model, module, cause, types.get(module), found, _worst(inputs),
            _worst(weights), reason, (bool(r), bool(c)), candidate_module=_other_name(pair, module),
            optimiser_error=optimised,
        )  # fmt: skip

    def _locate(
        self, suspect: _Suspect, own: list[Outcome]
    ) -> tuple[str, Cause, CulpritReason | None]:
        pair = suspect.pair
        entry, module = pair.entry, pair.entry.module or ""
        kind, found = entry.kind, pair.finding
        same = [p for p in own if p.entry.name == entry.name]
        kinds = {p.entry.kind for p in same}
        if (
            kind == "optimizer_gradient"
            and "parameter_gradient" not in kinds
            and not _is_scaled(pair)
        ):
            return module, "backward", None
        if kind in _OPTIMIZER_REASONS:
            return module, "update", _optimizer_reason(kind, same)
        if kind == "parameter" or kind in LATER_WEIGHT_KINDS:
            if found and found.reason == "tie":
                return module, "parameter", "tie"
            if kind == "parameter" and pair.status in ("missing", "extra"):
                return module, "structure", None
            # An optimizer's first look at a weight shows how it started.
            started = (
                kind == "optimizer_weight"
                and "parameter" not in kinds
                and not (entry.step or entry.call)
            )
            if started or not suspect.seen_before:
                return module, "parameter", None
            return module, "update", "outside" if self._knows_optimizers else None
        if pair.status in ("missing", "extra"):
            return module, "structure", None
        if kind == "recomputed":
            return module, "backward", "recompute"
        if kind == "loss" or (kind == "gradient" and entry.caller is None):
            return module, "backward", "loss"
        if kind == "input" and entry.caller is None:
            return module, "input", None
        if kind in ("input", "gradient"):
            module = entry.caller or ""  # the code between two children is their parent's
        elif kind == "parameter_gradient":
            module = _nearest_observed(module, own)
        return module, "forward" if kind in ("input", "output") else "backward", None


def _other_name(pair: Outcome, module: str) -> str | None:
    """Return the candidate's module whose code made its side of the pair."""
    r, c = pair.reference, pair.candidate
    if r is None or c is None or (r.kind, r.module, r.caller) == (c.kind, c.module, c.caller):
        return module
    if c.kind in ("input", "gradient"):
        return c.module if c.caller is None else c.caller
    return c.module


def _trained_model(pairs: list[Outcome], pair: Outcome) -> str | None:
    """Return the model behind a loss: the first whose weights it gives gradients."""
    weights = (p.entry for p in pairs if p.position > pair.position)
    later = (e.model for e in weights if e.kind in ("parameter_gradient", "optimizer_gradient"))
    return next(later, None) or next((p.entry.model for p in pairs if p.entry.model), None)


def _optimizer_reason(kind: str, same: list[Outcome]) -> CulpritReason:
    """A change that differs is the rule's, unless its inputs differ in what only one run has."""
    for pair in same if kind == "update" else ():
        r, c = pair.reference, pair.candidate
        if r and c and r.kind == "settings" and other_settings(r, c):
            return "settings"
        if r and c and r.kind == "optimizer_state" and r.labels[1:] != c.labels[1:]:
            return "state"
    return _OPTIMIZER_REASONS[kind]


def _is_scaled(pair: Outcome) -> bool:
    """Where backward's own result was not seen, a constant factor points at clipping."""
    return bool(
        pair.finding and (pair.finding.scale is not None or pair.finding.reason == "constant")
    )


def _optimiser_error(pair: Outcome) -> float | None:
    """Return the error that a graph optimiser gave an output, if that is most of its difference."""
    error = max(side.compiler_error or 0.0 for side in (pair.reference, pair.candidate) if side)
    return error if pair.finding and 2 * error > (pair.finding.rel_l2 or 1.0) else None


def _overflows(pair: Outcome, inputs: list[Outcome]) -> bool:
    """Whether one run's finite inputs gave a result beyond its dtype's range."""
    found, sides = pair.finding, (pair.reference, pair.candidate)
    if not (found and found.reason == "nonfinite" and sides[0] and sides[1]):
        return False
    for own, value in enumerate(side and side.value for side in (found.reference, found.candidate)):
        given: list[Entry | None] = [
            (p.reference, p.candidate)[own] for p in inputs if p is not pair
        ]
        entry, other = sides[own], sides[1 - own]
        if not (
            entry
            and other
            and entry.digest
            and other.digest
            and entry.digest.nonfinite > other.digest.nonfinite
        ):
            continue
        if not any(e and e.digest and e.digest.nonfinite and e.digest.peak for e in given):
            largest = _LARGEST.get(entry.computed_in or entry.dtype or "", math.inf)
            return (
                value in (math.inf, -math.inf)
                or other.digest.peak > largest / 2
                or (largest < 1e5 and other.dtype != entry.dtype)
            )
    return False


def _nearest_observed(module: str, pairs: list[Outcome]) -> str:
    """A gradient inside compiled or fused code can be traced only to that code's boundary."""
    called = {pair.entry.module for pair in pairs if pair.entry.kind == "output"}
    path = module
    while path and path not in called:
        path = path.rpartition(".")[0]
    return path if path in called else module


def _worst(pairs: list[Outcome]) -> str | None:
    return max((pair.status for pair in pairs), key=STATUSES.index, default=None)
