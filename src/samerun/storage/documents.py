"""JSON documents that appear whole or not at all, and that show any damage."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from samerun.core.errors import FormatError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 256 * 2**20
TEMPORARY_SUFFIX = ".partial"


class _Envelope(msgspec.Struct):
    checksum: str
    body: msgspec.Raw


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def swap_folder(new: Path, path: Path, aside: Path) -> None:
    """Put the folder `new` in the place of `path`. In between, the old one lies whole at
    `aside`."""
    if path.exists():
        shutil.rmtree(aside, ignore_errors=True)
        path.rename(aside)
    new.rename(path)
    shutil.rmtree(aside, ignore_errors=True)


def write_document(path: Path, body: Any) -> None:
    """Write `body` as JSON beside its checksum."""
    encoded = msgspec.json.encode(body)
    envelope = _Envelope(xxhash.xxh3_64_hexdigest(encoded), msgspec.Raw(encoded))
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.encode(envelope))


def read_document(path: Path, schema: type[T]) -> T:
    """Read what `write_document` wrote, checked against its checksum and `schema`."""
    envelope = read_json(path, _Envelope)
    if xxhash.xxh3_64_hexdigest(memoryview(envelope.body)) != envelope.checksum:
        raise FormatError(f"{path} is damaged: it does not match its checksum")
    return decode(envelope.body, schema, path)


def read_json(path: Path, schema: type[T]) -> T:
    """Read a plain JSON file that follows `schema`."""
    if not path.is_file():
        raise FormatError(f"{path} is missing")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise FormatError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MB")
    return decode(path.read_bytes(), schema, path)


def decode(text: Any, schema: type[T], path: Path) -> T:
    """Decode JSON that came from `path`."""
    try:
        decoded: T = _decoder(schema).decode(text)  # type: ignore[arg-type]
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise FormatError(f"{path} is damaged or truncated: {error}") from error
    return decoded


@cache
def _decoder(schema: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(schema)
