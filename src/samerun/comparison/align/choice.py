"""Choosing how two runs are paired."""

from samerun.comparison.align.rename import Renames, is_alignment, read_renames
from samerun.comparison.align.steps import StepPairing
from samerun.storage.opening import RunLike


def pairing_for(
    reference: RunLike, candidate: RunLike, rename: Renames | None, gather: bool, align: bool
) -> StepPairing:
    """Return the pairing that the options ask for. An alignment file implies `align`."""
    renames = read_renames(rename)
    if not (align or is_alignment(renames)):
        return StepPairing(reference, candidate, renames, gather)
    from samerun.comparison.align.content.pairing import (
        ContentPairing,
    )  # a plain diff starts sooner

    return ContentPairing(reference, candidate, renames, gather)
