"""What aligning two runs gives: which entry of one meets which of the other."""

from typing import NamedTuple

from msgspec import Struct

from samerun.core.entry import Entry
from samerun.core.run import Step

RESCALED = "*"
"""Marks the hash of a tensor that has been multiplied by a number, and so has other bytes."""
REBUILT = "-"
"""Stands for the file of a tensor that has been put together from others."""


class Match(NamedTuple):
    """What the two runs hold for one rank in one step, before their entries are paired."""

    rank: int
    reference: Step
    candidate: Step


class Pair(Struct, frozen=True, gc=False):
    """An entry of each run, or of one alone. `entry` is the reference's where there is one."""

    reference: Entry | None
    candidate: Entry | None
    entry: Entry
    position: int
    ignored: bool = False
    """It was left out by the user, and only tells how much error it passes on."""
    rescaled: float = 1.0
    """What the candidate's gradient was multiplied by, to have the reference's loss scale."""
    ported: bool = False
    """Other code made the candidate's tensor. With one side only: it has no counterpart."""


class Alignment(NamedTuple):
    """The pairs of one rank's step, or of a stretch of a long one, in the reference's order."""

    rank: int
    reference: Step
    candidate: Step
    pairs: list[Pair]
    left_out: tuple[str, ...] = ()
    """Sentences on what was not paired, and is no difference."""
    by_content: bool = False


def content_of(reference: Entry, candidate: Entry) -> object:
    """Return what two pairs share if they hold the same tensors, or None without digests."""
    if reference.digest is None or candidate.digest is None:
        return None
    hashes = reference.digest.hash, candidate.digest.hash
    return *hashes, reference.dtype, candidate.dtype, reference.shape, candidate.shape
