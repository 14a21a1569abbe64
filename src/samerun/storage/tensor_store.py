"""Tensors stored once per content hash: large ones in a file each, small ones in packs."""

from collections import OrderedDict
from pathlib import Path

from samerun.core.dtypes import Array
from samerun.storage.tensor_files import write_tensors, write_view

OWN_FILE_BYTES = 2**20
PACK_BYTES = 16 * 2**20
REMEMBERED = 50_000
"""How many hashes are remembered between flushes. The cap keeps a long run's memory flat."""


class TensorStore:
    """Writes tensors into `folder`. Packs are named `<prefix>-<number>.safetensors`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._files: OrderedDict[str, str] = OrderedDict()
        self._pack: dict[str, Array] = {}
        self._pack_bytes = self._packs = 0
        self._fresh: list[tuple[str, list[str], int]] = []

    def locate(self, hash: str) -> str | None:
        """Return the file that holds, or at the next flush will hold, this content."""
        if hash in self._files:
            self._files.move_to_end(hash)
        return self._files.get(hash)

    def put(self, hash: str, array: Array) -> str:
        """Store an array, which the caller may reuse afterwards; return its file."""
        if array.nbytes >= OWN_FILE_BYTES:
            name = f"{hash}.safetensors"
            if not (self._folder / name).exists():
                if array.flags.c_contiguous:
                    write_tensors(self._folder / name, {hash: array})
                else:
                    write_view(self._folder / name, hash, array)
                self._fresh.append((name, [hash], array.nbytes))
        else:
            name = self._pack_name()
            self._pack[hash] = array.copy()
            self._pack_bytes += array.nbytes
            if self._pack_bytes >= PACK_BYTES:
                self._write_pack()
        self._files[hash] = name
        return name

    def fresh_bytes(self) -> int:
        """The bytes put since the last flush."""
        return self._pack_bytes + sum(size for _, _, size in self._fresh)

    def drop_one(self) -> int:
        """Take back one tensor or pack that was put since the last flush; return its bytes."""
        if self._fresh:
            name, hashes, size = self._fresh.pop()
            (self._folder / name).unlink()
        else:
            hash, array = self._pack.popitem()
            hashes, size = [hash], array.nbytes
            self._pack_bytes -= size
        for hash in hashes:
            del self._files[hash]
        return size

    def flush(self) -> None:
        """Write what is still in memory."""
        if self._pack:
            self._write_pack()
        self._fresh.clear()
        while len(self._files) > REMEMBERED:
            self._files.popitem(last=False)

    def _pack_name(self) -> str:
        return f"{self._prefix}-{self._packs:06d}.safetensors"

    def _write_pack(self) -> None:
        write_tensors(self._folder / self._pack_name(), self._pack)
        self._fresh.append((self._pack_name(), list(self._pack), self._pack_bytes))
        self._pack, self._pack_bytes = {}, 0
        self._packs += 1
