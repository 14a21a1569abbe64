"""The kernel that combines what `scan` has left of many tensors into their digests."""

import triton
import triton.language as tl

from samerun.adapters.torch.digests import layout
from samerun.adapters.torch.digests.reading import INFINITY, at, read_job, sign, stripe_term
from samerun.core.rows import BUCKETS

_BUCKETS = tl.constexpr(BUCKETS)
_RECORD_WORDS, _FIGURES = tl.constexpr(layout.RECORD_WORDS), tl.constexpr(layout.LOW)
_PLACES, _UNIT = tl.constexpr(layout.PLACES), tl.constexpr(layout.UNIT)
_HASH, _LAST_STRIPE = tl.constexpr(layout.HASH), tl.constexpr(layout.LAST_STRIPE)
_MEAN_LOG_NORM, _HAS_ROWS = tl.constexpr(layout.MEAN_LOG_NORM), tl.constexpr(layout.HAS_ROWS)
_ROW_SUMS = tl.constexpr(layout.ROW_SUMS)
_SCRAMBLE_KEYS, _FIRST_STATE = tl.constexpr(layout.SCRAMBLE_KEYS), tl.constexpr(layout.FIRST_STATE)
_LAST_KEYS, _LOW_KEYS = tl.constexpr(layout.LAST_KEYS), tl.constexpr(layout.LOW_KEYS)
_HIGH_KEYS = tl.constexpr(layout.HIGH_KEYS)


@triton.jit(do_not_specialize=["tables", "jobs"])
def fold(tables: tl.int64, jobs: tl.int64):
    """Two programs for each tensor: one ends the hash, and the other adds up the rest."""
    _, numbers, size, spans, wide, width, hash_sums, records, rows, result = read_job(
        jobs, tl.program_id(0)
    )
    if tl.program_id(1) == 0:
        _fold_hash(at(tables, tl.uint64), at(hash_sums, tl.uint64), size, at(result, tl.uint64))
    else:
        peak = _fold_records(at(records, tl.float64), spans, at(result, tl.float64))
        if width > 0:
            _fold_rows(rows, numbers // width, _vanishing(peak, wide), result)


@triton.jit
def _fold_hash(keys, sums, size, result):
    """XXH3 scrambles its state after each block, so this part of it cannot run in parallel."""
    lane, blocks = tl.arange(0, 8), (size - 1) // 1024
    state, key = tl.load(keys + _FIRST_STATE + lane), tl.load(keys + _SCRAMBLE_KEYS + lane)
    for group in range(blocks // 32):  # unrolled, so that the loads need not wait for the state
        for block in tl.static_range(32):
            state = _scramble(state + tl.load(sums + 8 * (32 * group + block) + lane), key)
    for block in range(blocks - blocks % 32, blocks):
        state = _scramble(state + tl.load(sums + 8 * block + lane), key)
    state += tl.load(sums + 8 * blocks + lane)
    last = result + _LAST_STRIPE
    state += stripe_term(
        tl.load(last + lane), tl.load(last + (lane ^ 1)), tl.load(keys + _LAST_KEYS + lane)
    )
    size = size.to(tl.uint64)
    high_start = (size * 0xC2B2AE3D27D4EB4F) ^ 0xFFFFFFFFFFFFFFFF
    tl.store(result + _HASH, _merge(state, keys + _HIGH_KEYS, high_start))
    tl.store(result + _HASH + 1, _merge(state, keys + _LOW_KEYS, size * 0x9E3779B185EBCA87))


@triton.jit
def _scramble(state, key):
    return (state ^ (state >> 47) ^ key) * 0x9E3779B1


@triton.jit
def _merge(state, keys, start):
    even, odd = tl.split(tl.reshape(state ^ tl.load(keys + tl.arange(0, 8)), (4, 2)))
    total = start + tl.sum((even * odd) ^ tl.umulhi(even, odd))
    total = (total ^ (total >> 37)) * 0x165667919E3779F9
    return total ^ (total >> 32)


@triton.jit
def _fold_records(records, spans, result):
    """Store the range, the counts, and the sums over the peak. Return the peak."""
    low, high = tl.full((256,), INFINITY, tl.float64), tl.full((256,), -INFINITY, tl.float64)
    places = tl.zeros((256,), tl.uint64)
    for first in range(0, spans, 256):
        span = first + tl.arange(0, 256)
        record, inside = records + span * _RECORD_WORDS, span < spans
        low = tl.minimum(low, tl.load(record + _FIGURES, mask=inside, other=INFINITY))
        high = tl.maximum(high, tl.load(record + _FIGURES + 1, mask=inside, other=-INFINITY))
        places += tl.load(at(record, tl.uint64) + _PLACES, mask=inside, other=0)
    least, most = tl.min(low), tl.max(high)
    peak = tl.maximum(tl.maximum(-least, most), 0.0)

    cell, kind = tl.arange(0, 256), tl.arange(0, 4)
    sketch, squares = tl.zeros((8, 256), tl.float64), tl.zeros((8, 1), tl.float64)
    counts = tl.zeros((8, 4), tl.float64)
    for first in range(0, spans, 8):
        part = first + tl.arange(0, 8)[:, None]
        parts, present = records + part * _RECORD_WORDS, part < spans
        own = tl.load(parts + _FIGURES + 2, mask=present, other=0.0)
        unit = tl.load(parts + _UNIT, mask=own > 0, other=0.0)
        factor = unit / tl.where(own > 0, peak, 1.0)
        squares += own * factor * factor
        sketch += tl.load(parts + cell[None, :], mask=present, other=0.0) * factor
        counts += tl.load(
            parts + _FIGURES + 3 + kind[None, :], mask=present & (kind < 3), other=0.0
        )
    tl.store(result + cell, tl.sum(sketch, 0))
    tl.store(result + _FIGURES, least)
    tl.store(result + _FIGURES + 1, most)
    tl.store(result + _FIGURES + 2, tl.sum(squares))
    tl.store(result + _FIGURES + 3 + kind, tl.sum(counts, 0), mask=kind < 3)
    tl.store(at(result, tl.uint64) + _PLACES, tl.sum(places))
    return peak


@triton.jit
def _vanishing(peak, wide):
    """Return the log of the norm below which the host's squares underflow, so that it takes a row
    for zeros. It sums in the tensor's own precision, or in float64 over an extreme peak."""
    usual = (peak == 0) | ((peak > 1e-15) & (peak < 1e15))
    return tl.where(usual & (wide == 0), -52.0, tl.log(tl.where(usual, 1.0, peak)) - 372.5)


@triton.jit
def _fold_rows(rows, count, vanishing, result):
    """Store the sums of `core.rows.sketch_rows`."""
    logs, projections = at(rows, tl.float64), at(rows + 8 * count, tl.float32)
    used, floor = _median(logs, count, vanishing)
    tl.store(at(result, tl.int64) + _HAS_ROWS, used)
    if used > 0:
        bucket, axis = tl.arange(0, 64), tl.arange(0, 4)
        sums = tl.zeros((4, 64, 4), tl.float64)
        rises, signed_rises = tl.zeros((4, 64), tl.float64), tl.zeros((4, 64), tl.float64)
        signs = tl.zeros((4, 64), tl.float64)
        for first in range(0, count, 4 * _BUCKETS):
            row = first + _BUCKETS * tl.arange(0, 4)[:, None] + bucket[None, :]
            inside = (bucket[None, :] < _BUCKETS) & (row < count)
            rise = tl.load(logs + row, mask=inside, other=-INFINITY) - floor
            own_sign = tl.where(inside, sign(2**29, row % 4096), 0.0)
            cells = projections + 4 * row[:, :, None] + axis[None, None, :]
            weight = own_sign * tl.exp(tl.minimum(rise, 0.0))
            sums += tl.load(cells, mask=inside[:, :, None], other=0.0) * weight[:, :, None]
            rises += tl.maximum(rise, 0.0)
            signed_rises += tl.maximum(rise, 0.0) * own_sign
            signs += own_sign
        mean = tl.sum(rises) / count
        stored = at(result + 8 * _ROW_SUMS, tl.float32) + 5 * bucket
        tl.store(
            stored[:, None] + axis[None, :], tl.sum(sums, 0).to(tl.float32),
            mask=bucket[:, None] < _BUCKETS,
        )  # fmt: skip
        centred = tl.sum(signed_rises - mean * signs, 0)
        tl.store(stored + 4, centred.to(tl.float32), mask=bucket < _BUCKETS)
        tl.store(at(result, tl.float64) + _MEAN_LOG_NORM, floor + mean)


@triton.jit
def _median(logs, count, vanishing):
    """Count the values above `vanishing`, and find their upper median. Each pass halves the
    interval that holds it, and then shrinks that to values which occur."""
    zeros, _, low = _split(logs, count, vanishing)
    _, high, _ = _split(logs, count, tl.full((), INFINITY, tl.float64))
    rank = zeros + (count - zeros) // 2
    while low < high:
        middle = (low + high) / 2
        below, under, over = _split(logs, count, tl.where(middle < high, middle, low))
        low, high = tl.where(below > rank, low, over), tl.where(below > rank, under, high)
    return count - zeros, low


@triton.jit
def _split(logs, count, pivot):
    """Count the values up to `pivot`. Also return the largest of those, and the least other."""
    below = tl.zeros((1024,), tl.int32)
    under, over = tl.full((1024,), -INFINITY, tl.float64), tl.full((1024,), INFINITY, tl.float64)
    for first in range(0, count, 1024):
        row = first + tl.arange(0, 1024)
        value = tl.load(logs + row, mask=row < count, other=INFINITY)
        is_below = (value <= pivot) & (row < count)
        below += is_below.to(tl.int32)
        under = tl.maximum(under, tl.where(is_below, value, -INFINITY))
        over = tl.minimum(over, tl.where(is_below, INFINITY, value))
    return tl.sum(below.to(tl.int64)), tl.max(under), tl.min(over)
