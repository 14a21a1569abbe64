"""Judging one pair of entries."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from samerun.comparison import kernel
from samerun.comparison.aligning import align_types
from samerun.comparison.estimate import estimate
from samerun.comparison.masks import MASK_BELOW, same_mask
from samerun.comparison.measure import Measure, exact_floats, ratio
from samerun.comparison.result import Finding, Reason, Side, Status, Value
from samerun.comparison.tolerance import (
    Rule,
    default_limit,
    precision_of,
    replay_limit,
    worst_element_limit,
)
from samerun.errors import FormatError
from samerun.store.dtypes import Array, as_bytes, family, widen
from samerun.store.entry import Entry
from samerun.store.loose import with_digest


def finding(
    reference: Entry | None, candidate: Entry | None, status: Status, reason: Reason, **figures: Any
) -> Finding:
    """Return a finding that needs no look at the tensors."""
    entry = reference or candidate
    assert entry is not None
    return Finding(*_identity(entry), status, reason, _side(reference), _side(candidate), **figures)


def is_identical(reference: Entry, candidate: Entry) -> bool:
    """Whether the two are known to match bit for bit, without reading them."""
    if reference.digest is None or candidate.digest is None:
        return reference.constant is not None and reference.constant == candidate.constant
    same_type = reference.dtype == candidate.dtype and reference.shape == candidate.shape
    return same_type and reference.digest.hash == candidate.digest.hash


def judge(
    reference: Entry, candidate: Entry, rule: Rule, mapper: kernel.Mapper = map
) -> Finding | None:
    """Return how two entries differ, or None if they are identical."""
    if is_identical(reference, candidate):
        return None
    if reference.gap is not None or candidate.gap is not None:
        return finding(reference, candidate, "unchecked", "gap")
    if reference.dtype is None or candidate.dtype is None:
        if (
            (reference.constant or candidate.constant) == ("empty", "")
            and not (reference.size and candidate.size)
            and (reference.untyped or candidate.untyped)
        ):
            return None  # JSON writes an empty list and an empty tensor alike
        return finding(reference, candidate, "different", "constant")
    if reference.untyped or candidate.untyped:
        reference, candidate = align_types(reference, candidate)
        assert reference.dtype is not None and candidate.dtype is not None
    if reference.shape != candidate.shape:
        return finding(reference, candidate, "different", "shape")
    if reference.dtype != candidate.dtype and rule.default and same_mask(reference, candidate):
        return finding(reference, candidate, "close", "dtype", rel_l2=0.0)
    kind = family(reference.dtype)
    if kind != family(candidate.dtype) or (kind == "opaque" and reference.dtype != candidate.dtype):
        return finding(reference, candidate, "different", "dtype")
    limit = worst = None
    if rule.default and kind in ("float", "complex"):
        precision = precision_of(reference, candidate)
        limit = default_limit(precision, reference.kind)
        worst = worst_element_limit(precision, reference.kind)
        if (site := replay_limit(reference, candidate)) is not None:
            limit, worst = site, max(worst, 4 * site)  # single elements stray further
    if not (reference.full and candidate.full):
        reference, candidate = with_digest(reference), with_digest(candidate)
        if is_identical(reference, candidate):
            return None
        status, reason, figures = estimate(reference, candidate, rule, limit, MASK_BELOW)
        return finding(reference, candidate, status, reason, limit=limit, estimated=True, **figures)
    r, c = reference.source.view(reference), candidate.source.view(candidate)
    unhashed = reference.digest is None or candidate.digest is None
    if unhashed and r.dtype == c.dtype and _first_other_bits(r, c) is None:
        return None
    if kind == "opaque":
        index = _first_other_bits(r, c)
        found = Measure(index=index or 0)
    else:
        one, other = reference.digest, candidate.digest
        quick = (
            kernel.measure_small(r, c, one, other)
            if one and other and not any(rule.bounds)
            else None
        )
        found = quick or kernel.measure(r, c, rule.bounds, mapper)
        index = found.index if found.max_abs or r.dtype != c.dtype else _first_other_bits(r, c)
    if index is None:
        raise FormatError(f"{reference.name} at step {reference.step} does not match its hash")
    if limit is None:
        close = not (rule.exact or found.mismatches or kind == "opaque")
    else:
        close = found.within(limit, worst)
        if close and found.max_abs and kind == "float" and found.peak >= -MASK_BELOW:
            found = _without_mask(r, c, found, rule, limit)
            close, index = found.within(limit, worst), found.index
    return _measured(reference, candidate, r, c, found, index, close, limit)


def _without_mask(r: Array, c: Array, found: Measure, rule: Rule, limit: float) -> Measure:
    """A mask of huge negative numbers sets a scale on which every real error would vanish."""
    # An added mask keeps the scores under it, and two masks may have been summed.
    flat, masked = r.reshape(-1), -found.peak / 4
    blocks = (widen(flat[at : at + kernel.BLOCK]) for at in range(0, flat.size, kernel.BLOCK))
    if sum(int(np.count_nonzero(block <= masked)) for block in blocks) == 0:
        return found
    rest = kernel.measure(r, c, rule.bounds, blank=masked)
    return rest if rest.peak < found.peak / 50 and not rest.within(limit) else found


def _measured(
    reference: Entry,
    candidate: Entry,
    r: Array,
    c: Array,
    found: Measure,
    index: int,
    close: bool,
    limit: float | None,
) -> Finding:
    kind = family(reference.dtype or "")
    before, after = element(r, index, kind), element(c, index, kind)
    reason: Reason = "values"
    if not found.max_abs:
        reason = "bits" if r.dtype == c.dtype else "dtype"
    elif found.max_abs == math.inf:
        reason = "nonfinite"
    position = []
    for length in reversed(r.shape):
        index, within = divmod(index, length or 1)
        position.append(within)
    return Finding(
        *_identity(reference),
        "close" if close else "different",
        reason,
        Side(_shared(reference.dtype), _shared(reference.shape), before),
        Side(_shared(candidate.dtype), _shared(candidate.shape), after),
        found.max_abs,
        _shared(tuple(position[::-1])) if r.size else None,
        found.rel_l2,
        ratio(found.max_abs, found.peak),
        max(-1.0, min(1.0, found.cosine))
        if found.reference_norm and found.candidate_norm
        else None,
        found.mismatches,
        limit,
    )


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
    value = array.item(index)
    if kind == "opaque":
        return str(value)
    return float(value) if kind == "float" else value if isinstance(value, int) else int(value)


def _identity(entry: Entry) -> tuple[int, int, Any, str | None, str, int, str | None]:
    model, name, module = _shared(entry.model), _shared(entry.name), _shared(entry.module)
    return entry.rank, entry.step, entry.kind, model, name, entry.call, module


@lru_cache(maxsize=2**15)
def _shared(value: Any) -> Any:
    """Return an equal name or shape that is already in use. A long run has a million findings."""
    return value


def _side(entry: Entry | None) -> Side | None:
    if entry is None:
        return None
    if entry.constant is None:
        return Side(_shared(entry.dtype), _shared(entry.shape), entry.gap)
    kind, text = entry.constant
    return Side(
        None, (), {"none": "None", "empty": "an empty nest", "str": repr(text)}.get(kind, text)
    )
