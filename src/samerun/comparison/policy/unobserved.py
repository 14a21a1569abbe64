"""Differences that exist only because one run could not see a part of its model."""

from collections.abc import Iterator

from samerun.comparison.policy.outcome import Outcome
from samerun.core.entry import TRAINING_KINDS, WEIGHT_KINDS, Entry
from samerun.core.run import Step
from samerun.core.text import plain


class BlindSpots:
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
        if self._reasons.get((entry.model or "", "")) == "compiled":  # inside a compiled function
            return True
        return entry.caller is not None and (reason in ("none", "not_data") or self.skipped(entry))


def observed(
    pairs: list[Outcome], reference: Step, candidate: Step, left_out: dict[str, None]
) -> list[Outcome]:
    """Drop the outcomes that may not sway the verdict, as one run could not see them. Say in
    `left_out` what goes unchecked by that."""
    if not any(pair.finding for pair in pairs):
        return pairs
    results = [p for p in pairs if p.finding and p.entry.kind == "output" and not p.entry.caller]
    pairs = list(_in_both_recordings(pairs, left_out))
    if not (reference.unobserved or candidate.unobserved):
        return pairs
    kept = list(_seen_by_both(pairs, reference, candidate))
    ends = ("output", "value", "loss", "parameter_gradient", "update")
    if results and not any(p.entry.kind in ends for p in kept):  # weights alone are no pass
        kept.append(results[-1].revised(status="unchecked", reason="gap"))
    return kept


def _in_both_recordings(pairs: list[Outcome], left_out: dict[str, None]) -> Iterator[Outcome]:
    """A method's result, or an object such as a cache, may exist in one program only."""

    def place(entry: Entry) -> object:
        method = entry.name.removeprefix(entry.module or "").lstrip(".").partition(".")[0]
        return entry.kind, entry.model, entry.module, entry.holder or method

    shared = {place(p.entry) for p in pairs if p.entry.extended and p.reference and p.candidate}
    for pair in pairs:
        entry = pair.entry
        alone = (
            entry.extended
            and not (pair.reference and pair.candidate)
            and entry.kind not in WEIGHT_KINDS
        )
        inner = entry.holder is not None and entry.caller is not None
        if alone and (inner or place(entry) not in shared) and pair.status != "unchecked":
            side = "reference" if pair.reference else "candidate"
            what = f"a {entry.holder}" if entry.holder else f"a direct call of {entry.module_type}"
            left_out[f"Values of {plain(what)}, which only the {side} has."] = None
        else:
            yield pair


def _seen_by_both(pairs: list[Outcome], reference: Step, candidate: Step) -> Iterator[Outcome]:
    ours, theirs = BlindSpots(reference), BlindSpots(candidate)
    in_use = {(p.entry.model, p.entry.name) for p in pairs if p.entry.kind == "parameter_gradient"}
    moved = {p.entry.model for p in pairs if p.entry.kind == "output" and p.finding}
    with_outputs = {p.entry.model for p in pairs if p.entry.kind == "output"}
    weighed = {
        p.entry.model for p in pairs if p.entry.kind == "parameter" and p.reference and p.candidate
    }
    for pair in pairs:
        entry = pair.entry
        if pair.finding is None:
            yield pair
        elif entry.kind == "parameter":
            # A module that never ran may still lend its weights. Identical outputs show it did not.
            idle = all(
                blind_spots.reason(side) == "not_called"
                for blind_spots, side in ((ours, pair.reference), (theirs, pair.candidate))
                if side is not None
            )
            unmoved = (
                reference.whole
                and candidate.whole
                and entry.model in with_outputs
                and entry.model not in moved
            )
            lacking = theirs if pair.reference else ours
            unseen = (
                not (pair.reference and pair.candidate)
                and lacking.reason(entry) == "compiled"
                and entry.model not in weighed
            )
            if not (unseen or (idle and unmoved and (entry.model, entry.name) not in in_use)):
                yield pair
        elif (pair.reference and pair.candidate) or entry.kind in TRAINING_KINDS:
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
