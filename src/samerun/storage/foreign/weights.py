"""safetensors files."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry, MappedSource
from samerun.core.errors import FormatError
from samerun.storage.in_memory import MemoryRun
from samerun.storage.tensor_files import DTYPES, TensorFile


def is_safetensors(path: Path) -> bool:
    """Whether a file starts as safetensors does: with a header's length, and then its JSON."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def read_safetensors(path: Path) -> MemoryRun:
    """Read one file."""
    return MemoryRun(path, in_natural_order(_entries(TensorFile(path))), weights=True)


def in_natural_order(entries: Iterable[Entry]) -> list[Entry]:
    """Order `h.2` before `h.10`, which is as near to execution order as names can tell."""
    return sorted(
        entries, key=lambda e: [p.zfill(12) if p.isdecimal() else p for p in e.name.split(".")]
    )


class _Stored(MappedSource):
    """One tensor of a file."""

    def __init__(self, file: TensorFile, key: str, dtype: str, shape: tuple[int, ...]) -> None:
        self._file, self._place = file, (key, dtype, shape)

    def view(self, entry: Entry, bits: bool = False) -> Array:
        return self._file.view(*self._place, bits)

    def row_sketch(self, entry: Entry) -> None:
        return None


def _entries(file: TensorFile) -> Iterator[Entry]:
    for key, slot in file.slots.items():
        length = slot.data_offsets[1] - slot.data_offsets[0]
        if slot.dtype in ("F4", "F6_E2M3", "F6_E3M2"):  # packed, so compared as bytes
            dtype, shape = "uint8", (length,)
        elif slot.dtype in DTYPES:
            dtype, shape = DTYPES[slot.dtype], slot.shape  # type: ignore[assignment]
        else:
            raise FormatError(f"{file.path} gives {key!r} the unknown dtype {slot.dtype!r}")
        if math.prod(shape) * dtypes.unconverted(dtype).itemsize != length:
            raise FormatError(
                f"{file.path} claims a {dtype} tensor of shape {list(shape)} for {key!r}, "
                f"and holds {length:,} bytes for it"
            )
        source = _Stored(file, key, dtype, shape)
        yield Entry(kind="value", name=key, dtype=dtype, shape=shape, source=source)
