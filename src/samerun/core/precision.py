"""How coarse each floating-point format is."""

_MANTISSA_BITS = {
    "float128": 63,
    "float64": 52,
    "float32": 23,
    "tfloat32": 10,
    "float16": 10,
    "bfloat16": 7,
    "complex256": 63,
    "complex128": 52,
    "complex64": 23,
    "complex32": 10,
    "bcomplex32": 7,
}


def mantissa_bits(dtype: str | None) -> int | None:
    """Return the stored bits of a float format's mantissa, or None for any other dtype."""
    if dtype in _MANTISSA_BITS:
        return _MANTISSA_BITS[dtype]
    if dtype and dtype.startswith("float") and "_e" in dtype:
        digit = dtype.partition("m")[2][:1]  # as in float8_e4m3fn
        return int(digit) if digit.isdecimal() else None
    return None


def coarser(first: str | None, second: str | None) -> str | None:
    """Return the coarser of two float formats. Anything else counts as no format at all."""
    if first == second:
        return first if mantissa_bits(first) is not None else None
    one, other = mantissa_bits(first), mantissa_bits(second)
    if other is None:
        return None if one is None else first
    return second if one is None or other < one else first
