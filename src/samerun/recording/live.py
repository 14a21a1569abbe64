"""Comparing a run with its reference while it runs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from samerun.adapters.ranks import Job
from samerun.comparison.align.entries import identity
from samerun.comparison.align.steps import StepPairing
from samerun.comparison.compare import compare_steps
from samerun.comparison.measure.pair import measure
from samerun.comparison.policy.decide import decide
from samerun.comparison.policy.limits import Tolerance
from samerun.comparison.policy.unobserved import BlindSpots
from samerun.comparison.result import Comparison, Mismatch
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import UsageError, warn
from samerun.core.globs import Globs
from samerun.core.run import Step
from samerun.recording.reference import Counterpart
from samerun.storage.in_memory import with_array
from samerun.storage.run_folder import RunFolder


class LiveCheck:
    """Screens each entry as it arrives. The ordinary comparison then decides, from the files, so
    that a live check and a later diff cannot disagree."""

    def __init__(
        self,
        reference: Path,
        path: Path,
        job: Job,
        *,
        exact: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        ignore: Iterable[str] | str = (),
    ) -> None:
        if path.resolve() in (reference.resolve(), *reference.resolve().parents):
            raise UsageError(f"{path} cannot be both the reference and the new run")
        self._rule, self._ignore = Tolerance(exact, rtol, atol), Globs(ignore)
        self._reference, self._path = Counterpart(reference, job), path.absolute()
        self._rank = job.rank
        self.mismatch: Mismatch | None = None
        self._excused: set[tuple[str, str | None, str]] = set()
        self._harmless: set[object] = set()
        self._load(0)

    def _load(self, step: int) -> None:
        known = self._reference.has_step(self._rank, step)
        contents = self._reference.read_step(self._rank, step) if known else Step()
        self._step, self._blind_spots = step, BlindSpots(contents)
        self._waiting = {identity(entry): entry for entry in contents.entries}
        self._unexpected: set[object] = set()

    def differs(self, step: int, entry: Entry, array: Array | None) -> bool:
        """Whether an entry looks like the first difference."""
        if step != self._step:
            self._load(step)
        reference = self._waiting.pop(identity(entry), None)
        if reference is None:
            self._unexpected.add(identity(entry))
            return False
        skip = entry.name in self._ignore or identity(entry)[:3] in self._excused
        if skip or self.mismatch or self._blind_spots.reason(reference) == "not_called":
            return False
        candidate = entry if array is None else with_array(entry, array)
        measured = measure(reference, candidate, self._rule.bounds)
        found = decide(reference, candidate, measured, self._rule)
        if found is None or found.status != "different":
            return False
        self._excused.add(identity(entry)[:3])  # unless `confirm` raises, it is noise
        return True

    def end_step(self, step: int) -> None:
        """Check for entries that are on one side only."""
        if step != self._step:
            self._load(step)
        lonely = {*self._waiting, *self._unexpected}
        # Those of compiled code, say, are absent in every step, and need checking only once.
        if not self.mismatch and not self._reference.flat and not lonely <= self._harmless:
            self._harmless |= lonely
            self.confirm(step)

    def confirm(self, step: int) -> None:
        """Raise `Mismatch` if what is on disk, up to `step`, differs."""
        self._raise_if_different(self._compare(range(step + 1)))

    def conclude(self) -> Comparison:
        """Compare the finished runs whole."""
        comparison = self._compare(None)
        self._raise_if_different(comparison)
        if comparison.verdict == "inconclusive":
            warn(f"the check against {self._reference.path} is inconclusive: see samerun diff")
        return comparison

    def _compare(self, steps: range | None) -> Comparison:
        candidate = RunFolder(self._path, only=self._rank)
        if steps is not None:
            candidate.cut_short = {self._rank: "it was stopped at the first difference"}
        return compare_steps(
            StepPairing(self._reference, candidate), self._rule, self._ignore, steps=steps
        )

    def _raise_if_different(self, comparison: Comparison) -> None:
        if comparison.verdict == "different":
            self.mismatch = Mismatch(comparison)
            raise self.mismatch
