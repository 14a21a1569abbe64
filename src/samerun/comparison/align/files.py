"""Making a file of tensors comparable with a run, and untyped numbers with typed ones."""

from collections import Counter

import numpy as np
from msgspec import structs

from samerun.comparison.align.newer_models import as_recorded_with
from samerun.core import dtypes
from samerun.core.description import Setup
from samerun.core.entry import Entry
from samerun.core.run import Run, RunView, Step
from samerun.storage.in_memory import MemoryRun, numbered, with_array


def align_runs(reference: Run, candidate: Run) -> tuple[Run, Run]:
    """Return the two runs as they are to be compared.

    Two lone tensors pair whatever their names. A file pairs by name with the values and
    parameters of a run's first step.
    """
    if reference.nameless and candidate.nameless:
        renamed = structs.replace(candidate.entries[0], name=reference.entries[0].name)
        return reference, MemoryRun(candidate.path, [renamed])
    if reference.flat == candidate.flat:
        return as_recorded_with(reference, candidate), as_recorded_with(candidate, reference)
    if reference.flat:
        return reference, _FirstStep(candidate, reference)
    return _FirstStep(reference, candidate), candidate


class _FirstStep(RunView):
    """The values and parameters of a run's first step, named as `file` would name them."""

    def __init__(self, run: Run, file: Run) -> None:
        super().__init__(run)
        self._names = {entry.name for entry in file.entries}
        numbers = {step for steps in run.steps.values() for step in steps}
        first = min(numbers, default=0)
        self._steps = {
            rank: run.read_step(rank, first) if run.has_step(rank, first) else Step(finished=False)
            for rank in run.steps
        }
        self.flat, self.replayed, self.start, self.command, self.never_called = (
            True,
            False,
            0,
            (),
            (),
        )
        self.steps, self.coverage = {r: [0] for r in run.steps if r not in run.children}, None
        logged = (e for s in self._steps.values() for e in s.entries if e.kind == "value")
        self.holds_weights = not any(entry.name in self._names for entry in logged)
        self.later_steps = max(0, len(numbers) - 1)
        self.cut_short = {r: why for r, why in run.cut_short.items() if not self._steps[r].finished}

    def setup_of(self, rank: int) -> Setup:
        return Setup()

    def read_step(self, rank: int, step: int) -> Step:
        kept = [e for e in self._steps[rank].entries if e.kind in ("value", "parameter")]
        # A file of one model's weights says nothing about the loss, or about another model.
        shared = Counter(entry.model for entry in kept if entry.name in self._names)
        model = max(filter(None, shared), key=shared.__getitem__, default=None)
        kept = [e for e in kept if not shared or (e.model in shared and e.model in (model, None))]
        flat = numbered(
            (structs.replace(e, kind="value", model=None, module=None) for e in kept), rank=rank
        )
        return Step(flat, finished=self.world_size == 1 or rank not in self.cut_short)


def align_types(reference: Entry, candidate: Entry) -> tuple[Entry, Entry]:
    """JSON numbers take the other side's dtype or, where it has none, float32's tolerance."""
    if reference.untyped and candidate.untyped:
        floats = "float64" in (reference.dtype, candidate.dtype)
        if floats and reference.dtype != candidate.dtype:
            reference, candidate = (_as(e, "float64", e.shape) for e in (reference, candidate))
        return structs.replace(reference, precision="float32" if floats else None), candidate
    if reference.untyped:
        return _as(reference, candidate.dtype, candidate.shape), candidate
    return reference, _as(candidate, reference.dtype, reference.shape)


def _as(entry: Entry, dtype: str | None, shape: tuple[int, ...]) -> Entry:
    if dtype is None or dtypes.family(dtype) not in ("float", "integer"):
        return entry
    numbers = entry.source.view(entry)
    if not numbers.size and numbers.shape == shape[: numbers.ndim]:  # JSON forgets the later axes
        numbers = numbers.reshape(shape)
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtypes.by_name(dtype))
        # Decimal text is meant to be rounded to float32. Any other loss would hide a difference.
        rounded = (
            dtype == "float32"
            and numbers.dtype.kind == "f"
            and np.array_equal(np.isinf(cast), np.isinf(numbers))
        )
        exact = rounded or np.array_equal(cast.astype(numbers.dtype), numbers, equal_nan=True)
    # An integer that wrapped around, in either direction, comes back unchanged.
    if exact and not (cast.dtype.kind in "iu" and ((cast < 0) != (numbers < 0)).any()):
        return with_array(entry, cast)
    return (
        with_array(entry, numbers.astype(np.float64)) if dtypes.family(dtype) == "float" else entry
    )
