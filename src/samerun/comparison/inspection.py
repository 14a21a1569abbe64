"""Going back to the runs of a comparison, for what its findings do not hold."""

import math
from collections import defaultdict
from collections.abc import Iterator

from samerun.comparison.align.choice import pairing_for
from samerun.comparison.align.entries import identity
from samerun.comparison.align.steps import Replicas, StepPairing
from samerun.comparison.measure.pair import is_identical
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import Comparison, Finding, Side
from samerun.core.entry import TRAINING_KINDS, Entry
from samerun.core.errors import SamerunError
from samerun.core.globs import Globs


class Inspection:
    """Gives a step's findings with their entries, and the identical entries between them.

    The runs may be gone or changed by now, or may have been values in memory. Then it gives the
    findings alone, and `intact` turns false.
    """

    def __init__(self, comparison: Comparison) -> None:
        self._ignore = Globs(comparison.ignore)
        self.findings: dict[int, list[Finding]] = defaultdict(list)
        for found in comparison.findings:
            self.findings[found.step].append(found)
        self._pairing: StepPairing | None
        try:
            self._pairing = (
                Replicas(comparison.reference)
                if comparison.across_ranks
                else pairing_for(
                    comparison.reference,
                    comparison.candidate,
                    comparison.rename,
                    comparison.gathered,
                    comparison.alignment is not None,
                )
            )
        except (SamerunError, OSError):
            self._pairing = None
        self.intact = self._pairing is not None
        self.steps = sorted({*self.findings, *(_shared(self._pairing) if self._pairing else ())})
        self._last = comparison.findings[-1] if comparison.stopped else None
        if self._last is not None:
            self.steps = [step for step in self.steps if step <= self._last.step]

    def pairs(self, step: int) -> list[Outcome]:
        """Return a step's pairs, in execution order for each rank."""
        findings = self.findings.get(step, [])
        try:
            pairs = list(self._reread(step, findings))
        except (SamerunError, OSError):
            pairs = []
        if sum(pair.finding is not None for pair in pairs) == len(findings):
            return self._compared(pairs)
        self.intact = False
        return [Outcome(None, None, _stand_in(found), n, found) for n, found in enumerate(findings)]

    def _compared(self, pairs: list[Outcome]) -> list[Outcome]:
        """Drop what follows the place where the comparison stopped: nobody looked at it."""
        last = next((p for p in pairs if self._last and p.finding is self._last), None)
        if last is None:
            return pairs
        end = last.position, last.entry.rank
        return [pair for pair in pairs if pair.finding or (pair.position, pair.entry.rank) < end]

    def _reread(self, step: int, findings: list[Finding]) -> Iterator[Outcome]:
        known: dict[object, Finding] = {
            (f.rank, f.kind, f.model, f.name, f.call): f for f in findings
        }
        if self._pairing is None or step not in self._pairing.steps:
            return
        for match in self._pairing.read(step):
            for aligned in self._pairing.align(match, self._ignore).pairs:
                r, c, entry = aligned.reference, aligned.candidate, aligned.entry
                found = known.get((entry.rank, *identity(entry)))
                if aligned.ignored or (found is None and entry.kind in TRAINING_KINDS):
                    continue
                pair = Outcome(r, c, entry, aligned.position, found)
                if pair.finding and not _still_shows(pair, pair.finding):
                    return
                if pair.finding or (
                    r and c and (is_identical(r, c) or not (r.digest and c.digest))
                ):
                    yield pair


def _shared(pairing: StepPairing) -> set[int]:
    """A step of one run alone has findings, unless a live check ended before it came."""
    ours, theirs = ({s for steps in run.steps.values() for s in steps} for run in pairing.runs)
    return ours & theirs & set(pairing.steps)


def _still_shows(pair: Outcome, found: Finding) -> bool:
    """Whether the entries have the shapes that the finding names, and room for its values."""
    sides = (pair.reference, found.reference), (pair.candidate, found.candidate)
    # JSON's numbers were converted before they were judged.
    return any(entry and entry.untyped for entry, _ in sides) or all(_fits(*side) for side in sides)


def _fits(entry: Entry | None, side: Side | None) -> bool:
    if entry is None or side is None:
        return entry is None and side is None
    if entry.kind in ("settings", "optimizer_state"):
        return True
    digest, value = entry.digest, side.value
    if digest and isinstance(value, float) and math.isfinite(value):
        return digest.low <= value <= digest.high and entry.shape == side.shape
    return (entry.dtype, entry.shape) == (side.dtype, side.shape)


def _stand_in(found: Finding) -> Entry:
    return Entry(
        kind=found.kind, name=found.name, model=found.model, call=found.call, step=found.step,
        rank=found.rank, module=found.module,
    )  # fmt: skip
