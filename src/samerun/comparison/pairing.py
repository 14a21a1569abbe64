"""Lining up the entries of two runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from samerun.comparison.result import Finding
from samerun.store.entry import Entry
from samerun.store.globs import Globs
from samerun.store.run import Step

Identity = tuple[str, str | None, str, int]


class Match(NamedTuple):
    """What the two runs hold for one rank in one step."""

    rank: int
    reference: Step
    candidate: Step


class Pair(Struct, gc=False):
    """An entry of each run. `entry` is the reference's where there is one."""

    reference: Entry | None
    candidate: Entry | None
    entry: Entry
    position: int
    finding: Finding | None = None

    @property
    def status(self) -> str:
        """The finding's status, once the pair has been judged."""
        return self.finding.status if self.finding else "identical"


def identity(entry: Entry) -> Identity:
    """Return what identifies an entry within one rank's step."""
    return entry.kind, entry.model, entry.name, entry.call


def pair_step(reference: Step, candidate: Step, ignore: Globs) -> list[Pair]:
    """Pair two steps' entries, in the reference's order.

    An entry of the candidate alone follows the entry that came before it in the candidate.
    """
    ours = [entry for entry in reference.entries if entry.name not in ignore]
    theirs = {identity(entry): entry for entry in candidate.entries if entry.name not in ignore}
    in_order = list(theirs.values())
    pairs = [
        Pair(entry, theirs.pop(identity(entry), None), entry, entry.position) for entry in ours
    ]
    if not theirs:
        return pairs
    _pair_renamed_arguments(pairs, theirs)
    position_of = {id(pair.candidate): pair.position for pair in pairs}
    position = -1
    for entry in in_order:
        position = position_of.get(id(entry), position)
        if identity(entry) in theirs:
            pairs.append(Pair(None, entry, entry, position))
    pairs.sort(key=lambda pair: pair.position)
    return pairs


def _pair_renamed_arguments(pairs: list[Pair], left: dict[Identity, Entry]) -> None:
    """Pair `act.input.x` with `act.input.input`: a swapped module may name its arguments anew."""

    def site(entry: Entry) -> tuple[object, ...]:
        return entry.kind, entry.model, entry.module, entry.call

    ours, theirs = defaultdict(list), defaultdict(list)
    for pair in pairs:
        if pair.candidate is None and pair.entry.kind in ("input", "input_gradient"):
            ours[site(pair.entry)].append(pair)
    for entry in left.values():
        theirs[site(entry)].append(entry)
    for key, lonely in ours.items():
        if len(lonely) == len(theirs[key]):
            for pair, entry in zip(lonely, theirs[key], strict=True):
                if pair.entry.shape == entry.shape:
                    pair.candidate = left.pop(identity(entry))


class Blindness:
    """What one run did not observe in a step."""

    def __init__(self, step: Step) -> None:
        self._reasons = {(item.model, item.name): item.reason for item in step.unobserved}

    def skipped(self, entry: Entry) -> bool:
        """Whether the entry's module was never seen to run."""
        return self.reason(entry) in ("not_called", "compiled")

    def reason(self, entry: Entry) -> str | None:
        """Why the entry's module was not observed, if it was not."""
        return self._reasons.get((entry.model or "", entry.module or ""))

    def excuses(self, entry: Entry) -> bool:
        """Whether the other run's `entry` is absent here only because nobody looked.

        It must lie inside an observed call, whose own outputs are compared in any case.
        """
        reason = self._reasons.get((entry.model or "", entry.name))
        if reason == "inner_gradient" and entry.kind in ("gradient", "input_gradient"):
            return True
        return entry.caller is not None and (reason in ("none", "not_data") or self.skipped(entry))


def observed(pairs: list[Pair], reference: Step, candidate: Step) -> Iterator[Pair]:
    """Drop the judged pairs that may not sway the verdict, as one run could not see them."""
    ours, theirs = Blindness(reference), Blindness(candidate)
    in_use = {(p.entry.model, p.entry.name) for p in pairs if p.entry.kind == "parameter_gradient"}
    moved = {p.entry.model for p in pairs if p.entry.kind == "output" and p.finding}
    with_outputs = {p.entry.model for p in pairs if p.entry.kind == "output"}
    for pair in pairs:
        entry = pair.entry
        if pair.finding is None:
            yield pair
        elif entry.kind == "parameter":
            # A module that never ran may still lend its weights. Identical outputs show it did not.
            idle = all(
                blindness.reason(side) == "not_called"
                for blindness, side in ((ours, pair.reference), (theirs, pair.candidate))
                if side is not None
            )
            unmoved = (
                reference.whole
                and candidate.whole
                and entry.model in with_outputs
                and entry.model not in moved
            )
            if not (idle and unmoved and (entry.model, entry.name) not in in_use):
                yield pair
        elif pair.reference and pair.candidate:
            yield pair
        else:
            having, lacking = (ours, theirs) if pair.reference else (theirs, ours)
            # Compiled code gives zeros to an unused weight, where eager code gives it no gradient.
            unused = having.reason(entry) == "compiled" and _is_zero_gradient(entry)
            if not (unused or lacking.excuses(entry)):
                yield pair


def _is_zero_gradient(entry: Entry) -> bool:
    digest = entry.digest
    return entry.kind == "parameter_gradient" and bool(
        digest and not digest.peak and not digest.nonfinite
    )
