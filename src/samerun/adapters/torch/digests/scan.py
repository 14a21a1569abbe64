"""The kernels that read a tensor. Each program takes one span of it, and leaves the span's share of
the hash, the statistics, the sketch and the row sketch in scratch memory for `fold`."""

import triton
import triton.language as tl

from samerun.adapters.torch.digests import layout
from samerun.adapters.torch.digests.reading import (
    BLOCK,
    COLUMNS,
    INFINITY,
    at,
    finite,
    mix,
    quaternion,
    read,
    read_job,
    safe_scale,
    sign,
    stripe_term,
)
from samerun.core import digest, rows

_BLOCKS = tl.constexpr(digest.BLOCKS)
_DIRECTIONS = tl.constexpr(rows.DIRECTIONS)
_ROW_WEIGHTS = tl.constexpr(layout.ROW_WEIGHTS)
_RECORD_WORDS, _FIGURES = tl.constexpr(layout.RECORD_WORDS), tl.constexpr(layout.LOW)
_PLACES, _UNIT = tl.constexpr(layout.PLACES), tl.constexpr(layout.UNIT)
_LAST_STRIPE = tl.constexpr(layout.LAST_STRIPE)
_ARGUMENTS = [*layout.Job._fields, "tables", "first_span", "first_row", "end_row"]


@triton.jit(do_not_specialize=_ARGUMENTS)
def scan(
    tables: tl.int64, values: tl.int64, numbers: tl.int64, width: tl.int64, hash_sums: tl.int64,
    records: tl.int64, rows: tl.int64, result: tl.int64, first_span: tl.int64,
    first_row: tl.int64, end_row: tl.int64, KIND: tl.constexpr, SIZE: tl.constexpr,
    WORK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Scan some spans of one tensor, and the rows that start in them."""
    program = tl.program_id(0).to(tl.int64)
    _scan_span(
        tables, values, numbers, hash_sums, records, result, first_span + program,
        KIND, SIZE, WORK, SPAN,
    )  # fmt: skip
    start = first_row + 32 * program
    while start < end_row:
        _scan_rows(tables, values, numbers, width, rows, start, end_row, KIND, SIZE, WORK)
        start += 32 * tl.num_programs(0)


@triton.jit(do_not_specialize=["tables", "jobs", "first"])
def scan_small(
    tables: tl.int64, jobs: tl.int64, first: tl.int64, KIND: tl.constexpr, SIZE: tl.constexpr,
    WORK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Scan many tensors of one span each."""
    values, numbers, _, _, _, width, hash_sums, records, rows, result = read_job(
        jobs, first + tl.program_id(0)
    )
    start = tl.zeros_like(numbers)
    _scan_span(tables, values, numbers, hash_sums, records, result, start, KIND, SIZE, WORK, SPAN)
    end_row = tl.where(width > 0, numbers // tl.maximum(width, 1), 0)
    while start < end_row:
        _scan_rows(tables, values, numbers, width, rows, start, end_row, KIND, SIZE, WORK)
        start += 32


@triton.jit
def _scan_span(
    tables, values, numbers, hash_sums, records, result, span, KIND: tl.constexpr,
    SIZE: tl.constexpr, WORK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    first = span * SPAN
    start, count = values + first * SIZE, tl.minimum(numbers - first, SPAN).to(tl.int32)
    for part in tl.static_range(SPAN * SIZE // (COLUMNS * 1024)):
        _hash_blocks(tables, values, numbers * SIZE, hash_sums, first * SIZE // 1024 + part * 61)
    if first + SPAN >= numbers:  # the hash ends on the last 64 bytes, wherever they start
        byte = tl.arange(0, 64)
        last = tl.load(at(values + numbers * SIZE - 64, tl.uint8) + byte)
        tl.store(at(result + 8 * _LAST_STRIPE, tl.uint8) + byte, last)

    record = at(records, tl.float64) + span * _RECORD_WORDS
    one = tl.full((), 1, WORK)
    low, high, clean = _sketch(tables, start, count, first // BLOCK, record, one, KIND, WORK)
    scale = safe_scale(tl.maximum(tl.maximum(-low, high), 0.0), WORK)
    if scale != 1:
        tl.debug_barrier()  # the second pass writes over the first
        _sketch(tables, start, count, first // BLOCK, record, scale, KIND, WORK)
    tl.store(record + _FIGURES, low.to(tl.float64))
    tl.store(record + _FIGURES + 1, high.to(tl.float64))
    tl.store(record + _UNIT, 1 / scale.to(tl.float64))
    _count_nonfinite(tables, start, tl.where(clean, 0, count), first, record, KIND, WORK)


@triton.jit
def _hash_blocks(tables, values, size, hash_sums, first_block):
    """Store XXH3's eight sums for each of 61 blocks. They leave out the stripe of 64 bytes that
    holds the tensor's last byte. Even and odd lanes stand apart, as each adds the other's input."""
    block, lane = tl.arange(0, 64)[:, None], 2 * tl.arange(0, 4)[None, :]
    stripes = tl.minimum((size - 1) // 64 - 16 * first_block, 61 * 16).to(tl.int32)
    words, keys = at(values + 1024 * first_block, tl.uint64), at(tables, tl.uint64)
    even_sums, odd_sums = tl.zeros((64, 4), tl.uint64), tl.zeros((64, 4), tl.uint64)
    for stripe in tl.static_range(16):
        inside = 16 * block + stripe < stripes
        even = tl.load(words + (16 * block + stripe) * 8 + lane, mask=inside, other=0)
        odd = tl.load(words + (16 * block + stripe) * 8 + lane + 1, mask=inside, other=0)
        even_sums += tl.where(inside, stripe_term(even, odd, tl.load(keys + stripe + lane)), 0)
        odd_sums += tl.where(inside, stripe_term(odd, even, tl.load(keys + stripe + lane + 1)), 0)
    sums = at(hash_sums + 64 * first_block, tl.uint64) + 8 * block + lane
    tl.store(sums, even_sums, mask=block < 61)
    tl.store(sums + 1, odd_sums, mask=block < 61)


@triton.jit
def _sketch(
    tables, start, count, first_block, record, scale, KIND: tl.constexpr, WORK: tl.constexpr
):
    """Store the sketch and the sum of squares of a span's finite numbers, times `scale`. Return
    their range, and whether all numbers are finite."""
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 64)
    weights = at(tables + 8 * _ROW_WEIGHTS, tl.float32)
    low, high = tl.full((16, 64), INFINITY, WORK), tl.full((16, 64), -INFINITY, WORK)
    squares, seen = tl.zeros((16, 64), WORK), tl.zeros((16, 64), tl.int32)
    s0, s1 = tl.zeros((64,), WORK), tl.zeros((64,), WORK)
    s2, s3 = tl.zeros((64,), WORK), tl.zeros((64,), WORK)
    for block in range(tl.cdiv(count, BLOCK)):
        w0, w1 = tl.zeros((16, 64), WORK), tl.zeros((16, 64), WORK)
        w2, w3 = tl.zeros((16, 64), WORK), tl.zeros((16, 64), WORK)
        for top in range(0, tl.minimum(256, tl.cdiv(count - block * BLOCK, COLUMNS)), 16):
            offsets = block * BLOCK + (top + row) * COLUMNS + column[None, :]
            inside = (column[None, :] < COLUMNS) & (offsets < count)
            x = read(tables, start, offsets, inside, KIND, WORK)
            good = inside & (tl.abs(x) < INFINITY)
            low = tl.minimum(low, tl.where(good, x, INFINITY))
            high = tl.maximum(high, tl.where(good, x, -INFINITY))
            seen += good.to(tl.int32)
            x = tl.where(good, x * scale, 0.0)
            squares += x * x
            w0 += x * tl.load(weights + top + row)
            w1 += x * tl.load(weights + 256 + top + row)
            w2 += x * tl.load(weights + 512 + top + row)
            w3 += x * tl.load(weights + 768 + top + row)
        chunk, place = (first_block + block) // _BLOCKS, (first_block + block) % _BLOCKS
        signs = sign(2**30 + chunk, 64 * place + column)
        t0, t1 = tl.sum(w0, 0) * signs, tl.sum(w1, 0) * signs
        t2, t3 = tl.sum(w2, 0) * signs, tl.sum(w3, 0) * signs
        a, b, c, d = quaternion(chunk + 1, place, _BLOCKS, tl.float64)
        a, b, c, d = a.to(WORK), b.to(WORK), c.to(WORK), d.to(WORK)
        s0 += a * t0 - b * t1 - c * t2 - d * t3
        s1 += b * t0 + a * t1 - d * t2 + c * t3
        s2 += c * t0 + d * t1 + a * t2 - b * t3
        s3 += d * t0 - c * t1 + b * t2 + a * t3
    tl.store(record + column, s0.to(tl.float64))
    tl.store(record + 64 + column, s1.to(tl.float64))
    tl.store(record + 128 + column, s2.to(tl.float64))
    tl.store(record + 192 + column, s3.to(tl.float64))
    tl.store(record + _FIGURES + 2, tl.sum(tl.sum(squares, 0).to(tl.float64)))
    return tl.min(low), tl.max(high), tl.sum(seen) == count


@triton.jit
def _count_nonfinite(tables, start, count, first, record, KIND: tl.constexpr, WORK: tl.constexpr):
    """Store how many numbers are NaN, +inf and -inf, and `core.digest.places_sum` of them."""
    word, bit = tl.arange(0, 16), tl.arange(0, 64)[None, :]
    nans, above = tl.zeros((16,), tl.int32), tl.zeros((16,), tl.int32)
    below, places = tl.zeros((16,), tl.int32), tl.zeros((16,), tl.uint64)
    for top in range(0, count, 1024):
        offsets = top + 64 * word[:, None] + bit
        x = read(tables, start, offsets, offsets < count, KIND, WORK)
        counter = 3 * ((first + top) // 64 + word) + 1
        nans += tl.sum((x != x).to(tl.int32), 1)
        above += tl.sum((x == INFINITY).to(tl.int32), 1)
        below += tl.sum((x == -INFINITY).to(tl.int32), 1)
        places += _place_terms(x != x, bit, counter) + _place_terms(x == INFINITY, bit, counter + 1)
        places += _place_terms(x == -INFINITY, bit, counter + 2)
    tl.store(record + _FIGURES + 3, tl.sum(nans).to(tl.float64))
    tl.store(record + _FIGURES + 4, tl.sum(above).to(tl.float64))
    tl.store(record + _FIGURES + 5, tl.sum(below).to(tl.float64))
    tl.store(at(record, tl.uint64) + _PLACES, tl.sum(places))


@triton.jit
def _place_terms(marked, bit, counter):
    words = tl.sum(marked.to(tl.uint64) << bit.to(tl.uint64), 1)
    return tl.where(words != 0, mix(mix(counter) ^ words), 0)


@triton.jit
def _scan_rows(
    tables, values, numbers, width, rows, first_row, end_row, KIND: tl.constexpr,
    SIZE: tl.constexpr, WORK: tl.constexpr,
):  # fmt: skip
    """Store the log of the norm, and the four projections of the direction, of up to 32 rows."""
    row = first_row + tl.arange(0, 32)
    wanted, scale = row < end_row, tl.full((32,), 1, WORK)
    peak, squares, p0, p1, p2, p3 = _row_sums(tables, values, width, row, wanted, scale, KIND, WORK)
    scale = safe_scale(peak, WORK)
    if tl.max((scale != 1).to(tl.int32)):
        peak, squares, p0, p1, p2, p3 = _row_sums(
            tables, values, width, row, wanted, scale, KIND, WORK
        )
    norm = tl.sqrt(tl.where(squares > 0, squares, 1.0).to(tl.float64))
    logs = tl.where(squares > 0, tl.log(norm) - tl.log(scale.to(tl.float64)), -INFINITY)
    tl.store(at(rows, tl.float64) + row, logs, mask=wanted)
    projections = at(rows + 8 * (numbers // width), tl.float32) + 4 * row
    tl.store(projections, (p0 / norm).to(tl.float32), mask=wanted)
    tl.store(projections + 1, (p1 / norm).to(tl.float32), mask=wanted)
    tl.store(projections + 2, (p2 / norm).to(tl.float32), mask=wanted)
    tl.store(projections + 3, (p3 / norm).to(tl.float32), mask=wanted)


@triton.jit
def _row_sums(tables, values, width, row, wanted, scale, KIND: tl.constexpr, WORK: tl.constexpr):
    peak, squares = tl.zeros((32, 32), WORK), tl.zeros((32, 32), WORK)
    p0, p1 = tl.zeros((32, 32), WORK), tl.zeros((32, 32), WORK)
    p2, p3 = tl.zeros((32, 32), WORK), tl.zeros((32, 32), WORK)
    for left in range(0, width, 32):
        column = left + tl.arange(0, 32)[None, :]
        inside = wanted[:, None] & (column < width)
        x = finite(read(tables, values, row[:, None] * width + column, inside, KIND, WORK))
        peak = tl.maximum(peak, tl.abs(x))
        x *= scale[:, None]
        squares += x * x
        a, b, c, d = quaternion(2**28, column % _DIRECTIONS, tl.minimum(width, _DIRECTIONS), WORK)
        p0 += x * a.to(tl.float32)
        p1 += x * b.to(tl.float32)
        p2 += x * c.to(tl.float32)
        p3 += x * d.to(tl.float32)
    return (
        tl.max(peak, 1),
        tl.sum(squares, 1),
        tl.sum(p0, 1),
        tl.sum(p1, 1),
        tl.sum(p2, 1),
        tl.sum(p3, 1),
    )
