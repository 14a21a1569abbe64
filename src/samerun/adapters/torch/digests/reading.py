"""Triton functions that both kernels use: reading numbers, and the sketch's fixed random values."""

import math

import triton
import triton.language as tl

from samerun.adapters.torch.digests import layout
from samerun.core import digest

INFINITY = tl.constexpr(math.inf)
BLOCK, COLUMNS = tl.constexpr(digest.BLOCK), tl.constexpr(digest.COLUMNS)
_BYTE_VALUES = tl.constexpr(layout.BYTE_VALUES)
_JOB_WORDS = tl.constexpr(len(layout.Job._fields))


@triton.jit
def at(address, dtype: tl.constexpr):
    """Return a pointer. Tensors come as addresses, since Triton refuses many of torch's dtypes."""
    return address.to(tl.pointer_type(dtype))


@triton.jit
def read_job(jobs, number):
    """Return the fields of a `layout.Job`."""
    job = at(jobs, tl.int64) + number * _JOB_WORDS
    return (
        tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3), tl.load(job + 4),
        tl.load(job + 5), tl.load(job + 6), tl.load(job + 7), tl.load(job + 8), tl.load(job + 9),
    )  # fmt: skip


@triton.jit
def read(tables, address, offsets, inside, KIND: tl.constexpr, WORK: tl.constexpr):
    """Load numbers as `core.dtypes.widen` reads them. Those that are not `inside` are zero."""
    if KIND == "byte":
        codes = tl.load(at(address, tl.uint8) + offsets, mask=inside, other=0)
        byte_values = at(tables + 8 * _BYTE_VALUES, tl.float32)
        numbers = tl.load(byte_values + codes.to(tl.int32), mask=inside, other=0.0)
    elif KIND == "bfloat16":
        bits = tl.load(at(address, tl.uint16) + offsets, mask=inside, other=0)
        numbers = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        numbers = tl.load(at(address, KIND) + offsets, mask=inside, other=0)
    return numbers.to(WORK)


@triton.jit
def finite(numbers):
    """Return the numbers with zeros in place of NaN and the infinities."""
    return tl.where(tl.abs(numbers) < INFINITY, numbers, 0.0)


@triton.jit
def safe_scale(peak, WORK: tl.constexpr):
    """Return a power of two that keeps squares of numbers up to `peak` within range. It is 1 for
    all but extreme tensors, such as a mask that holds the lowest float."""
    if tl.float64 == WORK:
        limit, down, up = 2.0**450, 2.0**-600, 2.0**700
    else:
        limit, down, up = 2.0**50, 2.0**-78, 2.0**100
    one = tl.zeros_like(peak) + 1
    tiny = (peak > 0) & (peak * limit < 1)
    return tl.where(peak > limit, one * down, tl.where(tiny, one * up, one))


@triton.jit
def stripe_term(word, neighbour, key):
    """Return what one word of input, and the word beside it, add to a lane of XXH3's state."""
    keyed = word ^ key
    return (keyed & 0xFFFFFFFF) * (keyed >> 32) + neighbour


@triton.jit
def mix(state):
    """SplitMix64's output for a counter, as `core.digest.mix`."""
    state = state.to(tl.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def coordinate(stream, index, WORK: tl.constexpr):
    """Return one coordinate of `core.digest.quaternions`, before they are scaled to length 1."""
    counter = (tl.cast(stream, tl.int64) << 32) + index + 1
    return (mix(counter) >> 48).to(tl.int32).to(WORK) - 32767.5


@triton.jit
def quaternion(stream, index, count, WORK: tl.constexpr):
    """Return column `index` of `core.digest.quaternions(stream, count)`."""
    a, b = coordinate(stream, index, WORK), coordinate(stream, count + index, WORK)
    c = coordinate(stream, 2 * count + index, WORK)
    d = coordinate(stream, 3 * count + index, WORK)
    length = tl.sqrt(a * a + b * b + c * c + d * d)
    return a / length, b / length, c / length, d / length


@triton.jit
def sign(stream, index):
    """Return the sign of a coordinate."""
    return tl.where(coordinate(stream, index, tl.float32) > 0, 1.0, -1.0)
