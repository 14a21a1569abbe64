"""Turning one rank's entries into files."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from samerun.core.digest import Summary, summarise
from samerun.core.dtypes import Array, as_bytes, name_of
from samerun.core.entry import WEIGHT_KINDS, Entry, Unobserved
from samerun.core.hashing import content_hash
from samerun.recording.budget import Budget
from samerun.recording.options import Keep
from samerun.storage import layout
from samerun.storage.documents import write_document
from samerun.storage.tensor_files import write_tensors

_REMEMBERED_SUMMARIES = 8192
_INLINE_BYTES = 32


class Writer:
    """Writes steps in parts. Only `summarise` may be called from two threads at once."""

    def __init__(self, home: Path, budget: int) -> None:
        self._home = home
        self.budget = Budget(home / "tensors", budget)
        self.parts = 0
        self._index, self._sharded = 0, False
        self._summaries: dict[tuple[str, str], Summary] = {}
        self._entries: list[Entry] = []
        self._wanted: list[tuple[int, str]] = []
        self._sketches = bytearray()
        self._sketch_at: dict[tuple[str, str | None], tuple[int, int]] = {}

    def summarise(self, array: Array) -> Summary:
        """Digest a contiguous array. Most inputs are an earlier output, and cost only a hash."""
        key = (content_hash(array), name_of(array.dtype))
        summary = self._summaries.get(key)
        if summary is None:
            if len(self._summaries) >= _REMEMBERED_SUMMARIES:
                self._summaries = {}
            summary = self._summaries[key] = summarise(array, key[0])
        return summary

    def add(
        self, step: int, entry: Entry, array: Array | None, summary: Summary | None, keep: Keep
    ) -> None:
        """Add an entry. A tensor comes with its `array`, its `summary`, or both."""
        if summary is None and array is not None:
            summary = self.summarise(array)
        if summary is not None:
            digest = summary.digest
            if array is not None and array.size <= 1 and array.nbytes <= _INLINE_BYTES:
                entry = replace(entry, digest=digest, inline=array.tobytes())
            else:
                sketch = self._add_sketch((digest.hash, entry.dtype), summary.sketch)
                entry = replace(entry, digest=digest, sketch=sketch)
                if keep != "nothing":
                    self._wanted.append((len(self._entries), digest.hash))
                if keep != "nothing" and array is not None:
                    weight = entry.kind in WEIGHT_KINDS
                    self.budget.offer(digest.hash, array, weight=weight, limited=keep == "budget")
        self._entries.append(entry)
        if len(self._entries) >= layout.PART_ENTRIES:
            self.write_part(step, [], ends_step=False)

    def _add_sketch(self, key: tuple[str, str | None], sketch: Array) -> tuple[int, int]:
        if key not in self._sketch_at:
            self._sketch_at[key] = (len(self._sketches), sketch.nbytes)
            self._sketches += as_bytes(sketch).data
        return self._sketch_at[key]

    def write_part(self, step: int, unobserved: list[Unobserved], *, ends_step: bool) -> None:
        """Write the entries so far. Their tensors go first, so a part never points at nothing."""
        tensors = self._home / "tensors"
        for at, hash in self._wanted:
            self._entries[at] = replace(self._entries[at], file=self.budget.locate(hash))
        self.budget.flush()
        names = {entry.file for entry in self._entries if entry.file}
        files = {name: (tensors / name).stat().st_size for name in sorted(names)}
        part = layout.Part(self._entries, files, None, unobserved, ends_step)
        if self._sketch_at:
            part.sketches = f"sketches-{self.parts:06d}.safetensors"
            sketches = {"sketches": np.frombuffer(self._sketches, np.uint8)}
            files[part.sketches] = write_tensors(tensors / part.sketches, sketches)
        if not self._sharded and any(entry.shard for entry in self._entries):
            self._sharded = True
            write_document(self._home / layout.SHARDED, True)
        write_document(self._home / "steps" / layout.part_name(self.parts, step, self._index), part)
        self.parts += 1
        self._index = 0 if ends_step else self._index + 1
        self._entries, self._wanted, self._sketches, self._sketch_at = [], [], bytearray(), {}
