"""The folders that TensorDumper writes."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samerun.adapters.nests import MAX_DEPTH
from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Entry, Kind
from samerun.core.errors import FormatError
from samerun.core.run import Run, Step
from samerun.storage.foreign.json_files import beside, read_foreign_json
from samerun.storage.in_memory import ArraySource, leaf_entry, numbered, with_array
from samerun.storage.tensor_files import map_file

DOCUMENTS: dict[Kind, str] = {"value": "tensors.json", "gradient": "grads.json"}
STRINGS = "strings.json"
"""Lists the strings of a dump that look like the names of side files, and are not."""
SIDE_SUFFIXES = (".bin", ".png", ".pkl")

Keys = tuple[str, ...]


def replaced_name(number: int) -> str:
    """Where a dump lies in the moment between its removal and the arrival of its successor."""
    return f".{number}.replaced"


def find_dumps(folder: Path) -> dict[int, Path]:
    """Return the numbered dumps in `folder`. A dump's own folder counts as dump 0."""
    if _is_dump(folder):
        return {0: folder}
    matches = (re.fullmatch(r"\.?(\d{1,18})(\.replaced)?", name) for name in os.listdir(folder))
    found = {int(match[1]): find_dump(folder, int(match[1])) for match in matches if match}
    return {number: path for number, path in found.items() if path is not None}


def find_dump(folder: Path, number: int) -> Path | None:
    """Return the folder of one dump, if there is such a dump."""
    return next(filter(_is_dump, (folder / str(number), folder / replaced_name(number))), None)


def _is_dump(folder: Path) -> bool:
    return any((folder / name).is_file() for name in DOCUMENTS.values())


class DumpFolder(Run):
    """Dump N is step N."""

    def __init__(self, path: Path, dumps: dict[int, Path]) -> None:
        self.path, self.steps, self.cut_short, self._dumps = path, {0: sorted(dumps)}, {}, dumps

    def read_step(self, rank: int, step: int) -> Step:
        return Step(numbered(read_dump(self._dumps[step]), step))


def read_dump(folder: Path, lists: Container[tuple[Kind, Keys]] = ()) -> Iterator[Entry]:
    """Yield a dump's entries. JSON cannot tell a list of tensors from one tensor, so `lists` says
    which paths are known to be lists."""
    strings = read_foreign_json(folder / STRINGS) if (folder / STRINGS).is_file() else []
    if not isinstance(strings, list):
        raise FormatError(f"{folder / STRINGS} must hold a list")
    for kind, name in DOCUMENTS.items():
        if (folder / name).is_file():
            document = _Document(folder / name, kind, lists, set(map(str, strings)))
            content = read_foreign_json(_inside(document.path))
            yield from document.entries((), content) if content != {} else ()


def _inside(path: Path) -> Path:
    if path.resolve().parent != path.parent.resolve():
        raise FormatError(f"{path} is a link to a file outside its folder")
    return path


class _Document:
    def __init__(
        self, path: Path, kind: Kind, lists: Container[tuple[Kind, Keys]], strings: set[str]
    ) -> None:
        self.path, self._kind, self._lists, self._strings = path, kind, lists, strings

    def entries(self, keys: Keys, item: Any) -> Iterator[Entry]:
        name = ".".join(keys)
        if len(keys) > MAX_DEPTH:
            raise FormatError(f"{self.path} is nested more than {MAX_DEPTH} deep")
        if (self._kind, keys) not in self._lists and (array := _numbers(item)) is not None:
            yield with_array(Entry(kind=self._kind, name=name), array, untyped=True)
        elif isinstance(item, dict | list) and item:
            for key, child in item.items() if isinstance(item, dict) else enumerate(item):
                yield from self.entries((*keys, str(key)), child)
        elif isinstance(item, str) and self._names_side_file(name, item):
            yield from self._side_file(name, item)
        else:
            yield leaf_entry(name, item, self._kind)

    def _names_side_file(self, name: str, text: str) -> bool:
        if not text.endswith(SIDE_SUFFIXES) or text in self._strings:
            return False
        parts = re.split(r"[/\\]", text)
        if ".." in parts or not parts[0]:
            raise FormatError(
                f"{self.path} names the side file {text!r}, which lies outside its folder"
            )
        side = self.path.with_name(f"[{self.path.name}]{parts[0][:200]}".replace("\0", ""))
        return text[:-4] == name or "~" in text[-14:] or os.path.lexists(side)

    def _side_file(self, name: str, text: str) -> Iterator[Entry]:
        if text.endswith(".pkl"):
            raise FormatError(f"{self.path} names {text!r}, a pickle, which could run code")
        file = _inside(beside(self.path, f"[{self.path.name}]{text}"))
        meta_file = _inside(beside(self.path, f"{file.name}.meta.json"))
        meta = read_foreign_json(meta_file)
        try:
            if text.endswith(".bin"):
                yield self._binary(name, file, meta["file_data_shape"], meta["file_data_dtype"])
            else:
                pixels = _pixels(file)
                pixels = pixels[..., ::-1] if meta["image_format"] == "BGR" else pixels
                extent = np.array(meta["original_range"], np.float64).reshape(2)
                yield from image_entries(name, self._kind, pixels, extent, meta.get("nonfinite"))
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"{meta_file} does not describe its side file: {error!r}") from error

    def _binary(self, name: str, file: Path, shape: list[int], dtype: str) -> Entry:
        dtype = dtype.removeprefix("torch.")
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError("the shape must be a list of lengths")
        try:
            needed = math.prod(shape) * dtypes.by_name(dtype).itemsize
        except FormatError as error:
            raise FormatError(f"{file}: {error}") from error
        if (size := file.stat().st_size) != needed:
            raise FormatError(
                f"{file} is truncated or padded: it has {size:,} bytes, "
                f"and {dtype}{shape} needs {needed:,}"
            )
        source = ArraySource(partial(_mapped, file, dtype, shape, size))
        return Entry(kind=self._kind, name=name, dtype=dtype, shape=tuple(shape), source=source)


def image_entries(
    name: str, kind: Kind, pixels: Array, extent: Array, nonfinite: Any
) -> Iterator[Entry]:
    """Yield an image's pixels and what they leave out: its range, and any NaN or infinity."""
    yield leaf_entry(name, pixels, kind)
    yield with_array(Entry(kind=kind, name=f"{name}.original_range"), extent, untyped=True)
    if nonfinite:
        yield leaf_entry(f"{name}.nonfinite", nonfinite, kind)


def _mapped(file: Path, dtype: str, shape: list[int], size: int) -> Array:
    return dtypes.from_bytes(map_file(file), dtype, shape, 0, size)


def _pixels(file: Path) -> Array:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="error"), Image.open(file, formats=["PNG"]) as image:
            return np.asarray(image)
    except (OSError, SyntaxError, Warning, Image.DecompressionBombError) as error:
        raise FormatError(f"{file} is truncated or not a usable PNG: {error}") from error


def _numbers(item: Any) -> Array | None:
    """Return a number, or nested lists that form a block of numbers, as an array."""
    first = item
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, int | float | list):
        return None
    try:
        cells = np.array(item, dtype=object)
    except ValueError:
        return None
    kinds = set(map(type, cells.reshape(-1)))
    if not kinds <= {int, float, bool}:
        return None
    if float in kinds or not kinds:
        exact = int not in kinds or all(
            abs(n) <= 2**53 for n in cells.reshape(-1) if type(n) is int
        )
        return cells.astype(np.float64) if exact else None
    for dtype in (np.bool_,) if kinds == {bool} else (np.int64, np.uint64):
        try:
            return cells.astype(dtype)
        except OverflowError:
            continue
    return None
