"""What `torch.save` and `pickle.dump` write. Reading needs no torch, and runs nothing."""

import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import structs

from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import FormatError
from samerun.storage.foreign import archives
from samerun.storage.foreign.pickled_arrays import Storages, torch_dtype
from samerun.storage.foreign.pickles import Instance, LimitError, Persistent, read_pickle
from samerun.storage.in_memory import MemoryRun
from samerun.storage.tensor_files import map_file

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_FREE_PICKLE_BYTES = 2**20


class UnknownFormatError(FormatError):
    """A file of a kind that samerun does not read, as opposed to a damaged one."""


def read_torch(path: Path) -> MemoryRun:
    """Read a torch file of either format, or a plain pickle."""
    entries = torch_entries(map_file(path), path)
    if nameless := [entry.name for entry in entries] == [""]:
        entries = [structs.replace(entries[0], name=path.stem)]
    return MemoryRun(path, entries, nameless=nameless, weights=True)


def torch_entries(content: Array, what: object, prefix: str = "") -> list[Entry]:
    """Return the entries of a torch file's bytes. Its tensors stay where they are."""
    with archives.reading(what):
        zipped = content[:2].tobytes() == b"PK"
        root, storages = _zipped(content, what) if zipped else _unzipped(content, what)
        entries = archives.pickled_entries(root, storages, what, prefix)
        archives.check_expansion(what, archives.tensor_bytes(entries), content.size)
    return entries


def _zipped(content: Array, what: object) -> tuple[Any, Storages]:
    archive = archives.open_zip(content, what)
    files = (m for m in archive.infolist() if not m.filename.startswith("__MACOSX/"))
    members = {member.filename.partition("/")[2]: member for member in files}
    if "constants.pkl" in members:
        raise UnknownFormatError(
            f"{what} is a TorchScript program, whose code cannot be compared as data. "
            "Save a state_dict instead."
        )
    if "data.pkl" not in members:
        raise UnknownFormatError(f"{what} is a zip archive, and not one that torch.save wrote")

    def read(name: str) -> Array:
        if name not in members:
            raise ValueError(f"it lacks {name}")
        return archives.member_bytes(archive, content, members[name], what)

    if "byteorder" in members and read("byteorder")[:3].tobytes() == b"big":
        raise UnknownFormatError(
            f"{what} was saved on a big-endian machine. Load it with torch, and save it again."
        )
    _check_pickle_size(members["data.pkl"])
    return read_pickle(read("data.pkl"))[0], cache(lambda key: read(f"data/{key}"))


def _check_pickle_size(member: zipfile.ZipInfo) -> None:
    if member.file_size > max(_FREE_PICKLE_BYTES, archives.MAX_EXPANSION * member.compress_size):
        raise LimitError(f"holds a pickle that expands more than {archives.MAX_EXPANSION} times")


def _unzipped(content: Array, what: object) -> tuple[Any, Storages]:
    """Before torch 1.6, a file was five pickles, and then each storage after its length."""
    root, end = read_pickle(content)
    storages: dict[str, Array] = {}
    if type(root) is int and root == _LEGACY_MAGIC:
        for _ in range(3):
            root, end = read_pickle(content, end)
        keys, end = read_pickle(content, end)
        widths = _storage_widths(root)
        for key in keys:
            count = int.from_bytes(content[end : end + 8].tobytes(), "little")
            start, end = end + 8, end + 8 + count * widths[str.__str__(key)]
            if end > content.size:
                raise ValueError(f"its storages claim {end:,} bytes, and it has {content.size:,}")
            storages[key] = content[start:end]
    if end < content.size:
        raise FormatError(
            f"{what} holds {content.size - end:,} bytes after its pickle, which would go unchecked"
        )
    return root, lambda key: storages[key] if key in storages else archives.no_storages(key)


def _storage_widths(root: Any) -> dict[str, int]:
    """Return the bytes for each element of each storage, which only the references give."""
    widths, seen, pending = {}, set(), [root]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Persistent) and value.key[0] == "storage":
            widths[str.__str__(value.key[2])] = torch_dtype(value.key[1]).itemsize
        elif isinstance(value, Instance):
            pending += [
                value.maker,
                value.args,
                value.kwargs,
                value.state,
                value.items,
                value.pairs,
            ]
        elif isinstance(value, list | tuple):
            pending += value
    return widths
