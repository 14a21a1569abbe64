"""safetensors checkpoints, whole or in shards."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import structs

from samerun.core import dtypes
from samerun.core.entry import Entry
from samerun.core.errors import FormatError, warn
from samerun.storage.foreign.json_files import beside, read_foreign_json
from samerun.storage.in_memory import ArraySource, MemoryRun
from samerun.storage.tensor_files import DTYPES, TensorFile

_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")


def read_safetensors(path: Path) -> MemoryRun:
    """Read one file."""
    return _joined(path, [path])


def read_shard_index(path: Path, others: Sequence[Path] = ()) -> MemoryRun:
    """Read the shards that a `model.safetensors.index.json` lists, and any `others`."""
    index = read_foreign_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise FormatError(f"{path} is not an index of safetensors shards: it has no weight_map")
    shards = [beside(path, name) for name in dict.fromkeys(places.values())]
    run = _joined(path, shards)
    if lost := places.keys() - {entry.name for entry in run.entries}:
        raise FormatError(f"{path} lists {min(lost)!r}, which no shard holds")
    # Their names may be those of the shards' tensors, as in a consolidated copy.
    unlisted = (
        structs.replace(entry, name=f"{file.stem}.{entry.name}")
        for file in others
        if file not in shards
        for entry in read_safetensors(file).entries
    )
    return MemoryRun(path, [*run.entries, *unlisted], weights=True)


def read_folder(folder: Path) -> MemoryRun | None:
    """Read all of a folder's safetensors files; return None if it has none."""
    indices, files = (
        sorted(folder.glob("*.safetensors.index.json")),
        sorted(folder.glob("*.safetensors")),
    )
    if len(indices) > 1:
        raise FormatError(f"{folder} holds several indices of shards; name one of them")
    if (indices or files) and (deeper := min(folder.glob("[!.]*/*.safetensors"), default=None)):
        warn(f"{folder} is read without its subfolders, such as {deeper.parent.name}")
    if indices:
        return read_shard_index(indices[0], files)
    totals = [int(match[1]) for file in files if (match := _SHARD.search(file.name))]
    if totals and len(totals) < max(totals):
        raise FormatError(f"{folder} holds {len(totals)} of {max(totals)} shards")
    return _joined(folder, files) if files else None


def _joined(path: Path, files: list[Path]) -> MemoryRun:
    entries: dict[str, Entry] = {}
    for file in files:
        for entry in _entries(TensorFile(file)):
            if entries.setdefault(entry.name, entry) is not entry:
                raise FormatError(f"{path} holds {entry.name!r} twice, the second in {file.name}")
    return MemoryRun(path, (entries[name] for name in sorted(entries, key=_natural)), weights=True)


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


def _natural(name: str) -> list[str]:
    """Order `h.2` before `h.10`, which is as near to execution order as names can tell."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]
