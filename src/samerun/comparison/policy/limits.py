"""How much error counts as rounding. docs/tolerances.md gives the calibration."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Real

import numpy as np

from samerun.comparison.align.files import align_types
from samerun.comparison.measure.errors import Bounds
from samerun.core.entry import GRADIENT_KINDS, Entry
from samerun.core.errors import UsageError
from samerun.core.precision import coarser, mantissa_bits


@dataclass(frozen=True)
class Limits:
    """Every constant that decides whether an error is rounding."""

    # By mantissa bits: the limit for values, and for gradients, which cancel more.
    flat = ((52, 1e-12, 1e-11), (23, 1e-5, 5e-5), (10, 1e-2, 3e-2), (7, 5e-2, 0.2), (0, 0.25, 0.25))
    long_sum = 9e-5  # a float32 parameter gradient, whose terms a compiler may reorder
    long_sum_element = 3  # how much further its worst element may stray
    over_measured = 3.0  # in a replay: this many times the rounding that was measured
    replay_roundings = (3.5, 5.0)  # and at least these, for a value and a gradient
    replay_element = 4  # how much further a single element may stray there
    sketch_margin = 2.0  # an estimate within this factor of its limit is too near to call
    direct_margin = 1.1  # the same for a tensor that is its own sketch
    noise_roundings = 16  # a gradient is noise below this many roundings of the terms of its sum
    noise_share = 0.02  # and never above this share of them, however low the precision
    noise_memory = 4  # how many gradients an optimizer's moments are taken to remember
    most_carried = 5e-4  # weights further apart excuse no more, so drift cannot excuse itself
    carried_gain = (1.5, 4)  # what a value and a gradient may make of such weights' error
    abrupt = 4  # after noise, an error that grows this many times in one entry is the culprit


LIMITS = Limits()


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
    """Return the coarsest float format that fed either entry; None for integers."""
    found = _coarsest(reference.dtype, candidate.dtype, reference.precision, candidate.precision)
    one, other = _number(reference), _number(candidate)
    if one is None or other is None:
        return found
    both_float32 = _fits_float32(one) and _fits_float32(other)
    if one.is_integer() and other.is_integer():  # counts, unless float32 has no fractions left
        return "float32" if both_float32 and abs(one) >= 2**23 else "float64"
    if found == "float64":
        return "float32" if both_float32 and reference.kind == "value" else found
    measured = found != "float32" and _from_tensors(one) and _from_tensors(other)
    return found if measured else "float32"


def _number(entry: Entry) -> float | None:
    """Return the value of a Python float that was logged or passed to a module."""
    single = entry.kind in ("value", "input") and not entry.shape and entry.dtype == "float64"
    return float(entry.source.view(entry)) if single and entry.full else None


def _fits_float32(number: float) -> bool:
    """Whether `.item()` could have given this for a float32 tensor, or a coarser one."""
    return abs(number) < 3e38 and float(np.float32(number)) == number


def _from_tensors(number: float) -> bool:
    """Whether this is a result of `.item()`, or a sum or mean of up to about a thousand."""
    if _fits_float32(number) or not math.isfinite(number):
        return True
    # Times the count, a mean gives a sum that fits 35 bits. A ratio such as 0.1 fits far fewer.
    sums = np.frexp(math.frexp(number)[0] * np.arange(1, 1024, 2))[0] * 2.0**35
    whole = np.round(sums[np.abs(sums - np.round(sums)) <= 2.0**-17])
    return bool(whole.size and whole[0] % 2**23)


@cache
def _coarsest(*dtypes: str | None) -> str | None:
    found = None
    for dtype in dtypes:
        found = coarser(found, dtype)
    return found


@cache
def default_limit(precision: str | None, kind: str) -> float:
    """Return the relative error allowed over the whole tensor."""
    bits = mantissa_bits(precision)
    if bits is None:
        return 0.0
    if (bits, kind) == (23, "parameter_gradient"):  # a long sum, which a compiler may reorder
        return LIMITS.long_sum
    return next(row for row in LIMITS.flat if row[0] <= bits)[1 + (kind in GRADIENT_KINDS)]


def worst_element_limit(precision: str | None, kind: str) -> float:
    """Return what the worst element is allowed, relative to the largest."""
    long_sum = (mantissa_bits(precision), kind) == (23, "parameter_gradient")
    return default_limit(precision, kind) * (LIMITS.long_sum_element if long_sum else 1)


@cache
def unit_roundoff(precision: str | None) -> float:
    """Return the relative error of rounding once."""
    return 0.5 ** ((mantissa_bits(precision) or 52) + 1)


def replay_limit(reference: Entry, candidate: Entry) -> float | None:
    """Return the L2 error allowed at a replayed site, from the rounding that was measured there."""
    measured = reference.rounding if candidate.rounding is None else candidate.rounding
    if measured is None:
        return None
    precision = precision_of(reference, candidate)
    if reference.kind == "parameter_gradient":
        # A sum over the whole batch, which some kernels keep in the coarse dtype. That error is
        # the same in the trial, so the trial does not show it.
        return max(LIMITS.over_measured * measured, default_limit(precision, reference.kind))
    once = unit_roundoff(precision)
    return max(
        LIMITS.over_measured * measured,
        LIMITS.replay_roundings[reference.kind in GRADIENT_KINDS] * once,
    )


def limits_for(reference: Entry, candidate: Entry) -> tuple[float, float]:
    """Return the relative error that two float tensors may have: as a whole, and in one element."""
    precision = precision_of(reference, candidate)
    if reference.untyped or candidate.untyped:
        precision = precision_of(*align_types(reference, candidate))
    worst = worst_element_limit(precision, reference.kind)
    if (site := replay_limit(reference, candidate)) is not None:
        return site, max(worst, LIMITS.replay_element * site)
    return default_limit(precision, reference.kind), worst
