"""Measuring how much of each term a sum holds, as a residual connection holds its branch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samerun.comparison.measure.closer import sample_of
from samerun.core.entry import Entry

_SAMPLE = 2**15
_COHERENT = 4
"""Errors of rounded weights repeat from row to row, which makes a fit this much less sure."""


class Share(NamedTuple):
    """How far a term's coefficient is off in the candidate, and the fit's own error in that."""

    term: int
    change: float
    doubt: float


def shares_of(
    total: tuple[Entry, Entry], terms: Sequence[tuple[Entry, Entry]], rest: float
) -> list[Share]:
    """Fit each run's tensor as a weighted sum of its terms, and compare the weights. Return nothing
    unless the reference's is such a sum, up to the relative error `rest`."""
    ours, theirs = (sample_of(entry, _SAMPLE) for entry in total)
    r, c = (np.stack([sample_of(term[side], _SAMPLE) for term in terms], axis=1) for side in (0, 1))
    if not all(np.isfinite(values).all() for values in (ours, theirs, r, c)):
        return []
    # A few huge elements would decide the fit alone.
    sizes = np.abs(ours) + np.abs(r).max(axis=1)
    weights = 1 / np.maximum(sizes, np.median(sizes) or 1.0)
    ours, theirs, r, c = (
        ours * weights,
        theirs * weights,
        r * weights[:, None],
        c * weights[:, None],
    )
    own = np.linalg.lstsq(r, ours, rcond=None)[0]
    used = np.flatnonzero(np.abs(own) * np.linalg.norm(r, axis=0) > 2 * rest * np.linalg.norm(ours))
    if len(used) < 2 or np.linalg.norm(r[:, used] @ own[used] - ours) > rest * np.linalg.norm(ours):
        return []
    r, c = r[:, used], c[:, used]
    own, other = (np.linalg.lstsq(x, y, rcond=None)[0] for x, y in ((r, ours), (c, theirs)))
    noise = np.std(theirs - c @ other - (ours - r @ own))
    errors = _COHERENT * noise * np.sqrt(np.abs(np.diag(np.linalg.pinv(c.T @ c))))
    return [
        Share(int(term), float(b / a - 1), float(error / abs(a)))
        for term, a, b, error in zip(used, own, other, errors, strict=True)
    ]
