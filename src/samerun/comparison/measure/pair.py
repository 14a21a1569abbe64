"""Measuring one pair of entries."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from samerun.comparison.align.alignment import RESCALED
from samerun.comparison.align.files import align_types
from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds, Errors, exact_floats
from samerun.comparison.measure.masks import MASK_BELOW, MASK_OVER_REST
from samerun.comparison.measure.measurement import Figures, Measurement
from samerun.comparison.measure.sketches import estimate
from samerun.comparison.result import Reason, Side, Value
from samerun.core.dtypes import Array, as_bytes, family, name_of, number_at, widen
from samerun.core.entry import Entry, view_to_measure
from samerun.core.errors import FormatError
from samerun.storage.in_memory import with_digest


def is_identical(reference: Entry, candidate: Entry) -> bool:
    """Whether the two are known to match bit for bit, without reading them."""
    if reference.digest is None or candidate.digest is None:
        one, other = reference.constant, candidate.constant
        if one and other and one[0] == other[0] == "str":
            from samerun.setup.secrets import is_same_text  # Its patterns are slow to compile.

            return is_same_text(one[1], other[1])
        return one is not None and one == other
    same_type = reference.dtype == candidate.dtype and reference.shape == candidate.shape
    return same_type and reference.digest.hash == candidate.digest.hash


def measure(
    reference: Entry, candidate: Entry, bounds: Bounds, mapper: kernel.Mapper = map
) -> Measurement | None:
    """Return how two entries differ, or None if they are identical. `bounds` says which elements
    to count as mismatches, and `mapper` spreads a large tensor over threads."""
    if is_identical(reference, candidate):
        return None
    if reference.gap is not None or candidate.gap is not None:
        return _unmeasured("gap", reference, candidate)
    untyped = reference.untyped or candidate.untyped
    if reference.dtype is None or candidate.dtype is None:
        empty = (reference.constant or candidate.constant) == ("empty", "")
        if untyped and empty and not (reference.size and candidate.size):
            return None  # JSON writes an empty list and an empty tensor alike
        return _unmeasured("constant", reference, candidate)
    if untyped:
        reference, candidate = align_types(reference, candidate)
    return _tensors(reference, candidate, bounds, mapper)


def _unmeasured(reason: Reason, reference: Entry, candidate: Entry, **figures: Any) -> Measurement:
    return Measurement(reason, side_of(reference), side_of(candidate), **figures)


def _tensors(
    reference: Entry, candidate: Entry, bounds: Bounds, mapper: kernel.Mapper
) -> Measurement | None:
    assert reference.dtype is not None and candidate.dtype is not None
    if reference.shape != candidate.shape:
        return _unmeasured("shape", reference, candidate)
    kind = family(reference.dtype)
    if kind != family(candidate.dtype) or (kind == "opaque" and reference.dtype != candidate.dtype):
        return _unmeasured("dtype", reference, candidate)
    if not (reference.full and candidate.full):
        reference, candidate = with_digest(reference), with_digest(candidate)
        if is_identical(reference, candidate):
            return None
        assert reference.digest and candidate.digest
        if (finite := reference.digest.same_nonfinite(candidate.digest)) is None:
            return _unmeasured("gap", reference, candidate)
        figures, guess = estimate(reference, candidate)
        reason: Reason = "values" if finite else "nonfinite"
        return _unmeasured(reason, reference, candidate, figures=figures, estimate=guess)
    r, c = view_to_measure(reference), view_to_measure(candidate)
    same_dtype = name_of(r.dtype) == name_of(c.dtype)
    one, other = reference.digest, candidate.digest
    hashed = one and other and RESCALED not in other.hash
    if not hashed and same_dtype and _same_bits(r, c):
        return None
    if kind == "opaque":
        found, index = Errors(), _first_other_bits(r, c)
    else:
        found = kernel.measure(r, c, bounds, mapper)
        index = found.index if found.max_abs or not same_dtype else _first_other_bits(r, c)
    if index is None:
        raise FormatError(f"{reference.name} at step {reference.step} does not match its hash")
    unmasked = None
    if found.max_abs and kind == "float" and (rest := _without_mask(r, c, found, bounds)):
        unmasked = _measured(reference, candidate, r, c, rest, rest.index, None)
    return _measured(reference, candidate, r, c, found, index, unmasked)


def _without_mask(r: Array, c: Array, found: Errors, bounds: Bounds) -> Errors | None:
    """A mask of huge negative numbers sets a scale on which every real error would vanish."""
    if found.peak < -MASK_BELOW:
        return None
    # An added mask keeps the scores under it, and two masks may have been summed.
    flat, masked = r.reshape(-1), -found.peak / 4
    blocks = (widen(flat[at : at + kernel.BLOCK]) for at in range(0, flat.size, kernel.BLOCK))
    if not any((block <= masked).any() for block in blocks):
        return None
    rest = kernel.measure(r, c, bounds, blank=masked)
    return rest if rest.peak < found.peak / MASK_OVER_REST else None


def _measured(
    reference: Entry, candidate: Entry, r: Array, c: Array, found: Errors, index: int,
    unmasked: Measurement | None,
) -> Measurement:  # fmt: skip
    kind, shape = family(reference.dtype or ""), interned(reference.shape)
    before = Side(interned(reference.dtype), shape, element(r, index, kind))
    after = Side(interned(candidate.dtype), shape, element(c, index, kind))
    reason: Reason = "values"
    if not found.max_abs:
        reason = "bits" if name_of(r.dtype) == name_of(c.dtype) else "dtype"
    elif found.max_abs == math.inf:
        reason = "nonfinite"
    position = []
    for length in reversed(r.shape):
        index, within = divmod(index, length or 1)
        position.append(within)
    at = interned(tuple(position[::-1])) if r.size else None
    return Measurement(reason, before, after, Figures.of(found), found, at, None, unmasked)


def _same_bits(r: Array, c: Array) -> bool:
    if r.nbytes <= kernel.BLOCK:  # A small copy costs less than calls into NumPy.
        return r.tobytes() == c.tobytes()
    return _first_other_bits(r, c) is None


def _first_other_bits(r: Array, c: Array) -> int | None:
    """Return the first element whose bits differ, such as 0.0 against -0.0."""
    one, other = as_bytes(r), as_bytes(c)
    for start in range(0, one.size, 8 * kernel.BLOCK):
        unequal = one[start : start + 8 * kernel.BLOCK] != other[start : start + 8 * kernel.BLOCK]
        if unequal.any():
            return (start + int(unequal.argmax())) // r.itemsize
    return None


def element(array: Array, index: int, kind: str) -> Value:
    """Return the element at a flat index as plain data; `kind` is its dtype's family."""
    if not array.size:
        return None
    if kind == "complex":
        return str(exact_floats(array.reshape(-1)[index : index + 1])[0])
    value = number_at(array, index)
    if kind == "opaque":
        return str(value)
    return float(value) if kind == "float" else value if isinstance(value, int) else int(value)


@lru_cache(maxsize=2**15)
def interned(value: Any) -> Any:
    """Return an equal name or shape that is already in use. A long run has a million findings."""
    return value


def side_of(entry: Entry | None) -> Side | None:
    """Say what a run holds for an entry, without a look at its tensor."""
    if entry is None:
        return None
    if entry.constant is None:
        return Side(interned(entry.dtype), interned(entry.shape), entry.gap)
    kind, text = entry.constant
    return Side(
        None, (), {"none": "None", "empty": "an empty nest", "str": repr(text)}.get(kind, text)
    )
