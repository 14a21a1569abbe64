"""Finding the module where a difference starts, and its cause."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from samerun.comparison.policy.limits import LIMITS, default_limit, precision_of, unit_roundoff
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import STATUSES, Cause, Culprit, Finding
from samerun.core.precision import mantissa_bits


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
    updated: bool
    jump: float = 0.0


class Blame:
    """Reads judged pairs in execution order.

    The culprit is the first entry of a watched model that differs, unless the error made a larger
    jump earlier, below the tolerance. Missing and extra entries count only if no number differs.
    """

    def __init__(self, replayed: bool = False, trained: bool = False) -> None:
        self._replayed = replayed
        self.faults: dict[tuple[str, str], Culprit] = {}
        """In a replay, where each module stands alone: every module that differs."""
        self.counts: Counter[str] = Counter(dict.fromkeys(STATUSES, 0))
        self._level = 0.0
        self._noisy = False
        self._onset: _Suspect | None = None
        self._steepest: _Suspect | None = None
        self._origin: _Suspect | None = None
        self._structure: _Suspect | None = None
        self._padded: _Suspect | None = None
        self._first: _Suspect | None = None
        self._seen: set[tuple[str | None, str]] = set()
        self._trained = trained

    def read(self, pairs: list[Outcome]) -> None:
        """Take in one step."""
        for pair in pairs:
            if pair.finding is not None and self._origin is None:
                self._weigh(pair, pair.finding, pairs)
            if self._replayed and pair.status == "different" and pair.entry.model is not None:
                fault = _culprit(_Suspect(pair, pairs, {}, False))
                self.faults.setdefault((fault.model, fault.module), fault)
            self.counts[pair.status] += 1
        for pair in pairs if self._origin is None else ():
            entry = pair.entry
            if entry.kind == "parameter":
                self._seen.add((entry.model, entry.name))
            elif entry.kind == "parameter_gradient":
                self._trained = True

    def lead(self) -> Lead | None:
        """Return the culprit's entry or, without a culprit, the first difference."""
        numeric = self._origin or self._padded
        suspect = numeric or self._structure
        # A logged number that differs is a number too, and structure must not stand in for it.
        if suspect is None or (numeric is None and self.counts["different"]):
            return Lead(self._first.pair, self._first.before, None) if self._first else None
        return Lead(suspect.pair, suspect.before, _culprit(suspect))

    def _weigh(self, pair: Outcome, found: Finding, step: list[Outcome]) -> None:
        entry = pair.entry

        def suspect(jump: float = 0.0) -> _Suspect:
            # Any model's gradients count: an average or a target network has none of its own.
            moves = entry.buffer or self._trained
            updated = moves and (entry.model, entry.name) in self._seen
            return _Suspect(pair, step, dict(self.counts), updated, jump)

        if self._first is None and found.status in ("different", "missing", "extra"):
            self._first = suspect()
        if found.reason == "noise" and entry.kind == "parameter":
            # What follows such a weight may rise to the limit without any fault.
            self._noisy, self._level = True, max(self._level, found.limit or 0.0)
        if entry.model is None or found.reason in ("noise", "gap", "cut_short", "no_step"):
            return
        if found.reason == "padding":  # it must not hide a fault at the real positions
            self._padded = self._padded or suspect()
            return
        if pair.reference is None or pair.candidate is None:
            self._structure = self._structure or suspect()
            return
        precision = precision_of(pair.reference, pair.candidate)
        rounding = unit_roundoff(precision)
        error = found.rel_l2 if found.rel_l2 is not None else math.inf
        # One wrong element hardly moves the L2 error, and rounding gives it a few times that.
        error = max(error, (found.rel_max or 0.0) / 4)
        jump = error / max(self._level, rounding) if precision else math.inf
        self._level = max(self._level, error)
        if self._onset is None and error and pair.reference.dtype == pair.candidate.dtype:
            self._onset = suspect()
        if self._steepest is None or jump > self._steepest.jump:
            self._steepest = suspect(jump)
        if found.status == "different":
            decisive = math.sqrt(default_limit(precision, "output") / rounding)
            if self._replayed:
                self._origin = suspect()
            elif found.limit is None:  # the user's own rule says what counts
                self._origin = self._steepest if self._steepest.jump >= decisive else suspect()
            elif self._steepest.jump >= decisive or self._onset is None or _mixed(self._onset):
                self._origin = self._steepest
            elif self._noisy and jump >= LIMITS.abrupt:
                self._origin = suspect()
            else:  # it grew smoothly from the first bit that differed
                self._origin = self._onset


def _mixed(suspect: _Suspect) -> bool:
    """Whether the runs compute in different dtypes here, so that they part at once anyway."""
    reference, candidate = suspect.pair.reference, suspect.pair.candidate
    return bool(reference and candidate and reference.precision != candidate.precision)


def _culprit(suspect: _Suspect) -> Culprit:
    entry, found = suspect.pair.entry, suspect.pair.finding
    assert found is not None and entry.model is not None and entry.module is not None
    own = [p for p in suspect.step if (p.entry.rank, p.entry.model) == (entry.rank, entry.model)]
    types = {p.entry.module: p.entry.module_type for p in own}
    module = entry.module
    cause: Cause
    if found.status in ("missing", "extra"):
        cause = "structure"
    elif entry.kind == "parameter":
        cause = "update" if suspect.updated else "parameter"
    elif entry.kind == "input" and entry.caller is None:
        parent = _bypassed_parent(suspect.pair, own)
        cause, module = ("input", module) if parent is None else ("forward", parent)
    else:
        cause = "forward" if entry.kind in ("input", "output") else "backward"
        if entry.kind in ("input", "gradient") and entry.caller is not None:
            module = entry.caller  # the code between two children is their parent's
        elif entry.kind == "parameter_gradient":
            module = _nearest_observed(module, own)
    inputs = [p for p in own if p.entry.kind == "input" and p.entry.module == module]
    if entry.kind == "output":
        inputs = [pair for pair in inputs if pair.entry.call == entry.call]
    weights = [p for p in own if p.entry.kind == "parameter" and p.entry.module == module]
    return Culprit(
        entry.step, entry.rank, entry.model, module, cause, types.get(module), found,
        _worst(inputs), _worst(weights),
    )  # fmt: skip


def _bypassed_parent(pair: Outcome, pairs: list[Outcome]) -> str | None:
    """Return the module whose code made this input, if its own call went unseen, as in
    `model.forward(x)`. What its first child gets, and ids and masks, are taken for data."""
    entry = pair.entry
    if not entry.module or not entry.shape or mantissa_bits(entry.dtype) is None:
        return None
    earlier = (p.entry for p in takewhile(lambda p: p is not pair, pairs))
    called = [e.module or "" for e in earlier if e.kind == "output" and e.caller is None]
    if not called or not called[-1] or entry.module == called[0]:
        return None
    parents = (path.split(".")[:-1] for path in (called[-1], entry.module))
    shared = takewhile(lambda parts: parts[0] == parts[1], zip(*parents, strict=False))
    return ".".join(part for part, _ in shared)


def _nearest_observed(module: str, pairs: list[Outcome]) -> str:
    """A gradient inside compiled or fused code can be traced only to that code's boundary."""
    called = {pair.entry.module for pair in pairs if pair.entry.kind == "output"}
    path = module
    while path and path not in called:
        path = path.rpartition(".")[0]
    return path if path in called else module


def _worst(pairs: list[Outcome]) -> str | None:
    return max((pair.status for pair in pairs), key=STATUSES.index, default=None)
