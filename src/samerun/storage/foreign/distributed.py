"""The folders that `torch.distributed.checkpoint` writes, as under FSDP2.

`.metadata` is a pickle that says where each chunk of each tensor lies. A chunk is a small torch
file inside one of the `.distcp` files. Tensors are read whole, however many ranks saved them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import FormatError
from samerun.core.text import plain
from samerun.storage.foreign import archives
from samerun.storage.foreign.json_files import beside
from samerun.storage.foreign.pickled_arrays import Lazy, lengths, torch_dtype
from samerun.storage.foreign.pickles import MAX_VALUES, LimitError, Span, fields, read_pickle
from samerun.storage.foreign.torch_files import torch_entries
from samerun.storage.in_memory import scratch_array
from samerun.storage.tensor_files import map_file

METADATA = re.compile(r"(__\d+)?\.metadata")
"""Ranks that save without collectives each write one of their own."""
DATA_SUFFIX = ".distcp"
_OPEN_FILES = 64

Offsets = tuple[int, ...]


class _Place(NamedTuple):
    file: Path
    start: int
    length: int


def distributed_entries(indices: Iterable[Path]) -> list[Entry]:
    """Return the entries of the checkpoint that these metadata files describe."""
    described: dict[str, Any] = {}
    chunks: dict[str, dict[Offsets, Offsets]] = defaultdict(dict)
    places: dict[tuple[str, Offsets], _Place] = {}
    count = 0
    for index in indices:
        with archives.reading(index):
            metadata = fields(read_pickle(map_file(index))[0])
            listed = metadata["state_dict_metadata"]
            for key, item in zip(listed[::2], listed[1::2], strict=True):
                described[name := _text(key)] = own = fields(item)
                if (count := count + len(own.get("chunks", ()))) > MAX_VALUES:
                    raise LimitError(f"lists more than {MAX_VALUES:,} chunks")
                for chunk in map(fields, own.get("chunks", ())):
                    chunks[name][lengths(chunk["offsets"])] = lengths(chunk["sizes"])
            places |= _places(index, metadata["storage_data"])
    mapped = lru_cache(_OPEN_FILES)(map_file)

    def read(name: str, offsets: Offsets = ()) -> list[Entry]:
        file, start, length = places[name, offsets]
        return torch_entries(mapped(file)[start : start + length], f"{plain(name)} in {file}", name)

    entries = []
    with archives.reading(index):
        for name, own in described.items():
            if "size" not in own:
                entries += read(name)
                continue
            shape, held = (
                lengths(own["size"]),
                {o: s for o, s in chunks[name].items() if 0 not in s},
            )
            found = sum(math.prod(held[o]) for o in held if (name, o) in places)
            if found != math.prod(shape):
                raise FormatError(
                    f"{index} lists {found:,} of the {math.prod(shape):,} elements of {name!r}"
                )
            state = own["properties"].state
            dtype = torch_dtype(fields(state)["dtype"] if isinstance(state, list) else state[0])
            whole = partial(_assembled, dtypes.name_of(dtype), shape, held, partial(read, name))
            entries.append(archives.lazy_entry(name, Lazy(dtype, shape, whole), index.parent))
        stored = sum(file.stat().st_size for file in {place.file for place in places.values()})
        archives.check_expansion(index, archives.tensor_bytes(entries), stored)
    return entries


def _text(value: Any) -> str:
    return value.data.tobytes().decode() if isinstance(value, Span) else str.__str__(value)


def _places(index: Path, stored: Any) -> dict[tuple[str, Offsets], _Place]:
    places, files = {}, dict[str, tuple[Path, int]]()
    for key, info in zip(map(fields, stored[::2]), map(fields, stored[1::2]), strict=True):
        if info.get("transform_descriptors"):
            raise FormatError(f"{index} was saved through a stream extension, such as compression")
        if (name := _text(info["relative_path"])) not in files:
            files[name] = (file := beside(index, name)), file.stat().st_size
        (file, size), (start, length) = files[name], lengths([info["offset"], info["length"]])
        if start + length > size:
            raise FormatError(
                f"{file} is truncated: {index} claims {start + length:,} bytes, and it has {size:,}"
            )
        places[_text(key["fqn"]), lengths(key.get("offset") or ())] = _Place(file, start, length)
    return places


def _assembled(
    dtype: str,
    shape: Offsets,
    chunks: dict[Offsets, Offsets],
    read: Callable[[Offsets], list[Entry]],
) -> Array:
    def chunk(offsets: Offsets) -> Array:
        entry = read(offsets)[0]
        if (entry.dtype, entry.shape) != (dtype, chunks[offsets]):
            raise ValueError(f"a chunk of {entry.name!r} is not what the metadata says")
        array: Array = entry.source.view(entry)
        return array

    if list(chunks.values()) == [shape]:
        return chunk(next(iter(chunks)))
    whole = scratch_array(shape, dtypes.by_name(dtype))
    whole[...] = 0
    for offsets, sizes in chunks.items():
        region = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
        whole[region] = chunk(offsets)
    return whole
