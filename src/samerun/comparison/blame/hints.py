"""Whether two tensors that differ would match after a permutation or a constant factor."""

import itertools
import math

import numpy as np

from samerun.comparison.align.content.layouts import Layout, row_hashes, spread
from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.policy.limits import default_limit, precision_of
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import Hint
from samerun.core.dtypes import Array, family, widen
from samerun.core.entry import view_to_measure
from samerun.core.precision import coarser

_MAX_ELEMENTS = 2**22
_MAX_AXES = 5
_MAX_SLICES = 2**18


def find_hint(pair: Outcome) -> Hint | None:
    """Return what would make the candidate's tensor match, if anything simple would."""
    reference, candidate, found = pair.reference, pair.candidate, pair.finding
    if found and found.scale is not None and found.kind != "update":
        return Hint(factor=found.scale)
    if pair.entry.kind == "optimizer_state":
        return None
    if (axis := shuffled_axis(pair)) is not None:
        return Hint(shuffled=axis)
    if not (
        reference and candidate and reference.full and candidate.full and pair.status == "different"
    ):
        return None
    if {family(reference.dtype or ""), family(candidate.dtype or "")} != {"float"}:
        return None
    if (
        not 1 < reference.size == candidate.size <= _MAX_ELEMENTS
        or len(candidate.shape) > _MAX_AXES
    ):
        return None
    r, c = view_to_measure(reference), view_to_measure(candidate)
    limit = default_limit(precision_of(reference, candidate), reference.kind)

    def matches(changed: Array) -> bool:
        return kernel.measure(r, np.ascontiguousarray(changed), Bounds()).within(limit)

    for axes in itertools.islice(itertools.permutations(range(c.ndim)), 1, None):
        if tuple(c.shape[axis] for axis in axes) == r.shape and matches(c.transpose(axes)):
            return Hint(axes=axes)
    return None


def shuffled_axis(pair: Outcome) -> int | None:
    """Return the axis along which the candidate has the reference's slices in another order.
    A few elements of each slice are looked at."""
    r, c = pair.reference, pair.candidate
    if not (r and c and r.full and c.full and r.dtype and c.dtype) or pair.status != "different":
        return None
    if r.shape != c.shape or not r.size or {family(r.dtype), family(c.dtype)} != {"float"}:
        return None
    if r.digest and c.digest and not math.isclose(r.digest.norm, c.digest.norm, rel_tol=0.01):
        return None
    dtype = coarser(r.dtype, c.dtype) if r.dtype != c.dtype else None
    for axis in range(len(r.shape)):
        layout = Layout((axis, *(n for n in range(len(r.shape)) if n != axis)), 1)
        if not 1 < r.shape[axis] <= _MAX_SLICES:
            continue
        columns, blocks = spread(r.size // r.shape[axis], 16), -(-r.shape[axis] // 4096)
        one, other = (
            np.concatenate(
                [
                    row_hashes(widen(layout.pick(array, rows, columns)), dtype)
                    for rows in np.array_split(np.arange(r.shape[axis]), blocks)
                ]
            )
            for array in (view_to_measure(r), view_to_measure(c))
        )
        if (one != other).any() and np.array_equal(np.sort(one), np.sort(other)):
            return axis
    return None
