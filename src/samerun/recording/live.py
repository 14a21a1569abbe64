"""Comparing a run with its reference while it runs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from samerun.comparison.compare import compare_lineup
from samerun.comparison.judge import judge
from samerun.comparison.lineup import Lineup
from samerun.comparison.pairing import Blindness, identity
from samerun.comparison.result import Comparison, Mismatch
from samerun.comparison.tolerance import Rule
from samerun.errors import UsageError, warn
from samerun.frameworks.ranks import Job
from samerun.recording.reference import Counterpart
from samerun.store.dtypes import Array
from samerun.store.entry import Entry
from samerun.store.globs import Globs
from samerun.store.loose import holding
from samerun.store.run import Step
from samerun.store.run_folder import RunFolder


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
        self._rule, self._ignore = Rule(exact, rtol, atol), Globs(ignore)
        self._reference, self._path = Counterpart(reference, job), path.absolute()
        self._rank = job.rank
        self.mismatch: Mismatch | None = None
        self._excused: set[tuple[str, str | None, str]] = set()
        self._harmless: set[object] = set()
        self._load(0)

    def _load(self, step: int) -> None:
        known = self._reference.has_step(self._rank, step)
        contents = self._reference.read_step(self._rank, step) if known else Step()
        self._step, self._blindness = step, Blindness(contents)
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
        if skip or self.mismatch or self._blindness.reason(reference) == "not_called":
            return False
        candidate = entry if array is None else holding(entry, array)
        found = judge(structs.replace(reference), candidate, self._rule)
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
        return compare_lineup(
            Lineup(self._reference, candidate), self._rule, self._ignore, steps=steps
        )

    def _raise_if_different(self, comparison: Comparison) -> None:
        if comparison.verdict == "different":
            self.mismatch = Mismatch(comparison)
            raise self.mismatch
