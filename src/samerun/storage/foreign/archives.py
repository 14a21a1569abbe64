"""NumPy's files, and what they share with torch's: zip archives, pickles and limits."""

import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from msgspec import structs

from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import FormatError
from samerun.core.text import plain
from samerun.storage.capture import storable
from samerun.storage.foreign.pickled_arrays import Lazy, Storages
from samerun.storage.foreign.pickled_values import named_values
from samerun.storage.foreign.pickles import LimitError, as_stream, read_pickle
from samerun.storage.in_memory import ArraySource, MemoryRun, leaf_entry, scratch_array
from samerun.storage.tensor_files import map_file

FREE_EXPANSION = 2**30
MAX_EXPANSION = 100
"""Past `FREE_EXPANSION` bytes, a file may unpack to this many times its size."""
MAX_HEADER_BYTES = 2**20
_PIECE = 2**22
_DAMAGE = (
    ValueError, EOFError, RuntimeError, TypeError, SyntaxError, LookupError, AttributeError,
    ArithmeticError, TokenError, struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn what goes wrong with a file's contents into a `FormatError` that names the file."""
    try:
        yield
    except LimitError as error:
        raise FormatError(f"{what} {error}") from error
    except _DAMAGE as error:
        if isinstance(error, FormatError) and str(what) in str(error):
            raise
        raise FormatError(f"{what} is damaged or truncated: {plain(str(error))}") from error


def check_expansion(path: object, size: int, stored: int) -> None:
    """Refuse `stored` bytes that stand for far too many."""
    if size > max(FREE_EXPANSION, MAX_EXPANSION * stored):
        raise FormatError(
            f"{path} expands to {size:,} bytes; past {FREE_EXPANSION >> 30} GB the limit is "
            f"{MAX_EXPANSION} times the file's size. Save it uncompressed."
        )


def tensor_bytes(entries: Iterable[Entry]) -> int:
    """Return how many bytes the entries hold once they are unpacked."""
    return sum(e.size * max(dtypes.by_name(e.dtype).itemsize, 1) for e in entries if e.dtype)


def read_npy(path: Path) -> MemoryRun:
    """Read one array, which is named after its file."""
    with reading(path), path.open("rb") as stream:
        content = partial(map_file, path)
        entries = _array(path.stem, str(path), stream, path.stat().st_size, content)
    return MemoryRun(path, entries, nameless=[e.name for e in entries] == [path.stem])


def read_npz(path: Path) -> MemoryRun:
    """Read an archive of arrays. A compressed one is unpacked when it is compared."""
    entries: list[Entry] = []
    mapped = map_file(path)
    with reading(path):
        archive = open_zip(mapped, path)
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                what = f"{plain(member.filename)} in {path}"
                content = partial(member_bytes, archive, mapped, member, what)
                with archive.open(member) as stream:
                    entries += _array(member.filename[:-4], what, stream, member.file_size, content)
            elif not member.is_dir() and not member.filename.startswith("__MACOSX/"):
                raise FormatError(f"{path} holds {member.filename!r}, which is not an array")
        check_expansion(path, tensor_bytes(entries), mapped.size)
    return MemoryRun(path, entries)


def open_zip(content: Array, what: object) -> zipfile.ZipFile:
    """Open a mapped zip archive, unless it would unpack to too much."""
    archive = zipfile.ZipFile(as_stream(content))
    members = archive.infolist()
    check_expansion(what, sum(member.file_size for member in members), content.size)
    if not all(0 <= m.header_offset <= content.size - m.compress_size for m in members):
        raise ValueError("a member lies outside the archive")
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("a member is compressed in a way that neither NumPy nor torch writes")
    return archive


def member_bytes(
    archive: zipfile.ZipFile, mapped: Array, member: zipfile.ZipInfo, what: object
) -> Array:
    """Return a member of an archive, mapped if it is not compressed."""
    if member.compress_type == zipfile.ZIP_STORED:
        # Its local header has 30 bytes, and ends with the lengths of the two fields that follow.
        start = member.header_offset + 30
        start += sum(struct.unpack("<2H", mapped[start - 4 : start].tobytes()))
        return mapped[start : start + member.file_size]
    unpacked = scratch_array((member.file_size,), np.dtype(np.uint8))
    with reading(what), archive.open(member) as stream:
        for start in range(0, member.file_size, _PIECE):
            unpacked[start : start + _PIECE] = np.frombuffer(stream.read(_PIECE), np.uint8)
    return unpacked


def no_storages(key: str) -> Array:
    """Stands for the storages of a pickle that torch did not write."""
    raise ValueError("the pickle refers to a storage that the file lacks")


def pickled_entries(root: Any, storages: Storages, what: object, prefix: str = "") -> list[Entry]:
    """Return an entry for each value of a pickle. Call it inside `reading`."""
    entries: list[Entry] = []
    shared: dict[int, tuple[Any, Entry]] = {}
    for key, leaf in named_values(root, storages):
        name = storable(f"{prefix}.{key}" if prefix and key else prefix or key)
        if isinstance(leaf, Lazy):
            entries.append(lazy_entry(name, leaf, what))
        elif id(leaf) in shared:
            entries.append(structs.replace(shared[id(leaf)][1], name=name))
        else:
            entries.append(leaf_entry(name, leaf))
            shared[id(leaf)] = leaf, entries[-1]
    return entries


def lazy_entry(name: str, array: Lazy, what: object) -> Entry:
    """Return the entry of an array that is read when it is compared."""

    def fetch() -> Array:
        with reading(what):
            return array.fetch()

    kind = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    if (
        math.prod(filter(None, array.shape)) * max(kind.itemsize, 1) >= 2**62
        or len(array.shape) > 32
    ):
        raise ValueError("an array has an impossible shape")
    dtypes.by_name(stored := dtypes.name_of(kind))
    return Entry(
        kind="value", name=name, dtype=stored, shape=array.shape, source=ArraySource(fetch)
    )


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(stream)
    if major not in (1, 2, 3):
        raise ValueError(f"version {major} of the npy format is not known")
    length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    if length > MAX_HEADER_BYTES:
        raise LimitError(f"has a header of more than {MAX_HEADER_BYTES >> 20} MB")
    # NumPy offers no reader for version 3, which is version 2 in UTF-8.
    text = stream.read(length).decode("utf-8" if major == 3 else "latin-1")
    if re.search(
        r"(8|64)\[[^\]]{0,40}/", text
    ):  # NumPy's parser divides by what follows, even by 0
        raise ValueError("its dtype has a fraction for a unit of time")
    # It also cannot read back what it writes for float8_e5m2.
    is_e5m2 = text.startswith("{'descr': '<f1'")
    header = (text.replace("<f1", "|u1") if is_e5m2 else text).encode("ascii", "backslashreplace")
    shape, fortran, dtype = np.lib.format.read_array_header_2_0(
        io.BytesIO(len(header).to_bytes(4, "little") + header), len(header)
    )
    return shape, fortran, dtypes.by_name("float8_e5m2") if is_e5m2 else dtype


def _array(
    name: str, what: str, stream: IO[bytes], size: int, content: Callable[[], Array]
) -> list[Entry]:
    """Return the entry of an array in npy format, or one for each of its fields or objects."""
    shape, fortran, dtype = _header(stream)
    start, length = stream.tell(), math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        root, end = read_pickle(content(), start)
        length = end - start
    if min(shape, default=0) < 0 or start + length > size:
        raise FormatError(
            f"{what} is truncated: its header claims {length:,} "
            f"bytes, and it holds {size - start:,}"
        )
    if start + length < size:
        raise FormatError(
            f"{what} holds {size - start - length:,} bytes after its array, which would go "
            "unchecked. Save several arrays with numpy.savez."
        )

    if dtype.hasobject:
        return pickled_entries(root, no_storages, what, name)
    order: Any = "F" if fortran else "C"
    whole = Lazy(dtype, shape, lambda: np.ndarray(shape, dtype, content(), start, order=order))
    return pickled_entries(whole, no_storages, what, name)
