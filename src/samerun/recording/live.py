"""Comparing a run with its reference while it runs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from samerun.adapters.ranks import Job
from samerun.comparison.align.entries import identity
from samerun.comparison.align.rename import RenamedRun, Renames, is_alignment, read_renames
from samerun.comparison.align.steps import StepPairing
from samerun.comparison.compare import compare_steps, open_noise_runs, refuse_dithered
from samerun.comparison.measure.pair import measure
from samerun.comparison.pipeline import Pipeline
from samerun.comparison.policy.decide import decide
from samerun.comparison.policy.limits import Tolerance
from samerun.comparison.policy.unobserved import BlindSpots
from samerun.comparison.result import Comparison, Mismatch
from samerun.core.dtypes import Array
from samerun.core.entry import GRADIENT_KINDS, TRAINING_KINDS, Entry
from samerun.core.errors import UsageError, warn
from samerun.core.globs import Globs
from samerun.core.run import Step
from samerun.recording.reference import Counterpart
from samerun.storage.in_memory import with_array
from samerun.storage.opening import RunLike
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
        noise: RunLike | Iterable[RunLike] = (),
        rename: Renames | None = None,
    ) -> None:
        if path.resolve() in (reference.resolve(), *reference.resolve().parents):
            raise UsageError(f"{path} cannot be both the reference and the new run")
        self._rule, self._ignore = Tolerance(exact, rtol, atol), Globs(ignore)
        self._reference, self._path = Counterpart(reference, job), path.absolute()
        self._rename = read_renames(rename)
        if is_alignment(self._rename):
            raise UsageError("an alignment needs whole runs: record this one, and then diff them")
        self._renamed = RenamedRun(self._reference, self._rename).entry
        refuse_dithered([self._reference])
        reruns = open_noise_runs(self._reference.run, noise, self._rule, self._ignore)
        self._noise = [Counterpart(run.path, job) for run in reruns]
        self._rank, self._alone = job.rank, job.world_size == 1
        self._pipeline: Pipeline | None = None
        self._inexact = False
        self._followed = 0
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
        entry = entry if array is None else with_array(entry, array)
        entry = self._renamed(entry) if self._rename else entry
        reference = self._waiting.pop(identity(entry), None)
        if reference is None:
            self._unexpected.add(identity(entry))
            return False
        skip = entry.name in self._ignore or identity(entry)[:3] in self._excused
        if skip or self.mismatch or self._blind_spots.reason(reference) == "not_called":
            return False
        measured = measure(reference, entry, self._rule.bounds)
        found = decide(reference, entry, measured, self._rule)
        # Beside rounding, a gradient or an update can be judged only once its step is whole.
        waits = entry.kind in TRAINING_KINDS or (self._inexact and entry.kind in GRADIENT_KINDS)
        self._inexact |= found is not None
        if found is None or found.status != "different" or waits:
            return False
        self._excused.add(identity(entry)[:3])  # unless `confirm` raises, it is noise
        return True

    def end_step(self, step: int) -> None:
        """Judge a finished step, unless it and all before it match bit for bit."""
        if step != self._step:
            self._load(step)
        lonely = {*self._waiting, *self._unexpected}
        # Those of compiled code, say, are absent in every step, and need checking only once.
        if (
            self.mismatch
            or self._reference.flat
            or (lonely <= self._harmless and not self._inexact)
        ):
            return
        self._harmless |= lonely
        pairing = StepPairing(self._reference, self._so_far(), self._rename)
        self._pipeline = self._pipeline or Pipeline(
            pairing, self._rule, self._ignore, False, self._noise
        )
        # The step before holds the weights that this one's changes are measured from.
        for number in range(max(self._followed, step - 1), step + 1):
            for matches in pairing.stretches(number) if number in pairing.steps else ():
                aligned = [pairing.align(match, self._ignore) for match in matches]
                self._pipeline.add(number, aligned, {}, lambda _: None)
        self._followed = step + 1
        if self._pipeline.differs:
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

    def _so_far(self) -> RunFolder:
        candidate = RunFolder(self._path, only=self._rank)
        candidate.cut_short = {self._rank: "it was stopped at the first difference"}
        return candidate

    def _compare(self, steps: range | None) -> Comparison:
        pairing = StepPairing(self._reference, self._so_far(), self._rename)
        if steps is None and self._alone and self._reference.run.world_size == 1:
            pairing = StepPairing(self._reference.run, self._path, self._rename)  # with children
        elif steps is None:
            pairing = StepPairing(
                self._reference, RunFolder(self._path, only=self._rank), self._rename
            )
        return compare_steps(pairing, self._rule, self._ignore, steps=steps, noise=self._noise)

    def _raise_if_different(self, comparison: Comparison) -> None:
        if comparison.verdict == "different":
            self.mismatch = Mismatch(comparison)
            raise self.mismatch
