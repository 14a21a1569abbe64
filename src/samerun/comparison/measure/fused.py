"""The fused pass, compiled by numba. Import it only when the work pays for that."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

from samerun.core.dtypes import Array, name_of

# The kernel tells the formats apart by these integer types.
_CARRIERS = {"float32": np.int32, "bfloat16": np.uint16, "float16": np.int16}
_STRIP = 2048
_INFINITY = 0x7F800000


def scan(reference: Array, candidate: Array, atol: float, rtol: float, block: int) -> Any:
    """Return one row of `kernel.Sums` for each block of two flat arrays."""
    table = np.zeros((-(-reference.size // block), 7))
    r, c = (array.view(_CARRIERS[name_of(array.dtype)]) for array in (reference, candidate))
    # Each mix of writable and read-only arrays would be compiled anew.
    r.flags.writeable = c.flags.writeable = False
    _scan(r, c, np.float32(atol), np.float32(rtol), block, table)
    return table.tolist()


def _bitcast(source: Any, target: Any) -> Any:
    def typer(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typer)


_as_float = _bitcast(types.int32, types.float32)
_as_bits = _bitcast(types.float32, types.int32)


@intrinsic  # type: ignore[untyped-decorator]
def _half_by_hardware(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), generate


def _has_half_instructions() -> bool:
    """Without them LLVM's conversion calls a missing library function, and aborts the process."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return bool(triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(","))


def _decode(word: Any) -> Any:
    """Return a stored word as float32. Compiled code calls `_decoder`'s choice in its place."""


@overload(_decode)  # type: ignore[untyped-decorator]
def _decoder(word: Any) -> Any:
    def single(word: Any) -> Any:
        return _as_float(word)

    def brain(word: Any) -> Any:
        return _as_float(np.int32(np.int32(word) << 16))

    def half_by_hardware(word: Any) -> Any:
        return _half_by_hardware(word)

    def half_by_software(word: Any) -> Any:
        magnitude = np.int32(np.int32(word & 0x7FFF) << 13)
        rebias = np.int32(0x70000000) if magnitude >= 0x0F800000 else np.int32(0x38000000)
        normal = np.int32(magnitude + rebias)
        tiny = _as_bits(np.float32(np.int32(word & 0x3FF)) * np.float32(2.0**-24))
        bits = tiny if magnitude < 0x00800000 else normal
        return _as_float(np.int32(bits | np.int32(np.int32(word) & np.int32(-0x80000000))))

    half = half_by_hardware if _has_half_instructions() else half_by_software
    return {types.int32: single, types.uint16: brain, types.int16: half}[word]


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _element(x: Any, y: Any, atol: Any, rtol: Any) -> Any:
    """Kept apart from the sums, whose permission to reassociate must not reach this."""
    r, c = _decode(x), _decode(y)
    size = np.int32(_as_bits(r) & 0x7FFFFFFF)
    # Matching NaNs and infinities count as zeros. An unmatched one shows in the maxima.
    keep = np.int32(0) if (size >= _INFINITY) & (_as_bits(r) == _as_bits(c)) else np.int32(-1)
    r, c = _as_float(np.int32(_as_bits(r) & keep)), _as_float(np.int32(_as_bits(c) & keep))
    gap = abs(c - r)
    return r, c, gap, np.int32(size & keep), np.int32(gap > atol + rtol * abs(r))


@njit(nogil=True, cache=True, fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _strip(reference: Any, candidate: Any, atol: Any, rtol: Any) -> Any:
    dd = rr = cc = rc = np.float32(0)
    # Maxima are taken over bits: those order as the magnitudes do, and they vectorise.
    worst = peak = suspects = np.int32(0)
    for i in range(reference.size):
        r, c, gap, size, suspect = _element(reference[i], candidate[i], atol, rtol)
        dd += gap * gap
        rr += r * r
        cc += c * c
        rc += r * c
        worst = max(worst, _as_bits(gap))
        peak = max(peak, size)
        suspects = np.int32(suspects + suspect)
    return dd, rr, cc, rc, worst, peak, suspects


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})  # type: ignore[untyped-decorator]
def _plain_strip(reference: Any, candidate: Any) -> Any:
    """Do what `_strip` does, in two thirds of the time, where there are no bounds and all is
    finite. Anything that is not shows in the maxima."""
    dd = rr = cc = rc = np.float32(0)
    worst = peak = suspects = np.int32(0)
    for i in range(reference.size):
        r, c = _decode(reference[i]), _decode(candidate[i])
        gap = c - r
        dd += gap * gap
        rr += r * r
        cc += c * c
        rc += r * c
        size = np.int32(_as_bits(gap) & 0x7FFFFFFF)
        worst = max(worst, size)
        peak = max(peak, np.int32(_as_bits(r) & 0x7FFFFFFF))
        suspects = np.int32(suspects + np.int32(size > 0))
    return dd, rr, cc, rc, worst, peak, suspects


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _scan(reference: Any, candidate: Any, atol: Any, rtol: Any, block: Any, table: Any) -> None:
    plain = True
    for start in range(0, reference.size, _STRIP):
        r, c = reference[start : start + _STRIP], candidate[start : start + _STRIP]
        if start % block == 0:
            plain = atol == 0 and rtol == 0
        if plain:
            dd, rr, cc, rc, worst, peak, suspects = _plain_strip(r, c)
            plain = max(worst, peak) < _INFINITY
        if not plain:
            dd, rr, cc, rc, worst, peak, suspects = _strip(r, c, atol, rtol)
        row = table[start // block]
        row[0] += dd
        row[1] += rr
        row[2] += cc
        row[3] += rc
        row[4] = max(row[4], _as_float(min(worst, np.int32(_INFINITY))))
        row[5] = max(row[5], _as_float(min(peak, np.int32(_INFINITY))))
        row[6] += suspects
