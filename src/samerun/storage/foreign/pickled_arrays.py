"""The calls by which torch and NumPy pickle their arrays, read with NumPy alone.

Each function raises `ValueError` or `TypeError` for arguments that the library would not write.
"""

import codecs
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samerun.adapters.nests import MAX_DEPTH
from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.storage.foreign.pickles import Instance, Name, Persistent, Span, fields
from samerun.storage.in_memory import scratch_array

DENSE_BYTES = 256 * 2**20
"""As in a recording, a sparse tensor that would be larger than this is kept in its parts."""
_PIECE = 2**22
_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexDouble": "complex128", "ComplexFloat": "complex64", "Untyped": "uint8",
    "QUInt8": "uint8", "QInt8": "int8", "QInt32": "int32",
}  # fmt: skip

Storages = Callable[[str], Array]
"""Gives the bytes of the storage that a key names."""


class Lazy(NamedTuple):
    """An array that is read when it is compared."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fetch: Callable[[], Array]


def lengths(value: Any) -> tuple[int, ...]:
    """Return a shape, strides or offsets, given as a tuple or a `torch.Size`."""
    if isinstance(value, Instance) and value.path == "torch.Size":
        (value,) = value.args
    if len(value) > 64 or not all(type(n) is int and 0 <= n < 2**62 for n in value):
        raise ValueError("an array has an impossible shape")
    return tuple(value)


def torch_dtype(name: Name) -> np.dtype[Any]:
    """Return the dtype of `torch.float32` or `torch.FloatStorage`. Packed ones give their bits."""
    short = name.path.rpartition(".")[2]
    if short.startswith(("bits", "float4", "QUInt4", "QUInt2")) or short[-4:-1] == "int":
        return np.dtype({"int8": "i1", "bits16": "u2"}.get(short, "u1"))
    return dtypes.by_name(_STORAGE_DTYPES.get(short.removesuffix("Storage"), short))


def storage(reference: Persistent, storages: Storages) -> Array:
    """Return a torch storage as a flat array."""
    kind, cls, key, _, count, *view = reference.key
    if kind != "storage" or not isinstance(key, str):
        raise ValueError("the pickle refers to something that is no storage")
    dtype, content = torch_dtype(cls), storages(key)
    if (needed := lengths([count])[0] * dtype.itemsize) > content.size:
        raise ValueError(f"a storage claims {needed:,} bytes, and holds {content.size:,}")
    whole = content[:needed].view(dtype)
    if view and view[0] is not None:  # before torch 0.4, a storage could be a part of another
        start, length = lengths(view[0][1:])
        return whole[start : start + length]
    return whole


def strided(flat: Array, offset: Any, shape: Any, strides: Any) -> Array:
    """Return a view of a storage. NumPy refuses one that reaches outside it."""
    shape, size = lengths(shape), flat.itemsize
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    steps = lengths(strides)
    (start,) = lengths([offset])
    if start + sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) >= flat.size:
        raise ValueError(f"a tensor of shape {list(shape)} reaches outside its storage")
    return np.ndarray(
        shape, flat.dtype, flat.view(np.uint8), start * size, [s * size for s in steps]
    )


def at_hand(array: Array) -> Lazy:
    """Wrap an array that is mapped already."""
    return Lazy(array.dtype, array.shape, lambda: array)


def tensor(call: Instance, storages: Storages) -> Lazy:
    """Read `_rebuild_tensor`, or its second or third version."""
    flat, rest = storage(call.args[0], storages), call.args[6:]
    if call.path.endswith("v3"):
        flat, rest = flat.view(torch_dtype(rest[0])), rest[1:]
    array, flags = strided(flat, *call.args[1:4]), fields(rest[0]) if rest else {}
    if not (flags.get("conj") or flags.get("neg")):
        return at_hand(array)

    def resolved() -> Array:
        out = scratch_array(array.shape, array.dtype)
        (np.conjugate if flags.get("conj") else np.positive)(array, out=out)
        return np.negative(out, out=out) if flags.get("neg") else out

    return Lazy(array.dtype, array.shape, resolved)


def quantised(call: Instance, storages: Storages, read: Callable[[Any], Array]) -> Lazy | None:
    """Read `_rebuild_qtensor` as the numbers that it stands for, unless they are packed."""
    if "x" in call.args[0].key[1].path:
        return None
    codes = strided(storage(call.args[0], storages), *call.args[1:4])
    _, scale, zero, *axis = call.args[4]
    shape = [1] * codes.ndim
    if axis:
        shape[axis[0]] = codes.shape[axis[0]]
        scale, zero = read(scale), read(zero)
    elif not (isinstance(scale, float) and isinstance(zero, int)):
        raise ValueError("a quantised tensor has no scale")
    scale, zero = np.reshape(scale, shape), np.reshape(zero, shape).astype(np.float64, copy=False)

    def numbers() -> Array:
        out = scratch_array(codes.shape, np.dtype(np.float32))
        with np.errstate(all="ignore"):
            np.subtract(codes, zero, out=out, casting="unsafe")
            factor = scale if axis else scale.astype(np.float32)  # as torch rounds
            return np.multiply(out, factor, out=out, casting="unsafe")

    return Lazy(np.dtype(np.float32), codes.shape, numbers)


def sparse(call: Instance, read: Callable[[Any], Array]) -> Lazy | dict[str, Array]:
    """Read `_rebuild_sparse_tensor` as a dense array or, if that is too large, in its parts."""
    layout, data = call.args[0].args[0].removeprefix("torch.sparse_"), call.args[1]
    count = 2 if layout == "coo" else 3
    *indices, values = map(read, data[:count])
    shape = lengths(data[count])
    if math.prod(shape) * values.itemsize > DENSE_BYTES:
        names = ["indices"] if layout == "coo" else ["compressed_indices", "plain_indices"]
        if layout == "coo" and data[3:] != (True,):
            unique, inverse = np.unique(indices[0], axis=1, return_inverse=True)
            summed = np.zeros((unique.shape[1], *values.shape[1:]), values.dtype)
            np.add.at(summed, inverse.reshape(-1), values)
            indices, values = [unique], summed
        return {
            **dict(zip(names, indices, strict=True)),
            "values": values,
            "shape": np.array(shape),
        }

    def dense() -> Array:
        out = scratch_array(shape, values.dtype)
        out[...] = 0
        if layout == "coo":
            with np.errstate(all="ignore"):
                np.add.at(out[None], (np.zeros(len(values), int), *indices[0]), values)
            return out
        for batch in np.ndindex(indices[0].shape[:-1]) if out.size and values.size else ():
            starts, minor, part, plane = (
                indices[0][batch],
                indices[1][batch],
                values[batch],
                out[batch],
            )
            major = np.searchsorted(starts, np.arange(len(minor)), side="right") - 1
            if layout[0] == "b":
                (rows, columns), (high, wide) = plane.shape[:2], part.shape[1:3]
                blocks = (rows // high, high, columns // wide, wide, *plane.shape[2:])
                plane = plane.reshape(blocks).swapaxes(1, 2)
            plane[(major, minor) if layout[-1] == "r" else (minor, major)] = part
        return out

    return Lazy(values.dtype, shape, dense)


def byte_string(value: Any) -> Lazy | None:
    """Return bytes in any protocol's spelling, or None for any other value."""
    wrapped = isinstance(value, Instance) and value.path in ("builtins.bytes", "builtins.bytearray")
    if wrapped and len(value.args) < 2:
        value = value.args[0] if value.args else b""
    if isinstance(value, Instance):
        encodes = value.path in ("_codecs.encode", "builtins.bytearray")
        if not (encodes and value.args[1:] in (("latin1",), ("latin-1",))):
            return None
        value = value.args[0]
        if isinstance(value, Span) and value.text:
            return _latin_1(value.data)
        value = value.encode("latin-1") if isinstance(value, str) else None
    if isinstance(value, Span) and not value.text:
        return at_hand(value.data)
    return at_hand(np.frombuffer(value, np.uint8)) if isinstance(value, bytes) else None


def _latin_1(text: Array) -> Lazy:
    """Protocol 2, which torch uses, has no bytes: it writes them as the UTF-8 of their Latin-1."""
    pieces = [text[start : start + _PIECE] for start in range(0, text.size, _PIECE)]
    size = sum(int(np.count_nonzero(piece >> 6 != 2)) for piece in pieces)

    def decoded() -> Array:
        out, at = scratch_array((size,), np.dtype(np.uint8)), 0
        for part in codecs.iterdecode((piece.tobytes() for piece in pieces), "utf-8"):
            out[at : (at := at + len(part))] = np.frombuffer(part.encode("latin-1"), np.uint8)
        return out

    return Lazy(np.dtype(np.uint8), (size,), decoded)


def numpy_dtype(call: Instance, known: dict[int, np.dtype[Any]], depth: int = 0) -> np.dtype[Any]:
    """Read a call of `numpy.dtype`. `known` remembers those read, since fields share them."""
    if id(call) in known:
        return known[id(call)]
    if call.path != "numpy.dtype" or depth > MAX_DEPTH:
        raise ValueError("an array has no dtype")
    code, (_, order, inner, names, places, size, *rest) = call.args[0], call.state
    if isinstance(code, Name):  # one of ml_dtypes
        dtype = dtypes.by_name(code.path.rpartition(".")[2])
    elif names is not None:
        table = fields(places)
        names = list(map(str.__str__, names))  # to hash or print any other value may take for ever
        found = [table[name] for name in names]
        formats = [numpy_dtype(place[0], known, depth + 1) for place in found]
        size, *offsets = (lengths([n])[0] for n in (size, *(place[1] for place in found)))
        dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    elif inner is not None:
        dtype = np.dtype((numpy_dtype(inner[0], known, depth + 1), lengths(inner[1])))
    elif not (isinstance(code, str) and code[:1] in "biufcSUVOMm" and code[1:].isdecimal()):
        raise ValueError("an array has an unknown dtype")
    elif code[0] in "Mm":
        unit, count = rest[2][1][:2]
        unit = unit if isinstance(unit, str) else _bytes_of(unit).fetch().tobytes().decode()
        name = f"<{code}" + ("" if unit == "generic" else f"[{count:d}{unit}]")
        dtype = dtypes.by_name(name).newbyteorder(_byte_order(order))
    else:
        dtype = np.dtype("O" if code[0] == "O" else _byte_order(order) + code)
    known[id(call)] = dtype
    return dtype


def _byte_order(order: Any) -> Any:
    if order not in ("<", ">", "|", "="):
        raise ValueError("an array has no byte order")
    return order


def numpy_array(dtype: np.dtype[Any], shape: Any, data: Any, fortran: bool = False) -> Lazy:
    """Return an array from its bytes."""
    content, shape = _bytes_of(data), lengths(shape)
    if dtype.hasobject or dtype.shape or math.prod(shape) * dtype.itemsize > content.shape[0]:
        raise ValueError(f"{content.shape[0]:,} bytes do not hold an array of shape {list(shape)}")
    order: Any = "F" if fortran else "C"
    return Lazy(dtype, shape, lambda: np.ndarray(shape, dtype, content.fetch(), order=order))


def _bytes_of(data: Any) -> Lazy:
    content = byte_string(data.encode("latin-1") if isinstance(data, str) else data)
    if content is None:
        raise ValueError("an array has no bytes")
    return content
