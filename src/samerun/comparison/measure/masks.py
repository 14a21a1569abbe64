"""Attention masks, which each kernel and dtype spells in its own way."""

import numpy as np

from samerun.core.dtypes import Array, family, widen
from samerun.core.entry import Entry, view_to_measure

MASK_BELOW = -9984.0
"""Attention masks hold -1e4 (-9984 in bfloat16), -1e9 or the dtype's lowest number."""
MASK_OVER_REST = 50
"""Values count as a mask only if they are this many times larger than all the others."""


def same_mask(reference: Entry, candidate: Entry) -> bool:
    """Whether two module inputs are one mask: as booleans, or as 0 and a huge negative number."""
    if reference.kind != "input" or reference.caller is None:
        return False
    one = _kept(reference)
    other = None if one is None else _kept(candidate)
    return one is not None and other is not None and bool(np.array_equal(one, other))


def _kept(entry: Entry) -> Array | None:
    if not entry.full or entry.digest is None or entry.dtype is None:
        return None
    kept: Array | None = None
    if entry.dtype == "bool":
        kept = entry.source.view(entry)
    elif family(entry.dtype) == "float" and entry.digest.high <= 0:
        added = widen(view_to_measure(entry))
        kept = added == 0 if ((added == 0) | (added <= MASK_BELOW)).all() else None
    return kept
