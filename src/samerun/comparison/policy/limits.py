"""How much error counts as rounding. docs/tolerances.md states the rule and its calibration."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Real
from typing import NamedTuple

from samerun.comparison.measure.errors import Bounds
from samerun.core.entry import GRADIENT_KINDS, Entry
from samerun.core.errors import UsageError
from samerun.core.precision import coarser, mantissa_bits


@dataclass(frozen=True)
class Limits:
    """Every constant that decides whether an error is rounding. A rounding is half an epsilon."""

    # What a call may add to the error that it was given.
    roundings = 3  # an innermost module: its input, its weights and its result are each rounded
    parent_roundings = 8  # code between children, such as attention, is many operations
    backward = 2  # times as many for a gradient, which has the forward pass's roundings too
    sums = 160  # roundings of the float32 or float64 that long sums are kept in: 1e-5
    wide_sums = 50  # times as many in float64, where libraries cut more corners: 1e-12
    gradient_sums = 5  # times as many for a gradient, whose terms cancel
    weight_gradient_sums = 9  # and for a weight's, which is a sum over the whole batch
    number_roundings = 8  # of float32, for a Python float that was logged beside a model
    unseen = 2e-4  # what any number of float32 calls with no counterpart may add together
    row = 2  # the worst of many rows strays this much further than the whole
    # What a call may make of the error that it was given.
    gain = 4
    weight_gain = 2  # a weight's error lies along its gradients, so along the data
    # A change of scale, which rounding does not make.
    scale_roundings = 1  # except by a rounded constant
    scale_sums = 64  # or by a norm that was summed in another order
    scale_gain = 2  # what a call may make of a change of scale, as by squaring it
    scale_share = 0.25  # of the error, at the least
    scale_sure = 0.6  # below this share, errors from weights that have trained apart may be it
    scale_aligned = 0.5  # as up to this much of such an error lies along the signal
    scale_stray = 0.15  # and this much of any other, as when noise flattens a softmax
    scale_minor = 0.5  # below this share, a change of scale near its limit is in doubt
    scale_sigmas = 6  # and this far beyond what random errors would give
    scale_elements = 32  # too few to tell below this
    term_elements = 256  # too few to tell the terms of a sum apart
    row_scale_gain = 2  # what a call may make of one row's error, as a change of that row's scale
    # Where the rule cannot tell.
    doubt = 2  # up to this many times its limit, an error is neither cleared nor blamed
    row_scale_doubt = 1.25  # the same for one row's scale, which rounding moves less
    drift = 0.1  # once a model's output is this far off, the runs have parted
    flips = 50  # times the scores' relative error: the share of discrete choices that may flip
    few_flips = 2  # and so many in any case
    kink_elements = 8  # gradients that a kink may flip, beyond twice the forward error's share
    # Noise runs.
    over_noise = 4  # an error within this many times a noise run's is rounding
    most_widening = 100  # but no limit grows more than this many times
    # Weight updates.
    update_floor = 1e-4  # of a step's own size: square roots and quotients in another order
    update_roundings = 6  # of the weight, which a step rounds two or three times
    step_doubt = 8  # Adam moves an element by a whole step times its gradient's relative error
    update_look = 0.01  # below this share of a step, no single elements are looked at
    update_size = 0.5  # rounding cannot make a whole step this much longer or shorter
    setting = 1.2e-7  # a learning rate that is kept in a float32 tensor
    # Digests. The estimate of an error came to 0.29 to 1.61 of the truth.
    sketch_under = 3.5
    sketch_over = 2.0
    direct = 1.1  # a small tensor is its own sketch, in float32
    # Where nothing says what fed a value. By mantissa bits: for values, and for gradients.
    flat = ((52, 1e-12, 1e-11), (23, 1e-5, 5e-5), (10, 1e-2, 3e-2), (7, 5e-2, 0.2), (0, 0.25, 0.25))
    stored_roundings = 2  # weights in a file: no arithmetic lies between, only a cast
    # A replay measures each site's rounding.
    over_measured = 3.0
    replay_roundings = (3.5, 5.0)  # the least for a value and for a gradient
    replay_row = 4


LIMITS = Limits()


class Limit(NamedTuple):
    """What one pair is allowed, by each measure. `natural` is a norm that stands in for the
    reference's where that is smaller, as for a sum whose terms cancel."""

    whole: float
    row: float = math.inf
    element: float = math.inf
    scale: float = math.inf
    row_scale: float = math.inf
    natural: float = 0.0
    doubt: float = 1.0
    rounding: float = 0.0
    """The size of error that rounding accounts for, beside a change of scale."""
    aligned: float = 0.0
    """What `scale` grows by where a change of scale is only the lesser part of the error."""


@dataclass(frozen=True)
class Tolerance:
    """The user's choice: bit for bit, NumPy's rule per element, or by default the scale-free
    one."""

    exact: bool = False
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is None:
                continue
            if self.exact:
                raise UsageError(f"exact and {name} contradict each other; give one of them")
            if not (isinstance(value, Real) and math.isfinite(value) and float(value) >= 0):
                raise UsageError(f"{name} must be a finite number, zero or more, not {value!r}")

    @cached_property
    def default(self) -> bool:
        """Whether the scale-free tolerance applies."""
        return not self.exact and self.rtol is None and self.atol is None

    @cached_property
    def bounds(self) -> Bounds:
        """What makes one element a mismatch."""
        return Bounds(float(self.atol or 0), float(self.rtol or 0))


def precision_of(reference: Entry, candidate: Entry) -> str | None:
    """Return the lowest float precision that fed either entry; None for integers."""
    if reference.untyped or candidate.untyped:  # JSON's numbers are held to float32
        typed = [e.dtype for e in (reference, candidate) if not e.untyped]
        return _lowest(*typed) or "float32"
    return _lowest(reference.dtype, candidate.dtype, reference.precision, candidate.precision)


def own_precision(reference: Entry, candidate: Entry) -> str | None:
    """Return the lowest precision in the code that made either entry. A run that does not say has
    only the lowest so far."""
    r, c = reference, candidate
    return _lowest(r.dtype, c.dtype, r.computed_in or r.precision, c.computed_in or c.precision)


def stored_precision(reference: Entry, candidate: Entry) -> str | None:
    """Return the lower of two entries' dtypes."""
    return _lowest(reference.dtype, candidate.dtype)


@cache
def _lowest(*dtypes: str | None) -> str | None:
    found = None
    for dtype in dtypes:
        found = coarser(found, dtype)
    return found


@cache
def unit_roundoff(precision: str | None) -> float:
    """Return the relative error of rounding once, which is 0 for integers."""
    bits = mantissa_bits(precision)
    return 0.0 if bits is None else 0.5 ** (min(bits, 52) + 1)


def sum_roundoff(unit: float) -> float:
    """Return the rounding of the accumulator that sums are kept in, for a given unit roundoff."""
    single = unit_roundoff("float32")
    return single if unit >= single else unit * LIMITS.wide_sums


@cache
def default_limit(precision: str | None, kind: str) -> float:
    """Return the relative error allowed where nothing says what fed a value."""
    bits = mantissa_bits(precision)
    if bits is None:
        return 0.0
    return next(row for row in LIMITS.flat if row[0] <= bits)[1 + (kind in GRADIENT_KINDS)]


@cache
def flat_limit(precision: str | None, kind: str) -> Limit:
    """Return `default_limit` for the whole tensor, for each row and for each element."""
    limit = default_limit(precision, kind)
    row = math.inf if kind in GRADIENT_KINDS else limit
    return Limit(limit, row, limit, rounding=limit)


@cache
def stored_limit(precision: str | None) -> Limit:
    """Return the limit for weights that were only stored."""
    limit = LIMITS.stored_roundings * unit_roundoff(precision)
    return Limit(limit, limit, limit, rounding=limit)


def replay_limit(reference: Entry, candidate: Entry) -> float:
    """Return the error allowed at a replayed site, from the rounding that was measured there."""
    measured = reference.rounding if candidate.rounding is None else candidate.rounding
    precision = precision_of(reference, candidate)
    # Some kernels sum a weight's gradient in the low precision. That error is the same in the
    # trial, so the trial does not show it.
    least = default_limit(precision, reference.kind)
    if measured is not None and reference.kind != "parameter_gradient":
        least = LIMITS.replay_roundings[reference.kind in GRADIENT_KINDS] * unit_roundoff(precision)
    return max(LIMITS.over_measured * (measured or 0.0), least)
