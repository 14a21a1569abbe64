"""What measuring a pair gives: numbers, with no opinion on whether they are too large."""

from typing import NamedTuple

from msgspec import Struct

from samerun.comparison.measure.errors import Errors
from samerun.comparison.result import Reason, Side


class Estimate(NamedTuple):
    """How far apart two digests are, in units of the larger peak, which keeps it all in range."""

    unit: float
    norm: float
    peak: float
    error: float
    least_worst: float
    """No element can have moved less than the extremes did, and those are exact."""
    worst: float
    direct: bool
    """The sketches are the tensors themselves."""
    own_rounding: float
    masked: bool


class Measurement(Struct, frozen=True, gc=False):
    """How two entries that are not identical differ. Tensors of one shape have `errors` or, if
    only digests were kept, an `estimate`."""

    reason: Reason
    reference: Side | None
    candidate: Side | None
    errors: Errors | None = None
    index: tuple[int, ...] | None = None
    estimate: Estimate | None = None
    unmasked: "Measurement | None" = None
    """The same without the elements of an attention mask, whose size hides every real error."""
