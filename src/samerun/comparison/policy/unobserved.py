"""Differences that exist only because one run could not see a part of its model."""

from collections.abc import Iterator

from samerun.comparison.policy.outcome import Outcome
from samerun.core.entry import Entry
from samerun.core.run import Step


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
        return entry.caller is not None and (reason in ("none", "not_data") or self.skipped(entry))


def observed(pairs: list[Outcome], reference: Step, candidate: Step) -> Iterator[Outcome]:
    """Drop the judged pairs that may not sway the verdict, as one run could not see them."""
    ours, theirs = BlindSpots(reference), BlindSpots(candidate)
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
