"""Holding each term of a port's sum to its own scale.

A residual branch or an adapter is a small part of the tensor that it is added to. Scaled by 3%, it
moves that tensor by less than half precision's rounding, but all of that along the branch.
"""

from collections.abc import Sequence

from msgspec import structs

from samerun.comparison.align.alignment import Pair
from samerun.comparison.measure.terms import shares_of
from samerun.comparison.policy.limits import LIMITS, sum_roundoff
from samerun.comparison.policy.sources import Error
from samerun.comparison.result import Excess, Finding
from samerun.core.entry import Entry


def with_terms(
    found: Finding, total: tuple[Entry, Entry], given: Sequence[tuple[Pair, Error]], unit: float
) -> Finding:
    """Return the finding, as a difference if one of the tensors that its code was `given` has
    another weight in it. A term with no counterpart may also carry a change of scale."""
    distinct = {
        pair.entry.digest.hash: (pair, error)
        for pair, error in given
        if pair.entry.digest and pair.entry.shape == total[0].shape and pair.entry.full
        if pair.candidate is None
        or (pair.candidate.shape == pair.entry.shape and pair.candidate.full)
    }
    terms = list(distinct.values())
    if len(terms) < 2 or total[0].size < LIMITS.term_elements or not all(e.full for e in total):
        return found
    own = LIMITS.sums * sum_roundoff(unit) + LIMITS.roundings * unit
    sides = [(pair.entry, pair.candidate or pair.entry) for pair, _ in terms]
    for share in shares_of(total, sides, LIMITS.sums * sum_roundoff(unit) + unit):
        pair, error = terms[share.term]
        limit = own + (error.scale if pair.candidate is None else 0.0) + share.doubt
        if abs(share.change) > limit:
            excess = Excess("term", abs(share.change), limit)
            return structs.replace(found, status="different", reason="values", excess=excess)
    return found
