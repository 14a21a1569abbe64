"""The reference that a replay follows, and the rounding that is expected at each site."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec import structs

from samerun.adapters.ranks import Job
from samerun.comparison.align.entries import identity
from samerun.comparison.compare import refuse_dithered
from samerun.comparison.measure.sketches import distance
from samerun.core import dtypes
from samerun.core.digest import summarise
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import UsageError
from samerun.recording.reference import Counterpart
from samerun.storage.in_memory import ArraySource


class Replay:
    """Serves the reference's tensors for the step that `step` gives."""

    def __init__(self, reference: Path, path: Path, job: Job) -> None:
        if path.resolve() == reference.resolve():
            raise UsageError(f"{path} cannot be both the reference and the new run")
        self._run, self._rank = Counterpart(reference, job), job.rank
        refuse_dithered([self._run])
        outputs = (
            e for _, _, step in self._run.iter_steps() for e in step.entries if e.kind == "output"
        )
        if not any(entry.file for entry in outputs):
            raise UsageError(
                f"{reference} holds only digests, or no watched model. "
                "A replay needs its tensors: record it with --level full or --steps."
            )
        self.step: Callable[[], int] = int
        self.in_trial = False
        self._loaded = -1
        self._entries: dict[object, Entry] = {}
        self._trials: dict[object, Entry] = {}

    def _current(self) -> dict[object, Entry]:
        if self._loaded != (step := self.step()):
            entries = (
                self._run.read_step(self._rank, step).entries
                if self._run.has_step(self._rank, step)
                else []
            )
            self._loaded, self._trials = step, {}
            self._entries = {identity(entry): entry for entry in entries}
        return self._entries

    def check_weights(self, model: str, shapes: dict[str, tuple[int, ...]]) -> None:
        """Raise if the reference's model of this name has a weight of another shape."""
        for name, shape in shapes.items():
            entry = self._current().get(("parameter", model, name, 0))
            if entry is not None and (entry.shard or entry).shape != shape:
                raise UsageError(
                    f"{self._run.path} cannot be replayed: its {name} has shape "
                    f"{list(entry.shape)}, and this model's has {list(shape)}"
                )

    def tensor(self, kind: str, model: str, name: str, call: int) -> Array | None:
        """Return the reference's tensor for an entry of the current step, if it kept one."""
        entry = self._current().get((kind, model, name, call))
        usable = entry and entry.dtype and entry.full and dtypes.family(entry.dtype) != "opaque"
        return entry.source.view(entry) if entry and usable else None

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Within this, the recording passes entries to `remember`."""
        self.in_trial = True
        try:
            yield
        finally:
            self.in_trial = False

    def remember(self, entry: Entry, array: Array | None) -> None:
        """Keep the sketch of a value from the trial."""
        if array is not None and entry.kind != "parameter" and self._current():
            self._trials[identity(entry)] = _sketched(entry, array)

    def annotate(self, entry: Entry, array: Array | None) -> Entry:
        """Add how far an entry moved from the trial, as a share of the reference's norm."""
        reference, trial = (
            self._current().get(identity(entry)),
            self._trials.pop(identity(entry), None),
        )
        if array is None or entry.model is None or entry.kind == "parameter":
            return entry
        if reference is None or not reference.full or reference.shape != entry.shape:
            return entry
        if (
            trial is not None
            and trial.shape == entry.shape
            and reference.digest
            and reference.digest.norm
        ):
            with np.errstate(all="ignore"):
                moved = distance(trial, _sketched(entry, array)) / reference.digest.norm
            return structs.replace(entry, rounding=moved if np.isfinite(moved) else None)
        return entry


def _sketched(entry: Entry, array: Array) -> Entry:
    digest, sketch, _ = summarise(array if array.flags.c_contiguous else array.copy(), "")
    return structs.replace(entry, digest=digest, source=ArraySource(lambda: sketch, sketch))
