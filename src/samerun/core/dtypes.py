"""Dtypes by name, including those that NumPy gets from ml_dtypes."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from samerun.core.errors import FormatError

Array = NDArray[Any]
Family = Literal["float", "complex", "integer", "opaque"]

_OPAQUE_NAME = re.compile(r"[<|][SUV]\d{1,9}|<[Mm]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?")
"""NumPy crashes on a unit of zero days, so that is no name."""
_NUMERIC_NAME = re.compile(r"bool|(u?int|b?float|b?complex)\d\w*")

BFLOAT16_BITS = np.dtype([("bfloat16", "V2")])
"""Stands in for bfloat16, which NumPy knows only once ml_dtypes has loaded. That takes about a
second. `widen` and the comparison kernel read it, and NumPy refuses to compute with it."""


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Return the name under which a little-endian `dtype` is stored."""
    if dtype == BFLOAT16_BITS:
        return "bfloat16"
    return dtype.name if _NUMERIC_NAME.fullmatch(dtype.name) else dtype.str


@cache
def by_name(name: str) -> np.dtype[Any]:
    """Invert `name_of`. A name from a file can never give an object dtype."""
    if _NUMERIC_NAME.fullmatch(name) or _OPAQUE_NAME.fullmatch(name):
        if name not in np.sctypeDict and name[0].isalpha():
            import ml_dtypes  # noqa: F401  It registers its names, and takes a second to load.
        try:
            return np.dtype(name)
        except (TypeError, ValueError):
            pass
    raise FormatError(f"the dtype {name[:40]!r} is not known here")


@cache
def unconverted(name: str) -> np.dtype[Any]:
    """Return what `by_name` does, but `BFLOAT16_BITS` for bfloat16."""
    return BFLOAT16_BITS if name == "bfloat16" else by_name(name)


@cache
def family(name: str) -> Family:
    """Say how values of a dtype compare. Opaque ones (text, dates) are only equal or not."""
    if not _NUMERIC_NAME.fullmatch(name):
        return "opaque"
    if "complex" in name:
        return "complex"
    return "float" if "float" in name else "integer"


def as_bytes(array: Array) -> Array:
    """View a contiguous array as its bytes."""
    return array.reshape(-1).view(np.uint8)


def from_bytes(
    buffer: Any, dtype: str, shape: Sequence[int], offset: int, length: int, bits: bool = False
) -> Array:
    """View `length` bytes of `buffer` as an array, refusing a shape that does not fit them. With
    `bits`, bfloat16 comes as `BFLOAT16_BITS`."""
    item = unconverted(dtype) if bits else by_name(dtype)
    if math.prod(shape) * item.itemsize != length:
        raise FormatError(f"{length} bytes do not hold a {dtype} tensor of shape {tuple(shape)}")
    try:
        return np.ndarray(shape, item, buffer, offset)
    except (TypeError, ValueError) as error:
        raise FormatError(f"a {dtype} tensor of shape {tuple(shape)}: {error}") from error


def widen(array: Array) -> Array:
    """Return a real array as float32 where that is exact, and otherwise as float64."""
    dtype = array.dtype
    if dtype.char in "fd" and dtype.itemsize > 2:
        return array
    if name_of(dtype) == "bfloat16":
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype.itemsize <= 2 and family(name_of(dtype)) == "float":
        # A table is two to twenty times faster than NumPy's cast from these types.
        return _float_table(dtype).take(array.view(f"u{dtype.itemsize}"), mode="wrap")
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if dtype.itemsize <= 2 else np.float64)


def number_at(array: Array, index: int) -> Any:
    """Return the element at a flat index as a Python value."""
    if name_of(array.dtype) == "bfloat16":
        return widen(array.reshape(-1)[index : index + 1]).item()
    return array.item(index)


def real_parts(array: Array) -> Array:
    """View a flat complex array as real numbers, two for each element."""
    name = name_of(array.dtype)
    part = "bfloat16" if name == "bcomplex32" else f"float{array.dtype.itemsize * 4}"
    return array.view(by_name(part))


@cache
def _float_table(dtype: np.dtype[Any]) -> Array:
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float32)
