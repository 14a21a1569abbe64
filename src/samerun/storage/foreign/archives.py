"""NumPy's and torch's files. Nothing in them is ever run."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from samerun.adapters import nests
from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import FormatError, SamerunError
from samerun.storage.in_memory import ArraySource, MemoryRun, leaf_entry, scratch_array
from samerun.storage.tensor_files import map_file

FREE_EXPANSION = 2**30
MAX_EXPANSION = 100
"""Past `FREE_EXPANSION` bytes, a file may unpack to this many times its size."""
MAX_ENTRIES = 1_000_000
_PIECE = 2**22


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except SamerunError:
        raise
    except (
        ValueError,
        EOFError,
        RuntimeError,
        TypeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(f"{what} is damaged or truncated: {error}") from error


def _check_expansion(path: Path, size: int) -> None:
    if size > max(FREE_EXPANSION, MAX_EXPANSION * path.stat().st_size):
        raise FormatError(
            f"{path} expands to {size:,} bytes; past {FREE_EXPANSION >> 30} GB the limit is "
            f"{MAX_EXPANSION} times the file's size. Save it uncompressed."
        )


def read_npy(path: Path) -> MemoryRun:
    """Read one array, which is named after its file."""
    with _reading(path), path.open("rb") as stream:
        content = partial(map_file, path)
        entries = list(_array(path.stem, str(path), stream, path.stat().st_size, content))
    return MemoryRun(path, entries, nameless=[e.name for e in entries] == [path.stem])


def read_npz(path: Path) -> MemoryRun:
    """Read an archive of arrays. A compressed one is unpacked when it is compared."""
    entries: list[Entry] = []
    with _reading(path):
        archive, mapped = zipfile.ZipFile(path), map_file(path)
        _check_expansion(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                what = f"{member.filename} in {path}"
                content = partial(_member_bytes, archive, mapped, member, what)
                with archive.open(member) as stream:
                    entries += _array(member.filename[:-4], what, stream, member.file_size, content)
            elif not member.is_dir() and not member.filename.startswith("__MACOSX/"):
                raise FormatError(f"{path} holds {member.filename!r}, which is not an array")
    return MemoryRun(path, entries)


def _member_bytes(
    archive: zipfile.ZipFile, mapped: Array, member: zipfile.ZipInfo, what: str
) -> Array:
    if member.compress_type == zipfile.ZIP_STORED:
        # Its local header has 30 bytes, and ends with the lengths of the two fields that follow.
        start = member.header_offset + 30
        start += sum(mapped[start - 4 : start].view("<u2").tolist())
        return mapped[start : start + member.file_size]
    unpacked = scratch_array((member.file_size,), np.dtype(np.uint8))
    with _reading(what), archive.open(member) as stream:
        for start in range(0, member.file_size, _PIECE):
            unpacked[start : start + _PIECE] = np.frombuffer(stream.read(_PIECE), np.uint8)
    return unpacked


def _array(
    name: str, what: str, stream: IO[bytes], size: int, content: Callable[[], Array]
) -> Iterator[Entry]:
    """Yield the entry of an array in npy format, or one for each field of a structured one."""
    version = np.lib.format.read_magic(stream)
    header = (
        np.lib.format.read_array_header_1_0
        if version == (1, 0)
        else np.lib.format.read_array_header_2_0
    )
    shape, fortran, dtype = header(stream)
    start, length = stream.tell(), math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise FormatError(f"{what} holds an object array, which is pickled and could run code")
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

    def fetch(fields: tuple[str, ...]) -> Array:
        with _reading(what):
            array: Array = np.ndarray(shape, dtype, content(), start, order="F" if fortran else "C")
        for field in fields:
            array = array[field]
        return array

    def entries(
        fields: tuple[str, ...], kind: np.dtype[Any], shape: tuple[int, ...]
    ) -> Iterator[Entry]:
        for field in kind.names or ():
            yield from entries((*fields, field), kind[field].base, shape + kind[field].shape)
        if not kind.names:
            stored = dtypes.name_of(kind.newbyteorder("<") if kind.byteorder == ">" else kind)
            source = ArraySource(partial(fetch, fields))
            yield Entry(
                kind="value",
                name=".".join((name, *fields)),
                dtype=stored,
                shape=shape,
                source=source,
            )

    return entries((), dtype, shape)


def read_torch(path: Path) -> MemoryRun:
    """Read what `torch.load(weights_only=True)` accepts."""
    try:
        from samerun.adapters.torch.files import as_leaf, load_weights
    except ImportError as error:
        raise SamerunError(f"reading {path} needs PyTorch: pip install torch") from error
    mappable = False
    if zipfile.is_zipfile(path):
        with _reading(path), zipfile.ZipFile(path) as archive:
            _check_expansion(path, sum(member.file_size for member in archive.infolist()))
            mappable = all(m.compress_type == zipfile.ZIP_STORED for m in archive.infolist())
    loaded = load_weights(path, mappable)
    # A few bytes of pickle can name one list a billion times, or one number a billion times over.
    found = list(itertools.islice(nests.leaves("", loaded), MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        raise FormatError(f"{path} holds more than {MAX_ENTRIES:,} values")
    entries = [leaf_entry(name or path.stem, as_leaf(leaf)) for name, leaf in found]
    _check_expansion(
        path, sum(e.size * dtypes.by_name(e.dtype).itemsize for e in entries if e.dtype)
    )
    return MemoryRun(path, entries, nameless=not found[0][0], weights=True)
