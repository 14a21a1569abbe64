"""What measuring a pair gives: numbers, with no opinion on whether they are too large."""

import math
from typing import NamedTuple

from msgspec import Struct

from samerun.comparison.measure.errors import Errors, ratio
from samerun.comparison.result import Reason, Side


class Figures(Struct, frozen=True, gc=False):
    """The size of an error. All but the first two are relative to the reference."""

    error: float = 0.0
    norm: float = 0.0
    """The norms of the error and of the reference."""
    whole: float = 0.0
    element: float = 0.0
    """The worst element's error, over the largest magnitude."""
    row: float = 0.0
    row_scale: float = 0.0
    """The largest change of scale in one row."""
    scale: float = 0.0
    """The change of scale of the whole: the candidate is about `1 + scale` times the reference."""
    spread: float = 0.0
    """The typical row's error, of which `scale` is a part."""
    hidden_row: float = 0.0
    """From digests: how wrong one row could be without showing."""

    @classmethod
    def of(cls, errors: Errors) -> "Figures":
        """Return the figures of an error that was measured in full."""
        whole, rows = errors.rel_l2, errors.rows
        element = ratio(errors.max_abs, errors.peak)
        if not rows.rr:
            return cls(errors.error, errors.reference_norm, whole, element, spread=whole)
        return cls(
            errors.error, errors.reference_norm, whole, element, rows.worst, rows.scaled,
            rows.rd / rows.rr, math.sqrt(rows.dd / rows.rr),
        )  # fmt: skip


class Estimate(NamedTuple):
    """What else two digests tell, in units of the larger peak, which keeps it all in range."""

    unit: float
    norm: float
    peak: float
    error: float
    least_worst: float
    """No element can have moved less than the extremes did, and those are exact."""
    direct: bool
    """The sketches are the tensors themselves."""
    own_rounding: float
    masked: bool
    has_rows: bool


class Measurement(Struct, frozen=True, gc=False):
    """How two entries that are not identical differ. Tensors of one shape have `figures`, and
    `errors` or, if only digests were kept, an `estimate`."""

    reason: Reason
    reference: Side | None
    candidate: Side | None
    figures: Figures | None = None
    errors: Errors | None = None
    index: tuple[int, ...] | None = None
    estimate: Estimate | None = None
    unmasked: "Measurement | None" = None
    """The same without the elements of an attention mask, whose size hides every real error."""
