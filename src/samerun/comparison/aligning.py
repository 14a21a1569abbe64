"""Making a file of tensors comparable with a run, and untyped numbers with typed ones."""

from collections import Counter

import numpy as np
from msgspec import structs

from samerun.store import dtypes
from samerun.store.entry import Entry
from samerun.store.loose import LooseRun, holding
from samerun.store.run import Run, Step


def align_runs(reference: Run, candidate: Run) -> tuple[Run, Run]:
    """Return the two runs as they are to be compared.

    Two lone tensors pair whatever their names. A file pairs by name with the values and
    parameters of a run's first step.
    """
    if reference.nameless and candidate.nameless:
        renamed = structs.replace(candidate.entries[0], name=reference.entries[0].name)
        return reference, LooseRun(candidate.path, [renamed])
    if reference.flat == candidate.flat:
        return reference, candidate
    file, run = (reference, candidate) if reference.flat else (candidate, reference)
    first = next((step for _, _, step in run.iter_steps()), Step())
    names = {entry.name for entry in file.entries}
    kept = [e for e in first.entries if e.kind in ("value", "parameter")]
    # A file of one model's weights says nothing about the loss, or about another model.
    shared = Counter(entry.model for entry in kept if entry.name in names)
    model = max(filter(None, shared), key=shared.__getitem__, default=None)
    kept = [e for e in kept if not shared or (e.model in shared and e.model in (model, None))]
    flat = LooseRun(
        run.path, (structs.replace(e, kind="value", model=None, module=None) for e in kept)
    )
    flat.later_steps = max(0, len({step for steps in run.steps.values() for step in steps}) - 1)
    flat.cut_short = {} if first.entries and first.finished else run.cut_short
    return (file, flat) if reference.flat else (flat, file)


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
        return holding(entry, cast)
    return holding(entry, numbers.astype(np.float64)) if dtypes.family(dtype) == "float" else entry
