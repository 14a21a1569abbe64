"""Where in a tensor its error sits."""

import numpy as np

from samerun.comparison.align.files import align_types
from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import Region
from samerun.core.entry import view_to_measure

_SHARE = 0.9
_SLICE_ELEMENTS = 2**21


def locate(pair: Outcome) -> Region | None:
    """Find the axes on which the slice through the worst element holds nearly all the error."""
    reference, candidate, found = pair.reference, pair.candidate, pair.finding
    if not (reference and candidate and found and found.index and found.mismatches):
        return None
    if reference.untyped or candidate.untyped:
        reference, candidate = align_types(reference, candidate)
    r, c = view_to_measure(reference), view_to_measure(candidate)
    total = None
    index: list[int | None] = []
    for axis, at in enumerate(found.index):
        if r.shape[axis] == 1 or r.size // r.shape[axis] > _SLICE_ELEMENTS:
            index.append(None)
            continue
        through = (slice(None),) * axis + (slice(at, at + 1),)
        part = kernel.measure(
            np.ascontiguousarray(r[through]), np.ascontiguousarray(c[through]), Bounds()
        )
        if found.reason == "nonfinite" or part.mismatches == found.mismatches:
            index.append(at if part.mismatches >= found.mismatches else None)
            continue
        if total is None:
            digest = reference.digest
            known = digest and digest.norm and (found.rel_l2 or 0.0) * digest.norm
            total = known or kernel.measure(r, c, Bounds()).error
        index.append(at if part.error >= _SHARE**0.5 * total else None)
    return Region(tuple(index))
