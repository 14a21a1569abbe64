"""Making the candidate's entries in the reference's shape, so that the usual measures apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import structs

from samerun.comparison.align.alignment import REBUILT
from samerun.comparison.align.content.layouts import Table, as_slice, contiguous
from samerun.comparison.align.content.links import Piece
from samerun.comparison.align.content.relation import Rows
from samerun.comparison.align.content.weight_links import WeightLink
from samerun.core import dtypes
from samerun.core.digest import summarise
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.hashing import content_hash
from samerun.storage.in_memory import ArraySource


def rebuilt(like: Entry, make: Callable[[], Array], twin: Entry | None = None) -> Entry:
    """Return an entry whose tensor `make` gives whenever it is read, so that a step holds none."""
    array = contiguous(make())
    hash, dtype = content_hash(array), dtypes.name_of(array.dtype)
    if twin and twin.digest and (twin.digest.hash, twin.dtype) == (hash, dtype):
        return borrowing(like, twin)
    digest, sketch, _ = summarise(array, hash)
    return structs.replace(
        like, dtype=dtype, shape=array.shape, shard=None, digest=digest, file=REBUILT, inline=None,
        source=ArraySource(lambda: contiguous(make()), sketch),
    )  # fmt: skip


def borrowing(like: Entry, other: Entry) -> Entry:
    """Return an entry with the facts of `like` and the tensor of `other`."""
    return structs.replace(
        like, dtype=other.dtype, shape=other.shape, shard=None, digest=other.digest,
        file=other.file, inline=other.inline, sketch=other.sketch, row_sketch=other.row_sketch,
        source=_Borrowed(other),
    )  # fmt: skip


class _Borrowed:
    """Another entry's data, in the shape of the entry that asks."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def view(self, entry: Entry) -> Array:
        array: Array = self._entry.source.view(self._entry)
        return array.reshape(entry.shape)

    def sketch(self, entry: Entry) -> Array:
        sketch: Array = self._entry.source.sketch(self._entry)
        return sketch

    def row_sketch(self, entry: Entry) -> Array | None:
        return None


def reshaped(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """Return an entry in another shape of its size. Its digest still holds."""
    if entry.shape == shape:
        return entry
    return structs.replace(entry, shape=shape, shard=None, source=_Borrowed(entry))


def weight_of(link: WeightLink, reference: Entry, parts: Sequence[Entry]) -> Entry | None:
    """Return the candidate's side of a weight or of its gradient; None if it takes elements that
    were kept as digests only."""
    if link.as_is:
        return reshaped(parts[0], reference.shape)
    if not all(part.full for part in parts):
        return None
    return rebuilt(parts[0], lambda: link.read([p.source.view(p) for p in parts]), reference)


def activation_of(
    table: Table, call: int, rows: Rows, pieces: Sequence[Piece], factor: float = 1.0
) -> tuple[Entry, Entry] | None:
    """Return one call's tensor and the candidate's side of it; None if none of its rows pair.

    Rows without a partner are zero on both sides. If a row has several, the two are tables of the
    pairs.
    """
    entry, (start, end) = table.entries[call], table.starts[call : call + 2]
    span = slice(*rows.reference.searchsorted([start, end]))
    i, j = rows.reference[span] - start, rows.candidate[span]
    if not len(i):
        return None
    other = pieces[0].table
    first = int(other.starts.searchsorted(j[0], "right")) - 1
    like = other.entries[first]
    repeats = not np.diff(i).all()
    complete = len(i) == end - start and not repeats
    same_rows = complete and as_slice(j).__class__ is slice and like.size == entry.size
    same_rows = same_rows and j[0] == other.starts[first] and pieces[0].theirs is None
    if same_rows and factor == 1:
        ours, theirs = (t.layout.moves(e.shape) for t, e in ((table, entry), (other, like)))
        if not (ours or theirs) or (table.layout, entry.shape) == (other.layout, like.shape):
            return entry, reshaped(like, entry.shape)

    def shaped(taken: Array) -> Array:
        if repeats:
            return taken
        if not complete:
            filled = np.zeros((end - start, table.width), taken.dtype)
            filled[i] = taken
            taken = filled
        return table.layout.tensor(taken, entry.shape)

    def candidate() -> Array:
        parts = [piece.table.take(j) for piece in pieces]
        taken = parts[0]
        if pieces[0].theirs is not None:
            taken = np.empty((len(j), table.width), parts[0].dtype)
            for piece, part in zip(pieces, parts, strict=True):
                assert piece.ours is not None and piece.theirs is not None
                taken[:, as_slice(piece.ours)] = part[:, as_slice(piece.theirs)]
        return shaped(taken if factor == 1 else (dtypes.widen(taken) * factor).astype(taken.dtype))

    if not complete:
        entry = rebuilt(entry, lambda: shaped(table.take(i + start)))
    return entry, rebuilt(like, candidate, entry)
