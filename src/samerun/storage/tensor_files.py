"""safetensors files: written by the library, read by mapping them."""

import mmap
import os
import threading
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import safetensors

from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Count, Shape
from samerun.core.errors import FormatError
from samerun.core.pieces import pieces
from samerun.storage.documents import decode, replacing

MAX_HEADER_BYTES = 100_000_000
_OPEN_FILES, _OPEN_SLOTS = 16, 80_000

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_WRITABLE = frozenset(DTYPES.values())


class Slot(msgspec.Struct, gc=False):
    """A tensor's line in the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> int:
    """Write contiguous arrays atomically, and return the file's size."""
    specs = {key: _spec(array) for key, array in tensors.items()}
    with replacing(path) as temporary:
        try:
            safetensors.serialize_file(specs, temporary)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        # The library makes its file private. The folder shows what the user's umask asks for.
        temporary.chmod(path.parent.stat().st_mode & 0o666)
        return temporary.stat().st_size


def write_view(path: Path, key: str, array: Array) -> None:
    """Write one array of any strides, a piece at a time. The library needs all of it in memory."""
    name, shape = _stored_as(array)
    code = next(code for code, dtype in DTYPES.items() if dtype == name)
    header = msgspec.json.encode({key: Slot(code, shape, (0, array.nbytes))})
    header += b" " * (-len(header) % 8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(dtypes.as_bytes(piece).data for piece in pieces(array))


def _stored_as(array: Array) -> tuple[str, tuple[int, ...]]:
    name, shape = dtypes.name_of(array.dtype), array.shape
    if name not in _WRITABLE:
        # Words as wide as the dtype needs, since the library aligns by width.
        width = min(array.dtype.alignment, 8)
        name, shape = f"uint{8 * width}", (array.nbytes // width,)
    return name, shape


def _spec(array: Array) -> safetensors.TensorSpec:
    name, shape = _stored_as(array)
    pointer = array.__array_interface__["data"][0]
    return safetensors.TensorSpec(dtype=name, shape=shape, data_ptr=pointer, data_len=array.nbytes)


class _Mapping(mmap.mmap):
    """One of samerun's own, which is read-only. Dropping the pages of a user's could lose data."""


def release(array: Array) -> None:
    """Let go of the pages behind a contiguous view of a mapped file. It stays readable."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    mapping = getattr(whole.base, "obj", None)
    if isinstance(mapping, _Mapping) and array.nbytes and hasattr(mmap, "MADV_DONTNEED"):
        start = array.ctypes.data - whole.ctypes.data
        mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes)


def map_file(path: Path) -> Array:
    """Map a file read-only. It stays mapped while any view of the result is alive."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return np.frombuffer(b"", np.uint8)
        return np.frombuffer(_Mapping(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class TensorFile:
    """A mapped safetensors file whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FormatError(f"{path} is missing")
        content = map_file(path)
        length = int.from_bytes(content[:8].tobytes(), "little")
        if length > min(content.size - 8, MAX_HEADER_BYTES):
            raise FormatError(
                f"{path} is truncated or not a safetensors file: its header claims "
                f"{length:,} bytes and the file has {content.size:,}"
            )
        text = content[8 : 8 + length].tobytes()
        if b"__metadata__" in text:
            header = decode(text, dict[str, msgspec.Raw], path)
            header.pop("__metadata__", None)
            text = msgspec.json.encode(header)
        self.slots = decode(text, dict[str, Slot], path)
        self._data = content[8 + length :]
        for key, slot in self.slots.items():
            start, end = slot.data_offsets
            if not start <= end <= self._data.size:
                raise FormatError(
                    f"{path} is truncated: its header claims data up to byte {end:,} "
                    f"for {key!r}, and the file holds {self._data.size:,}"
                )

    def view(self, key: str, dtype: str, shape: tuple[int, ...], bits: bool = False) -> Array:
        """Return the bytes stored under `key` as an array, as `dtypes.from_bytes` does."""
        start, end = self._offsets(key)
        try:
            return dtypes.from_bytes(self._data, dtype, shape, start, end - start, bits)
        except FormatError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from error

    def raw(self, key: str) -> Array:
        """Return the bytes stored under `key`."""
        start, end = self._offsets(key)
        return self._data[start:end]

    def _offsets(self, key: str) -> tuple[int, int]:
        if key not in self.slots:
            raise FormatError(f"{self.path} is damaged: it lacks the tensor {key}")
        return self.slots[key].data_offsets


class OpenFiles:
    """The files that were used last, kept open. A header of many small tensors is large."""

    def __init__(self) -> None:
        self._files: dict[str, TensorFile] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OpenFiles, ()

    def get(self, path: str) -> TensorFile:
        """Return the file, opening it if need be."""
        with self._lock:
            known = self._files.pop(path, None)
            file = self._files[path] = known or TensorFile(Path(path))
            while (
                known is None
                and len(self._files) > 4
                and (
                    len(self._files) > _OPEN_FILES
                    or sum(len(other.slots) for other in self._files.values()) > _OPEN_SLOTS
                )
            ):
                del self._files[next(iter(self._files))]
            return file
