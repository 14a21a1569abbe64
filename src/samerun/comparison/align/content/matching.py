"""Finding the candidate's counterpart of each of the reference's tensors.

A few rows of each tensor, chosen through the relation, are enough to tell. Tensors pair by value if
each is the other's nearest. A tensor that is near none still pairs with the one at the same place:
on the boundary of a module that has the same weights or the same name.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from samerun.comparison.align.content.by_place import (
    by_place,
    by_slices,
    by_weights,
    split_inputs,
    split_outputs,
)
from samerun.comparison.align.content.by_value import link_by_value
from samerun.comparison.align.content.links import (
    Evidence,
    Link,
    Matcher,
    Piece,
    Pins,
)
from samerun.comparison.align.content.relation import Labels
from samerun.comparison.align.content.streams import Stream, Tensor
from samerun.comparison.align.content.weights import ALIKE


def match_tensors(matcher: Matcher, pins: Pins) -> None:
    """Find every link, and narrow the relations by them."""
    _match(matcher, pins)
    changed = False
    for tensor, link in sorted(matcher.links.items(), key=lambda item: item[0].time):
        (number, ours), (_, theirs) = link.families
        if number >= 0 and not tensor.result and link.pieces[0].theirs is None:
            tables = link.table, link.pieces[0].table
            changed |= matcher.relations[number].narrow(tables, (ours, theirs))
    if changed:
        _match(matcher, pins)


def _match(matcher: Matcher, pins: Pins) -> None:
    matcher.links, matcher.overrides, matcher.takers = {}, {}, {}
    for number, relation in enumerate(matcher.relations):
        one, other = relation.sides
        families = [(number, Labels(side.table.space, "tokens")) for side in (one, other)]
        piece = Piece(other.tensor.streams[0], other.table)
        if link := matcher.link(one.table, families[0], families[1], (piece,)):
            evidence: Evidence = "given" if relation.by_value or one.tensor.result else "place"
            matcher.accept(one.tensor, replace(link, evidence=evidence))
    left_out = _pinned(matcher, pins) | {t for t in matcher.reference.tensors if t.is_cache}
    link_by_value(matcher, _free(matcher, left_out), tokens=True)
    link_by_value(matcher, _free(matcher, left_out), tokens=False)
    # A tensor that is off by a factor may be nearer to one that is taken than to its own.
    link_by_value(matcher, _free(matcher, left_out), tokens=False, scaled=True)
    for find in (by_weights, by_slices, by_place):
        for tensor in _free(matcher, left_out):
            if not tensor.result and (link := find(matcher, tensor)):
                matcher.accept(tensor, link)
    _results(matcher, [tensor for tensor in _free(matcher, left_out) if tensor.result])
    split_inputs(matcher)
    split_outputs(matcher)


def _free(matcher: Matcher, left_out: set[Tensor]) -> list[Tensor]:
    return [t for t in matcher.reference.tensors if t not in matcher.links and t not in left_out]


def _pinned(matcher: Matcher, pins: Pins) -> set[Tensor]:
    left_out = set()
    for tensor in matcher.reference.tensors:
        names = next((pins[s.name] for s in tensor.streams if s.name in pins), None)
        if names is None or tensor in matcher.links:
            continue
        streams = [s for name in names if (s := matcher.candidate.by_name.get(name))]
        links = [matcher.nearest(tensor, streams), by_weights(matcher, tensor, streams)]
        links.append(None if any(links) else by_slices(matcher, tensor, streams))
        if link := min(filter(None, links), key=lambda link: link.error, default=None):
            matcher.accept(tensor, replace(link, evidence="given"))
        elif not names:
            left_out.add(tensor)
    return left_out


def _results(matcher: Matcher, tensors: list[Tensor]) -> None:
    """A result pairs with a result: the nearest or, if none is near, one of its shape. Only
    then may it pair with a logged value."""
    outputs = [t.streams[0] for t in matcher.candidate.tensors if t.result]
    logged = [s for s in matcher.candidate.streams if s.first.kind == "value"]
    if not matcher.reference.watched:  # what it logged last may lie anywhere in the candidate
        outputs = [t.streams[0] for t in matcher.candidate.tensors if not t.is_data]
        named = (matcher.candidate.by_name.get(t.streams[0].name) for t in tensors)
        outputs = [stream for stream in named if stream] or outputs
    taken: set[Tensor] = set()
    for near, pool in ((True, outputs), (False, outputs), (True, logged)):
        found = {}
        for tensor in (t for t in tensors if t not in matcher.links):
            free = [stream for stream in pool if near or stream.tensor not in taken]
            free = free if near or matcher.reference.watched else _unclaimed(matcher, free)
            link = matcher.nearest(tensor, free) or _widened(matcher, tensor, free)
            if link and (link.typical < ALIKE or not (near or link.rows.lacking)):
                found[tensor] = link
        for tensor, link in sorted(found.items(), key=lambda item: item[1].error):
            other = link.pieces[0].stream.tensor
            if other not in taken or link.worst <= 4 * matcher.unit:
                matcher.accept(tensor, replace(link, evidence="given"))
                taken.add(other)


def _unclaimed(matcher: Matcher, streams: list[Stream]) -> list[Stream]:
    return [s for s in streams if len(streams) == 1 or s.tensor.result]


def _widened(matcher: Matcher, tensor: Tensor, streams: list[Stream]) -> Link | None:
    """A vocabulary may be padded at its end, or be shared out among ranks."""
    link = by_weights(matcher, tensor, streams)
    ordered = link and all(
        p.theirs is not None and (p.theirs == np.arange(len(p.theirs))).all() for p in link.pieces
    )
    return link if ordered else None
