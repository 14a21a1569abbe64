"""What aligning two runs gives: which entry of one meets which of the other."""

from typing import NamedTuple

from msgspec import Struct

from samerun.core.entry import Entry
from samerun.core.run import Step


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


class Alignment(NamedTuple):
    """The pairs of one rank's step, or of a stretch of a long one, in the reference's order."""

    rank: int
    reference: Step
    candidate: Step
    pairs: list[Pair]
