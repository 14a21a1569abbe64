"""safetensors files."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from samerun.core import dtypes
from samerun.core.entry import Entry
from samerun.core.errors import FormatError
from samerun.storage.in_memory import ArraySource, MemoryRun
from samerun.storage.tensor_files import DTYPES, TensorFile


def read_safetensors(path: Path) -> MemoryRun:
    """Read one file."""
    return MemoryRun(path, in_natural_order(_entries(TensorFile(path))), weights=True)


def in_natural_order(entries: Iterable[Entry]) -> list[Entry]:
    """Order `h.2` before `h.10`, which is as near to execution order as names can tell."""
    return sorted(
        entries, key=lambda e: [p.zfill(12) if p.isdecimal() else p for p in e.name.split(".")]
    )


def _entries(file: TensorFile) -> Iterator[Entry]:
    for key, slot in file.slots.items():
        length = slot.data_offsets[1] - slot.data_offsets[0]
        if slot.dtype in ("F4", "F6_E2M3", "F6_E3M2"):  # packed, so compared as bytes
            dtype, shape = "uint8", (length,)
        elif slot.dtype in DTYPES:
            dtype, shape = DTYPES[slot.dtype], slot.shape  # type: ignore[assignment]
        else:
            raise FormatError(f"{file.path} gives {key!r} the unknown dtype {slot.dtype!r}")
        if math.prod(shape) * dtypes.by_name(dtype).itemsize != length:
            raise FormatError(
                f"{file.path} claims a {dtype} tensor of shape {list(shape)} for {key!r}, "
                f"and holds {length:,} bytes for it"
            )
        source = ArraySource(partial(file.view, key, dtype, shape))
        yield Entry(kind="value", name=key, dtype=dtype, shape=shape, source=source)
