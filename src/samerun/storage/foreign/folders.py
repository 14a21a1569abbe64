"""A folder of weights, with its shards, further files and subfolders. Every weight file counts.

The model's own tensors keep their names, so that the folder pairs with a single file or a run.
Those of any other file are named `file.tensor`, and a subfolder puts `subfolder/` before both.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from samerun.core.dtypes import Array
from samerun.core.entry import Coverage, Entry
from samerun.core.errors import FormatError
from samerun.core.text import plain
from samerun.storage import layout
from samerun.storage.capture import storable
from samerun.storage.checkpoints import folder as checkpoints
from samerun.storage.checkpoints.as_run import CheckpointRun
from samerun.storage.documents import read_json
from samerun.storage.foreign import distributed, formats
from samerun.storage.foreign.json_files import beside, read_foreign_json
from samerun.storage.foreign.torch_files import UnknownFormatError
from samerun.storage.foreign.weights import in_natural_order
from samerun.storage.in_memory import ArraySource, MemoryRun
from samerun.storage.tensor_files import map_file

MAX_FILES = 100_000
_OPEN_FILES = 200
"""Each mapped file takes a descriptor, so the files after these are opened again when needed."""
_INDEX = re.compile(r"(.+)\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json", re.I)
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_OTHER_WEIGHTS = re.compile(
    r".*\.(h5|hdf5|keras|onnx|onnx_data|onnx\.data|gguf|ggml|msgpack|pb|tflite|ot|pt2|pte|engine"
    r"|mlmodel|pdparams|nemo|joblib|eqx|tar|(pt|pth|pkl|npy|tar)\.gz|data-\d+-of-\d+)",
    re.I,
)
"""Weights in formats that samerun does not read. They are compared byte for byte."""
_LOOSE_SUFFIXES = (".bin", ".pkl", ".pickle")
"""Many tools give these to files of their own, so such a file may be no damaged one of torch's."""
_OWN_LOCATION = {f"training_args.{key}" for key in ("output_dir", "logging_dir", "run_name")}
"""Hugging Face's Trainer notes where it wrote the folder, which no two runs share."""


class _Group(NamedTuple):
    """One file, or the shards of one."""

    stem: str
    suffix: str
    entries: list[Entry]
    sharded: bool = False


def read_shard_index(path: Path) -> MemoryRun:
    """Read the shards that a file such as `model.safetensors.index.json` lists."""
    return MemoryRun(path, _Folder().indexed(path)[0], weights=True)


def read_folder(folder: Path) -> MemoryRun | None:
    """Read every weight file in and below a folder. Return None if there is none."""
    reader = _Folder()
    found = list(reader.walk(folder, ""))
    if not (groups := [group for _, listed in found for group in listed]):
        return None
    entries = [
        structs.replace(entry, name=storable(place + name))
        for place, listed in found
        for name, entry in _named(listed, alone=len(groups) == 1)
    ]
    places = [e.name for e in entries if e.name.rpartition("/")[2] in _OWN_LOCATION]
    run = MemoryRun(folder, (e for e in entries if e.name not in places), weights=True)
    notes = {
        "Files that hold no weights": reader.left_out,
        "Where Trainer wrote the folder": places,
    }
    if gaps := tuple(f"{label}: {_listed(names)}." for label, names in notes.items() if names):
        run.coverage = Coverage(gaps=gaps)
    return run


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(plain(name, 60) for name in names[:5]) + more


def _named(groups: list[_Group], alone: bool) -> Iterator[tuple[str, Entry]]:
    """Yield the entries of one folder's files with their names, the model's own first."""

    def rank(group: _Group) -> tuple[bool, bool, int, str]:
        return group.suffix != ".safetensors", not group.sharded, len(group.stem), group.stem

    def may_be_model(group: _Group) -> bool:
        return group.suffix in (".safetensors", "") or group.sharded or group.stem in _MODEL_STEMS

    taken: set[str] = set()
    own: list[_Group] = []
    for group in sorted(filter(may_be_model, groups), key=rank) or groups * alone:
        names = {entry.name for entry in group.entries}
        # Without shards, a model may be spread over several safetensors files.
        joins = not own or (group.suffix == ".safetensors" and not own[0].sharded)
        if joins and "" not in names and taken.isdisjoint(names):
            own.append(group)
            taken |= names
    entries = [entry for group in own for entry in group.entries]
    yield from ((e.name, e) for e in (in_natural_order(entries) if len(own) > 1 else entries))
    others = [group for group in groups if not any(group is other for other in own)]
    stems = Counter(group.stem for group in others)
    for stem, suffix, entries, _ in others:
        prefix = stem + suffix * (stems[stem] > 1)
        yield from ((".".join(filter(None, (prefix, entry.name))), entry) for entry in entries)


class _Folder:
    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._files = self._opened = 0
        self._reopened = lru_cache(16)(_file_entries)

    def walk(
        self, folder: Path, place: str, above: tuple[Path, ...] = ()
    ) -> Iterator[tuple[str, list[_Group]]]:
        """Yield the path of each folder from the top one, and its weight files."""
        # macOS leaves `._` files and `__MACOSX` on other systems' disks.
        names = sorted(n for n in os.listdir(folder) if not n.startswith(("._", "__MACOSX")))
        self._files += len(names)
        if self._files > MAX_FILES:
            raise FormatError(f"{(*above, folder)[0]} holds more than {MAX_FILES:,} files")
        if layout.MANIFEST in names or _is_part_of_a_run(folder, names):
            if layout.MANIFEST in names and _kind(folder) == checkpoints.KIND:
                yield place, [_Group("", "", CheckpointRun(folder).entries)]
            else:
                self.left_out.append(place)
            return
        inner = [name for name in names if (folder / name).is_dir()]
        yield place, list(self._groups(folder, place, sorted({*names} - {*inner})))
        above = (*above, folder.resolve())
        for name in inner:
            if name[0] == ".":  # .git and .cache hold further copies
                self.left_out.append(f"{place}{name}/")
            elif (folder / name).resolve() not in above:
                yield from self.walk(folder / name, f"{place}{name}/", above)

    def _groups(self, folder: Path, place: str, names: list[str]) -> Iterator[_Group]:
        used = {name for name in names if name.endswith(distributed.DATA_SUFFIX)}
        if used:
            if not (indices := [name for name in names if distributed.METADATA.fullmatch(name)]):
                raise FormatError(f"{folder} has no .metadata, so its save did not finish")
            entries = distributed.distributed_entries(folder / name for name in indices)
            yield _Group("", "", in_natural_order(entries))
            used.update(indices)
        for match in filter(None, map(_INDEX.fullmatch, names)):
            entries, listed = self.indexed(folder / match[0])
            yield _Group(match[1] + (match[3] or ""), f".{match[2].lower()}", entries, sharded=True)
            used |= {match[0], *listed}
        series: dict[tuple[str, int], list[Path]] = defaultdict(list)
        for file in (folder / name for name in names if name not in used):
            shard = _SHARD.fullmatch(file.name)
            if shard and file.suffix.lower() in (".safetensors", ".bin"):
                series[shard[1] + shard[4], int(shard[3])].append(file)
            elif _holds_weights(file):
                yield _Group(file.stem, file.suffix.lower(), self._entries(file))
            else:
                self.left_out.append(place + file.name)
        for (name, total), files in series.items():
            if len(files) < total:
                raise FormatError(f"{folder} holds {len(files)} of {total} shards of {name}")
            stem, suffix = os.path.splitext(name)
            yield _Group(stem, suffix.lower(), self._joined(folder, files), sharded=True)

    def indexed(self, path: Path) -> tuple[list[Entry], list[str]]:
        """Return the entries of the shards that an index lists, and the shards' names."""
        index = read_foreign_json(path)
        places = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
            raise FormatError(f"{path} is not an index of shards: it has no weight_map")
        names = list(dict.fromkeys(places.values()))
        entries = self._joined(path, [beside(path, name) for name in names])
        if lost := places.keys() - {entry.name for entry in entries}:
            raise FormatError(f"{path} lists {min(lost)!r}, which no shard holds")
        return entries, names

    def _joined(self, path: Path, shards: list[Path]) -> list[Entry]:
        entries: dict[str, Entry] = {}
        for file in shards:
            for entry in self._entries(file, strict=True):
                if entries.setdefault(entry.name, entry) is not entry:
                    raise FormatError(
                        f"{path} holds {entry.name!r} twice, the second in {file.name}"
                    )
        return in_natural_order(entries.values())

    def _entries(self, file: Path, strict: bool = False) -> list[Entry]:
        self._opened += 1
        if self._opened <= _OPEN_FILES:
            return _file_entries(file, strict)
        again = partial(self._reopened, file, strict)
        return [
            structs.replace(entry, source=ArraySource(partial(_view, again, number)))
            for number, entry in enumerate(again())
        ]


def _view(entries: Callable[[], list[Entry]], number: int) -> Array:
    entry = entries()[number]
    array: Array = entry.source.view(entry)
    return array


def _kind(folder: Path) -> str:
    return read_json(folder / layout.MANIFEST, layout.Manifest).kind


def _is_part_of_a_run(folder: Path, names: list[str]) -> bool:
    """Whether these are samerun's own files, whose manifest is lost or lies further up."""
    stores = "tensors" in names and (folder / "tensors").is_dir()
    return stores and ("steps" in names or any(map(checkpoints.SAVE_FILE.fullmatch, names)))


def _holds_weights(file: Path) -> bool:
    if file.suffix.lower() in formats.BY_SUFFIX or _OTHER_WEIGHTS.fullmatch(file.name):
        if not file.is_file():
            raise FormatError(f"{file} is a link to a file that is missing")
        return True
    return file.is_file() and formats.reader_by_content(file) is not None


def _file_entries(file: Path, strict: bool) -> list[Entry]:
    """A lone value has no name, and neither have the bytes of a file in an unknown format."""
    try:
        run = formats.read_file(file)
    except FormatError as error:
        suffix = file.suffix.lower()
        loose = suffix in _LOOSE_SUFFIXES or suffix not in formats.BY_SUFFIX
        is_torch = file.stem in _MODEL_STEMS or formats.reader_by_content(file) is not None
        foreign = loose and not (suffix == ".bin" and is_torch)
        if strict or not (foreign or isinstance(error, UnknownFormatError)):
            raise
        source, size = ArraySource(partial(map_file, file)), file.stat().st_size
        return [Entry(kind="value", name="", dtype="uint8", shape=(size,), source=source)]
    return [structs.replace(run.entries[0], name="")] if run.nameless else run.entries
