"""What the host and the kernels agree on: how numbers are read, and where results lie."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from samerun.core.digest import BLOCK, COLUMNS, Summary, assemble, row_weights
from samerun.core.dtypes import Array, family, name_of, real_parts, widen
from samerun.core.rows import BUCKETS, with_mean

HASH_BLOCK_BYTES, HASH_SUM_BYTES = 1024, 64
"""XXH3 reduces each block of its input to eight 64-bit sums."""

RECORD_WORDS = 264
"""What a span leaves for the fold, in 64-bit words: a sketch of 4 x 64, then these figures."""
LOW, HIGH, SQUARES, NANS, ABOVE, BELOW, PLACES, UNIT = range(256, 264)

RESULT_BYTES = 3072
"""What a tensor sends to the host: a record for the whole of it, then these fields. A tensor that
is no larger is sent itself."""
HASH, MEAN_LOG_NORM, HAS_ROWS, LAST_STRIPE, ROW_SUMS = 264, 266, 267, 272, 280

ROW_BYTES = 24
"""What a row leaves for the fold: the log of its norm, and four projections of its direction."""

STRIPE_KEYS, SCRAMBLE_KEYS, FIRST_STATE, LAST_KEYS, LOW_KEYS, HIGH_KEYS = 0, 16, 24, 32, 40, 48
ROW_WEIGHTS, BYTE_VALUES = 56, 568
"""Where each table starts in `constants()`, in 64-bit words."""

_XXH3_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_XXH3_FIRST_STATE = (
    0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1,
)  # fmt: skip


class Numbers(NamedTuple):
    """How a dtype's elements are read. A complex element is two numbers."""

    kind: str
    """A dtype's name, or `byte` for any dtype of one byte, whose values come from a table."""
    size: int
    wide: bool
    """Whether sums are taken in float64, as the host takes them."""
    span: int
    """How many numbers one program reads: whole blocks of both the hash and the sketch."""


class Job(NamedTuple):
    """One tensor, as the kernels read it from a table of 64-bit words. Places are addresses."""

    values: int
    numbers: int
    size: int
    spans: int
    wide: int
    width: int
    """The length of a row, or 0 if the rows need no sketch."""
    hash_sums: int
    records: int
    rows: int
    result: int


@cache
def numbers_of(dtype: np.dtype[Any]) -> Numbers:
    """Say how the kernels read a dtype."""
    sample = np.zeros(1, dtype)
    sample = real_parts(sample) if family(name_of(dtype)) == "complex" else sample
    size = sample.itemsize
    kind = "byte" if size == 1 else name_of(sample.dtype)
    return Numbers(kind, size, widen(sample).itemsize == 8, BLOCK * max(1, 4 // size))


def constants(dtype: np.dtype[Any]) -> Array:
    """Return the bytes of the kernels' tables: XXH3's keys, the sketch's row weights and, for a
    dtype of one byte, its 256 values."""
    tables = [_XXH3_SECRET, np.array(_XXH3_FIRST_STATE, np.uint64).tobytes()]
    tables += [_XXH3_SECRET[start : start + 64] for start in (121, 11, 117)]
    tables.append(row_weights(np.dtype(np.float32)).tobytes())
    if dtype.itemsize == 1:
        tables.append(widen(np.arange(256, dtype=np.uint8).view(dtype)).tobytes())
    return np.frombuffer(bytearray().join(tables), np.uint8)


def read_result(result: Array, dtype: str, rows: int) -> Summary:
    """Turn the bytes that the fold has sent into a digest. `rows` counts the tensor's rows."""
    words, floats = result.view(np.uint64), result.view(np.float64)
    low, high, squares, *counts = floats[LOW:PLACES].tolist()
    nans, above, below = map(int, counts)
    summary = assemble(
        "{:016x}{:016x}".format(*words[HASH : HASH + 2].tolist()), dtype, low, high, squares,
        floats[:LOW].reshape(4, 64)[:, :COLUMNS], (nans, above, below), int(words[PLACES]), None,
    )  # fmt: skip
    if not (rows and words[HAS_ROWS]):
        return summary
    sums = floats[ROW_SUMS:].view(np.float32)[: 5 * min(rows, BUCKETS)]
    return summary._replace(rows=with_mean(sums, float(floats[MEAN_LOG_NORM])))
