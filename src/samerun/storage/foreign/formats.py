"""Which reader a file needs. Checkpoints have all kinds of names, so its first bytes decide."""

from collections.abc import Callable
from pathlib import Path

from samerun.core.errors import FormatError
from samerun.storage.foreign import archives, torch_files, weights
from samerun.storage.foreign.torch_files import UnknownFormatError
from samerun.storage.in_memory import MemoryRun

Reader = Callable[[Path], MemoryRun]

BY_SUFFIX: dict[str, Reader] = {
    ".safetensors": weights.read_safetensors,
    ".npy": archives.read_npy,
    ".npz": archives.read_npz,
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"), torch_files.read_torch),
}
"""For a file whose first bytes say nothing, as when it is truncated."""
_NOT_READ = {
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x89HDF": "an HDF5 file, which samerun does not read; save the weights as safetensors",
    b"GGUF": "a GGUF file, which samerun does not read",
}
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself; run git lfs pull",
    b"<!doctype html": "a web page, as a failed download leaves",
    b"<html": "a web page, as a failed download leaves",
}


def reader_by_content(path: Path) -> Reader | None:
    """Return the reader that a file's first bytes ask for, if they ask for any."""
    if weights.is_safetensors(path):
        return weights.read_safetensors
    start = _start(path)
    if start.startswith(b"\x93NUMPY"):
        return archives.read_npy
    if start.startswith(b"PK\3\4"):
        first = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        if first.endswith(b".npy") or path.suffix.lower() == ".npz":
            return archives.read_npz
        return torch_files.read_torch if b"/" in first else None
    return torch_files.read_torch if start[:1] == b"\x80" and b"\2" <= start[1:2] <= b"\5" else None


def read_file(path: Path) -> MemoryRun:
    """Read one file of tensors, or raise with what it is instead."""
    if (reader := reader_by_content(path)) is None:
        start = _start(path)
        for magic, kind in _STAND_INS.items():
            if start.lower().startswith(magic):
                raise FormatError(f"{path} is {kind}")
        for magic, kind in _NOT_READ.items():
            if start.startswith(magic):
                raise UnknownFormatError(f"{path} is {kind}")
        if (reader := BY_SUFFIX.get(path.suffix.lower())) is None:
            raise UnknownFormatError(
                f"{path} is not a samerun run, a TensorDumper folder, or a safetensors, NumPy, "
                "torch or pickle file"
            )
    return reader(path)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)
