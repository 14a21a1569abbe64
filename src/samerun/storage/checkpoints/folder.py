"""A folder of checkpoints. docs/format.md describes it."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from samerun.adapters.nests import MAX_DEPTH
from samerun.core import dtypes
from samerun.core.description import Setup, checked
from samerun.core.dtypes import Array
from samerun.core.entry import FileName, Shape, Shard
from samerun.core.errors import FormatError, OccupiedError
from samerun.core.hashing import content_hash, verified
from samerun.storage import layout
from samerun.storage.checkpoints.locks import locked
from samerun.storage.documents import TEMPORARY_SUFFIX, read_document, write_document
from samerun.storage.tensor_files import OpenFiles, TensorFile, write_tensors

KIND = "checkpoint"
SAVE_FILE = re.compile(r"(\d{8,18})-step(\d{1,18})\.json")
_SHARED_BYTES = 2**14
"""Tensors from this size on get a file of their own, which later checkpoints share."""


class Tagged(msgspec.Struct, array_like=True, omit_defaults=True):
    """Any state but a plain JSON value: its kind, its named parts, and facts about it."""

    tag: str
    parts: list[tuple[State, State]] = []
    note: Any = None


State = Tagged | str | int | float | bool | None


class Stored(msgspec.Struct, array_like=True):
    """Where one tensor lies."""

    dtype: str
    shape: Shape
    hash: Annotated[str, msgspec.Meta(max_length=32)]
    file: FileName


class Saved(msgspec.Struct):
    """One checkpoint. A `tensor` in `members` has its place in `tensors` as its note's first
    item."""

    members: dict[str, State]
    tensors: list[Stored] = []
    setup: Setup = msgspec.field(default_factory=Setup)
    """The members when the `Checkpoint` was made."""
    optimizers: Setup = msgspec.field(default_factory=Setup)
    """The optimizers when it was saved."""
    shards: dict[int, Shard] = {}
    """For each of `tensors` that is a rank's part of a DTensor, where it lies."""


def list_saves(folder: Path) -> list[tuple[int, Path]]:
    """Return the step and document of each checkpoint, the latest saved first."""
    matches = filter(None, map(SAVE_FILE.fullmatch, os.listdir(folder)))
    return [(int(m[2]), folder / m[0]) for m in sorted(matches, key=lambda m: -int(m[1]))]


def check_folder(folder: Path) -> bool:
    """Return whether `folder` holds checkpoints, and raise if it holds something else."""
    if folder.exists() and not folder.is_dir():
        raise OccupiedError(f"{folder} is a file; checkpoints need a folder")
    names = os.listdir(folder) if folder.exists() else []
    if layout.MANIFEST in names or "tensors" in names or any(map(SAVE_FILE.fullmatch, names)):
        layout.check_manifest(folder, KIND)
        return True
    return False


def mark_folder(folder: Path) -> None:
    """Make `folder` one of checkpoints, if it is not yet."""
    if not check_folder(folder):
        layout.write_manifest(folder, KIND)
        sync(folder / layout.MANIFEST)


def write_checkpoint(
    folder: Path,
    step: int,
    saved: Saved,
    tensors: Sequence[Any],
    retain: Callable[[list[tuple[int, Path]]], list[Path]],
) -> None:
    """Add a checkpoint, and only then drop those that `retain` leaves out of the list of all.

    `tensors` are functions that give arrays.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, writing=True):
        mark_folder(folder)
        (folder / "tensors").mkdir(exist_ok=True)
        older = list_saves(folder)
        number = int(older[0][1].name.partition("-")[0]) + 1 if older else 0
        try:
            saved.tensors = _write_tensors(
                folder / "tensors", f"pack-{number:08d}.safetensors", tensors
            )
            path = folder / f"{number:08d}-step{step}.json"
            write_document(path, saved)
            for written in (path, folder):
                sync(written)
            kept = retain([(step, path), *older])
            for _, other in older:
                if other not in kept:
                    other.unlink()
        finally:
            _collect_garbage(folder)


def _write_tensors(folder: Path, pack_name: str, tensors: Sequence[Any]) -> list[Stored]:
    pack: dict[str, Array] = {}
    claimed: dict[str, int] = {}

    def store(number: int) -> Stored:
        array = tensors[number]()
        array = array if array.flags.c_contiguous else array.copy()
        hash, name = content_hash(array), pack_name
        if array.nbytes < _SHARED_BYTES:
            pack[hash] = array
        else:
            name = f"{hash}.safetensors"
            if claimed.setdefault(hash, number) == number and not _is_intact(folder / name, hash):
                write_tensors(folder / name, {hash: array})
                sync(folder / name)
        return Stored(dtypes.name_of(array.dtype), array.shape, hash, name)

    # While one thread waits for the disk, another hashes or writes.
    with ThreadPoolExecutor(4) as pool:
        futures = []
        # A pool takes no more work once the interpreter is exiting, and a save must still finish.
        with suppress(RuntimeError):
            for number in range(len(tensors)):
                futures.append(pool.submit(store, number))
        stored = [future.result() for future in futures]
    stored += map(store, range(len(stored), len(tensors)))
    write_tensors(folder / pack_name, pack)
    for written in (folder / pack_name, folder):
        sync(written)
    return stored


def _is_intact(path: Path, hash: str) -> bool:
    """A shared file that has gone bad is written again, or every later checkpoint would be bad."""
    try:
        return content_hash(TensorFile(path).raw(hash)) == hash
    except (OSError, FormatError):
        return False


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the device."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # some mounts cannot
            raise
    finally:
        os.close(descriptor)


def _collect_garbage(folder: Path) -> None:
    """Remove what no checkpoint uses, such as the leftovers of a save that was killed."""
    used: set[str] = set()
    for _, path in list_saves(folder):
        try:
            used.update(stored.file for stored in read_document(path, Saved).tensors)
        except FormatError:
            continue
    for path in [*(folder / "tensors").iterdir(), *folder.glob(f".*{TEMPORARY_SUFFIX}")]:
        if path.name not in used and (path.suffix == ".safetensors" or path.name[0] == "."):
            path.unlink(missing_ok=True)


class CheckpointFile:
    """One checkpoint, opened. Its tensors are mapped on request."""

    def __init__(self, path: Path) -> None:
        self.path, self.saved = path, read_document(path, Saved)
        for setup in (self.saved.setup, self.saved.optimizers):
            checked(setup, path)
        self._open = OpenFiles()

    def stored(self, state: Tagged) -> Stored:
        """Return where the tensor that `state` stands for lies."""
        return self.saved.tensors[self._number(state)]

    def _number(self, state: Tagged) -> int:
        number = state.note[0] if isinstance(state.note, list) and state.note else None
        if not (isinstance(number, int) and 0 <= number < len(self.saved.tensors)):
            raise FormatError(f"{self.path} is damaged: it names a tensor that it does not list")
        return number

    def shard(self, state: Tagged) -> Shard | None:
        """Return where that tensor lies in a larger one, if it is a part."""
        return self.saved.shards.get(self._number(state))

    def view(self, stored: Stored) -> Array:
        """Return a tensor, mapped and read-only."""
        return self._open.get(f"{self.path.parent}/tensors/{stored.file}").view(
            stored.hash, stored.dtype, stored.shape
        )

    def leaves(self) -> Iterator[tuple[str, State]]:
        """Yield each tensor and plain value, named by its member and keys."""
        pending: list[tuple[str, State, int]] = [
            (n, s, 0) for n, s in reversed(self.saved.members.items())
        ]
        while pending:
            name, state, depth = pending.pop()
            if depth > 2 * MAX_DEPTH:
                raise FormatError(f"{self.path} is nested more than {2 * MAX_DEPTH} deep")
            if isinstance(state, Tagged) and state.parts:
                for number, (key, part) in reversed(list(enumerate(state.parts))):
                    label = number if key is None or isinstance(key, Tagged) else key
                    pending.append((f"{name}.{label}" if label != "" else name, part, depth + 1))
            else:
                yield name, state

    def verify(self) -> None:
        """Raise, with the member and key, unless every tensor matches its hash."""

        def check(item: tuple[str, Tagged]) -> None:
            stored = self.stored(item[1])
            try:
                verified(self.view(stored), stored.hash, stored.file)
            except FormatError as error:
                raise FormatError(f"{item[0]} in {self.path}: {error}") from error

        tensors = [(n, s) for n, s in self.leaves() if isinstance(s, Tagged) and s.tag == "tensor"]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, tensors))
