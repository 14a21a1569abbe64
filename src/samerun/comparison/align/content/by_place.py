"""Linking tensors by where they stand: at a module with the same weights, name or input."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from samerun.comparison.align.content.links import (
    Family,
    Link,
    Matcher,
    Piece,
    is_scaled,
)
from samerun.comparison.align.content.streams import Stream, Tensor
from samerun.comparison.align.content.weight_links import Part, owner_of
from samerun.comparison.align.content.weights import ALIKE

_MOST_SLICES = 16


def by_weights(matcher: Matcher, tensor: Tensor, only: list[Stream] | None = None) -> Link | None:
    """A layer's output is cut, joined and permuted as the rows of its matrix are."""
    found = []
    for stream in tensor.streams:
        keys = matcher.weights.by_module.get(stream.module, []) * (stream.first.kind == "output")
        for weight in filter(None, map(matcher.weights.links.get, keys)):
            width = math.prod(weight.layout.lead(weight.shape))
            tables = [(t, f) for t, f in matcher.readings(0, tensor) if t.width == width]
            for table, ours in () if weight.whole else tables:
                options: dict[Family, list[Piece]] = defaultdict(list)
                for part in weight.parts:
                    module = owner_of(matcher.weights.candidate[part.key])
                    for other in matcher.streams_like(module, stream)[:1]:
                        wide = math.prod(part.layout.lead(part.shape))
                        for theirs, family in matcher.readings(1, other.tensor):
                            if theirs.width == wide and (only is None or other in only):
                                piece = Piece(other, theirs, part.ours, part.theirs)
                                options[family, theirs.layout].append(piece)  # type: ignore[index]
                found += [
                    matcher.link(table, ours, key[0], tuple(pieces))  # type: ignore[arg-type]
                    for key, pieces in options.items()
                    if len(pieces) == len(weight.parts)
                ]
    links = [replace(link, evidence="place") for link in found if link]
    return matcher.best(tensor, links) if links else None


def by_slices(matcher: Matcher, tensor: Tensor, only: list[Stream] | None = None) -> Link | None:
    """A fused tensor that was logged has no weights to say where its parts lie."""
    if only is None:
        free = (
            t
            for t in matcher.candidate.tensors
            if t not in matcher.takers or _is_sliced(matcher, t)
        )
        only = [t.streams[0] for t in free if t.first.kind == "value" and not t.result]
    found = []
    for stream in only if tensor.floating and not tensor.constant else ():
        for other, theirs in matcher.readings(1, stream.tensor):
            for table, ours in matcher.readings(0, tensor):
                if ours[1].scheme != "tokens" or not 4 <= table.width < other.width:
                    continue
                starts = range(0, other.width - table.width + 1, math.gcd(table.width, other.width))
                columns = np.arange(table.width)
                for start in starts if len(starts) <= _MOST_SLICES else ():
                    piece = Piece(stream, other, columns, columns + start)
                    found.append(matcher.link(table, ours, theirs, (piece,)))
    links = [link for link in found if link and link.typical < ALIKE / 2]
    return matcher.best(tensor, links) if links else None


def _is_sliced(matcher: Matcher, other: Tensor) -> bool:
    return matcher.links[matcher.takers[other]].pieces[0].theirs is not None


def by_place(matcher: Matcher, tensor: Tensor) -> Link | None:
    """The counterpart may be a tensor that the reference had earlier, if work was skipped."""
    if tensor.is_loop:
        return None
    options = [other for stream in tensor.streams for other in _same_place(matcher, stream)]
    chosen = tensor.is_data or tensor.first.selects or tensor.first.kind == "value"
    if not tensor.floating and chosen:
        options = [other for other in options if other.name == tensor.streams[0].name]
    elif not tensor.floating:  # indices count where they go into a table that both runs have
        shared = (o for o in options if any(matcher.shares_weights(s, o) for s in tensor.streams))
        link = matcher.nearest(tensor, (o for o in shared if o.tensor not in matcher.takers))
        # Indices that the candidate's script passed in are no fault of the code between.
        wrong = link and link.worst and not matcher.candidate.was_given(link.pieces[0].stream)
        return replace(link, evidence="place") if link and wrong else None
    free = [other for other in options if other.tensor not in matcher.takers]
    earlier = [o for o in options if o not in free and matcher.takers[o.tensor].time < tensor.time]
    link = matcher.nearest(tensor, free, _permutations(matcher, tensor))
    link = link or matcher.nearest(tensor, earlier)
    link = link or matcher.nearest(tensor, _fed_alike(matcher, tensor.streams[0]))
    return link and replace(link, evidence="place")


def _same_place(matcher: Matcher, stream: Stream) -> list[Stream]:
    entry = stream.first
    if entry.kind == "value":
        return [named] if (named := matcher.candidate.by_name.get(stream.name)) else []
    modules = [*matcher.weights.modules.get(stream.module, ()), stream.module]
    return [
        other for module in dict.fromkeys(modules) for other in matcher.streams_like(module, stream)
    ]


def _permutations(matcher: Matcher, tensor: Tensor) -> list[Part]:
    """The tensor's features may be in the order of a permuted weight that it meets."""
    modules = dict.fromkeys(stream.module for stream in tensor.streams)
    keys = (key for module in modules for key in matcher.weights.by_module.get(module, ()))
    parts = (link.parts for key in keys if (link := matcher.weights.links.get(key)))
    return [p for p, *others in parts if p.permuted and not others and p.theirs.max() < len(p.ours)]


def _fed_alike(matcher: Matcher, stream: Stream) -> list[Stream]:
    """Return the free outputs that the candidate's modules make of this module's input."""
    inputs = matcher.reference.by_module[stream.module, "input"] * (stream.first.kind == "output")
    links = [link for own in inputs if own.tensor.floating and (link := matcher.link_of(own))]
    takers = [s for link in links for s in link.pieces[0].stream.tensor.streams]
    found = [
        o for s in takers if s.first.kind == "input" for o in matcher.streams_like(s.module, stream)
    ]
    return [o for o in found if o is o.tensor.streams[0] and o.tensor not in matcher.takers]


def split_inputs(matcher: Matcher) -> None:
    """If a module's output is far more wrong than what the reference gave it, see whether the
    candidate gave it something else."""
    for stream in matcher.reference.streams:
        link = matcher.links.get(stream.tensor)
        if stream.first.kind != "input" or link is None or stream is stream.tensor.streams[0]:
            continue
        after = [
            matcher.links.get(s.tensor)
            for s in matcher.reference.by_module[stream.module, "output"]
        ]
        worst = max((later.worst for later in after if later), default=0.0)
        if worst <= 8 * max(link.worst, matcher.unit) or not stream.tensor.floating:
            continue
        given = _same_place(matcher, stream)
        if all(other.tensor is not link.pieces[0].stream.tensor for other in given):
            free = [other for other in given if other.tensor not in matcher.takers]
            if (own := matcher.nearest(stream.tensor, free)) and own.worst > 4 * link.worst:
                matcher.overrides[stream] = replace(own, evidence="place")


def split_outputs(matcher: Matcher) -> None:
    """Where the reference's module returns its child's output as it is, and things go wrong
    from there, see whether the candidate's changed it on the way out."""
    for tensor, link in matcher.links.items():
        ours, theirs = (
            [stream for stream in own.streams if stream.first.kind == "output"]
            for own in (tensor, link.pieces[0].stream.tensor)
        )
        if not 0 < len(theirs) < len(ours) or link.pieces[0].theirs is not None:
            continue
        own, last = ours[len(theirs)], theirs[-1].first
        outer = matcher.streams_like((last.model, last.caller), own)
        free = [o for o in outer if matcher.takers.get(o.tensor, tensor).time >= tensor.time]
        if free and matcher.shown_by([tensor]) > 8 * max(link.typical, matcher.unit):
            found = matcher.nearest(tensor, free)
            if found and (found.pieces[0].stream.name == own.name or is_scaled(found, 0.1)):
                later = tensor.streams[tensor.streams.index(own) :]
                matcher.overrides |= dict.fromkeys(later, replace(found, evidence="place"))
