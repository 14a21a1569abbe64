"""Turning one rank's entries into files."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from samerun.core.digest import Summary, summarise
from samerun.core.dtypes import Array, as_bytes, by_name, name_of
from samerun.core.entry import TRAINING_KINDS, WEIGHT_KINDS, Entry, Unobserved
from samerun.core.hashing import content_hash
from samerun.core.pieces import unexpanded
from samerun.core.rows import has_row_sketch, row_width, sketch_rows
from samerun.recording.budget import Budget
from samerun.recording.options import Keep
from samerun.storage import layout
from samerun.storage.documents import write_document
from samerun.storage.tensor_files import write_tensors

if TYPE_CHECKING:
    from samerun.recording.flight import FlightRecorder

_REMEMBERED_SUMMARIES = 8192
_INLINE_BYTES = 32


class Writer:
    """Writes steps in parts. Only `summarise`, `with_rows` and `needs_values` may run on two
    threads at once."""

    def __init__(self, home: Path, budget: int) -> None:
        self._home = home
        self.budget = Budget(home / "tensors", budget)
        self._finished = self._drafts = 0
        self._flight: FlightRecorder | None = None
        self._flight_bytes = budget
        self.spoiled_steps = 0
        """In how many steps in a row an optimizer has left NaN in a weight."""
        self._step, self._index, self._sharded = -1, 0, False
        self._summaries: dict[tuple[str, str], Summary] = {}
        self._rows: dict[tuple[str, str | None, int], Array | None] = {}
        self._expanded: dict[tuple[str, tuple[int, ...], tuple[int, ...]], str] = {}
        self._entries: list[Entry] = []
        self._wanted: list[tuple[int, str]] = []
        self._sketches = bytearray()
        self._sketch_at: dict[tuple[str, str | None], tuple[int, int]] = {}

    def summarise(self, array: Array) -> Summary:
        """Digest an array. Most inputs are an earlier output, and cost only a hash."""
        key = (self._hash(array), name_of(array.dtype))
        summary = self._summaries.get(key)
        if summary is None:
            if len(self._summaries) >= _REMEMBERED_SUMMARIES:
                self._summaries, self._rows, self._expanded = {}, {}, {}
            summary = self._summaries[key] = summarise(array, key[0])
        return summary

    def _hash(self, array: Array) -> str:
        """An expanded mask comes to every layer. Once it is known, only its own memory is read."""
        if array.flags.c_contiguous or (own := unexpanded(array)).size == array.size:
            return content_hash(array)
        known, key = self._expanded, (content_hash(own), own.shape, array.shape)
        if key not in known:
            known[key] = content_hash(array)
        return known[key]

    def with_rows(self, summary: Summary, entry: Entry, array: Array | None) -> Summary:
        """Add the sketch of an activation's rows, for a tensor that will not be kept."""
        if array is None or not has_row_sketch(entry):
            return summary
        known, key = self._rows, (summary.digest.hash, entry.dtype, row_width(entry.shape))
        if key not in known:
            known[key] = sketch_rows(array, summary.digest.peak)
        return summary._replace(rows=known[key])

    def needs_values(self, entry: Entry, size: int, keep: Keep) -> bool:
        """Whether a tensor of `size` bytes may be stored, so that its digest is not enough."""
        dropped = keep == "nothing" or (keep == "budget" and size > self.budget.largest)
        return not dropped or is_inline(entry)

    def add(
        self, step: int, entry: Entry, array: Array | None, summary: Summary | None, keep: Keep
    ) -> None:
        """Add an entry. A tensor comes with its `array`, its `summary`, or both."""
        if summary is None and array is not None:
            summary = self.summarise(array)
        if summary is not None and array is not None and is_inline(entry):
            entry = replace(entry, digest=summary.digest, inline=array.tobytes())
        elif summary is not None:
            hash, rows = summary.digest.hash, None
            if keep == "flight":
                keep = "nothing"
                self._hold(replace(entry, digest=summary.digest), array)
            if keep != "nothing":
                self._wanted.append((len(self._entries), hash))
            if keep != "nothing" and array is not None:
                weight = entry.kind in WEIGHT_KINDS
                self.budget.offer(hash, array, weight=weight, limited=keep == "budget")
            if keep == "nothing" or not self.budget.locate(hash):
                table = self.with_rows(summary, entry, array).rows
                key = (hash, f"{entry.dtype} {row_width(entry.shape)}")
                rows = None if table is None else self._add_sketch(key, table)
            sketch = self._add_sketch((hash, entry.dtype), summary.sketch)
            entry = replace(entry, digest=summary.digest, sketch=sketch, row_sketch=rows)
        self._entries.append(entry)
        if len(self._entries) >= layout.PART_ENTRIES:
            self.write_part(step, [], ends_step=False)

    def _hold(self, entry: Entry, array: Array | None) -> None:
        if self._flight is None:
            from samerun.recording.flight import FlightRecorder

            self._flight = FlightRecorder(self._flight_bytes)
        if array is not None:
            self._flight.hold(entry, array)

    def restart(self) -> None:
        """Make the next part replace its step, which a restored checkpoint runs again."""
        self._step = -1

    def _add_sketch(self, key: tuple[str, str | None], sketch: Array) -> tuple[int, int]:
        if key not in self._sketch_at:
            self._sketch_at[key] = (len(self._sketches), sketch.nbytes)
            self._sketches += as_bytes(sketch).data
        return self._sketch_at[key]

    def write_part(self, step: int, unobserved: list[Unobserved], *, ends_step: bool) -> None:
        """Write the entries so far. Their tensors go first, so a part never points at nothing."""
        for at, hash, array in self._flight.end_part(step, self._entries) if self._flight else ():
            self.budget.offer(hash, array, weight=False, limited=False)
            self._wanted.append((at, hash))
        if updates := [e.digest for e in self._entries if e.kind == "update" and e.digest]:
            spoiled = any(d.nonfinite_kinds and d.nonfinite_kinds[0] for d in updates)
            self.spoiled_steps = self.spoiled_steps + ends_step if spoiled else 0
        entries = self._located(self.budget.locate)
        self.budget.flush()
        self._index = self._write(step, entries, unobserved, ends_step, "")
        self._step, self._drafts = step, 0
        self._finished += 1
        self._entries, self._wanted, self._sketches, self._sketch_at = [], [], bytearray(), {}

    def write_draft(self, step: int) -> None:
        """Write the entries so far as a part that the next one replaces. So a kill loses little,
        and the parts of a finished run do not depend on the clock."""
        if self._entries:
            self._write(step, self._located(self.budget.save()), [], False, f"-{self._drafts}")
            self._drafts += 1

    @property
    def parts(self) -> int:
        """How many parts are on disk."""
        return self._finished + bool(self._drafts)

    def _located(self, locate: Callable[[str], str | None]) -> list[Entry]:
        entries = list(self._entries)
        for at, hash in self._wanted:
            entries[at] = replace(entries[at], file=locate(hash))
        return entries

    def _write(
        self, step: int, entries: list[Entry], unobserved: list[Unobserved], ends_step: bool,
        draft: str,
    ) -> int:  # fmt: skip
        """Write the next part, and return its index within the step."""
        tensors, number = self._home / "tensors", self._finished
        names = {entry.file for entry in entries if entry.file}
        files = {name: (tensors / name).stat().st_size for name in sorted(names)}
        known = [entry for entry in entries if not _is_newer(entry)]
        newer = [entry for entry in entries if _is_newer(entry)]
        part = layout.Part(known, files, None, unobserved, ends_step, newer)
        if self._sketch_at:
            part.sketches = f"sketches-{number:06d}{draft}.safetensors"
            sketches = {"sketches": np.frombuffer(bytes(self._sketches), np.uint8)}
            files[part.sketches] = write_tensors(tensors / part.sketches, sketches)
        if not self._sharded and any(entry.shard for entry in entries):
            self._sharded = True
            write_document(self._home / layout.SHARDED, True)
        index = self._index + 1 if step == self._step else 0
        write_document(self._home / "steps" / layout.part_name(number, step, index), part)
        if self._drafts:
            (tensors / f"sketches-{number:06d}-{self._drafts - 1}.safetensors").unlink(True)
        return index


def is_inline(entry: Entry) -> bool:
    """Single numbers and an optimizer's samples are kept at every level."""
    single = entry.size <= 1 and entry.size * by_name(entry.dtype or "").itemsize <= _INLINE_BYTES
    return single or entry.kind == "optimizer_state"


def _is_newer(entry: Entry) -> bool:
    return entry.kind in TRAINING_KINDS or (entry.extended and entry.kind not in WEIGHT_KINDS)
