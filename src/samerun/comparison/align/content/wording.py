"""Putting links and relations into words."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from samerun.comparison.align.content.links import Link
from samerun.comparison.align.content.relation import Relation
from samerun.comparison.align.content.weight_links import WeightLink
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.text import count, plain


def some(names: Sequence[str], most: int = 3) -> str:
    """Name the first few, and count the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(plain(name, 80) for name in names[:most]) + more


def _indices(what: str, indices: Array, total: int) -> str:
    steps = np.diff(indices)
    if (steps == 1).all():
        return "" if len(indices) == total else f"{what} {indices[0]}:{indices[-1] + 1} of {total}"
    start = ", ".join(map(str, indices[:6])) + ", ..." * (len(indices) > 6)
    order = "permuted" if (steps < 0).any() else "interleaved"
    return f"{what} {order} ({start})"


def how_weight(link: WeightLink, reference: Entry, candidate: Entry) -> str:
    """Say how a weight lies in the candidate."""
    part, words = link.parts[0], []
    if link.transposed:
        axes = (
            np.array(part.layout.axes)[np.argsort(link.layout.axes)]
            if len(part.shape) == len(link.shape)
            else part.layout.axes
        )
        words.append(
            "transposed" if len(link.shape) == 2 else f"transposed by {[int(a) for a in axes]}"
        )
    elif link.whole and part.shape != link.shape:
        words.append(f"reshaped to {list(part.shape)}")
    what = "rows" if not link.layout.axes or link.layout.axes[0] == 0 else "columns"
    if len(link.parts) > 1:
        words.append(f"split by {what} into {len(link.parts)}")
    elif not link.whole:
        total = math.prod(part.layout.lead(part.shape))
        words.append("fused, as " * (total > len(part.theirs)) + _indices(what, part.theirs, total))
    if reference.dtype != candidate.dtype:
        words.append(f"cast to {candidate.dtype}")
    return ", ".join(words)


def how_tensor(link: Link) -> str:
    """Say how a tensor lies in the candidate."""
    piece, words = link.pieces[0], []
    ours, theirs = link.table.entries[0], piece.table.entries[0]
    if link.table.layout.axes != piece.table.layout.axes and (
        link.table.moves or piece.table.moves
    ):
        words.append(f"axes in another order, {list(ours.shape)} against {list(theirs.shape)}")
    if len(link.pieces) > 1:
        words.append(f"split by columns into {len(link.pieces)}")
    elif piece.theirs is not None:
        words.append(_indices("columns", piece.theirs, piece.table.width))
    return ", ".join(filter(None, words))


def how_rows(relation: Relation) -> Iterator[str]:
    """Say where the rows were paired, and how each run batches them."""
    one, other = (plain(side.tensor.streams[0].name, 80) for side in relation.sides)
    batches = []
    for number, side in enumerate(relation.sides):
        padding = int(relation.padding(number).sum())
        calls = count(len(side.shapes), "call")
        batches.append(
            f"{side.size - padding:,} in {calls}" + f", and {padding:,} of padding" * bool(padding)
        )
    order = "" if relation.in_order else ", regrouped or in another order"
    how = "by value" if relation.by_value else "by position, since no values match"
    yield f"Rows were paired {how}{order}: {one} ({batches[0]}) with {other} ({batches[1]})."
    if relation.ties:
        yield (
            f"{count(relation.ties, 'row has', 'rows have')} several equally good partners. "
            "The nearest in order was taken."
        )
