"""Telling a fault from a tensor that a port merely computes in another form.

A port may fold a scale into the next layer, or add a bias later. Its tensor then differs, and those
that it feeds agree again. Such a pair is dropped. In half precision a fault can be lost in the
rounding that follows, so there a difference that heals leaves the verdict open.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samerun.comparison.align.content.links import Link, Matcher, is_scaled
from samerun.comparison.align.content.streams import Tensor
from samerun.comparison.align.content.weights import ALIKE

_JUMP = 8
"""An error this many times another is no longer of its size."""
_LOST = 1000
"""No fault shrinks this much on its way into the next tensor."""
_FAINT = 30
"""Nor does a tensor that is wholly wrong shrink this much, as a rule."""
_HALF = 1e-4
"""Precisions whose roundings are larger than this are half precision."""


class Healed(NamedTuple):
    """A pair that was dropped. If `doubtful`, it may have been a fault."""

    tensor: Tensor
    link: Link
    doubtful: bool


def has_healed(error: float, after: float, noise: float) -> bool:
    """Whether an error is gone from what it feeds, whose error is `after`."""
    return error > _JUMP * max(after, noise / 2) and (after <= 4 * noise or error > _LOST * after)


def drop_healed(matcher: Matcher) -> list[Healed]:
    """Remove the links whose difference does not reach the tensors that they feed."""
    links, floor = matcher.links, 2 * matcher.unit
    noise: dict[Tensor, float] = {}
    level = floor
    for tensor in matcher.reference.tensors:
        noise[tensor] = level
        if (link := links.get(tensor)) and link.worst <= max(_JUMP * level, 1e-5):
            steady = link.evidence != "place" or link.worst <= 2 * level
            level = max(level, link.typical) if steady else level
    shown: dict[Tensor, float] = {}
    healed = []
    # Where nothing paired lies downstream, only the results can vouch for a tensor.
    ends = max((link.worst for tensor, link in links.items() if tensor.result), default=math.inf)
    for tensor in reversed(matcher.reference.tensors):
        after = max((shown.get(fed, 0.0) for fed in tensor.feeds), default=ends)
        shown[tensor] = after
        if (link := links.get(tensor)) is None:
            continue
        if link.evidence == "given" or _named_alike(tensor, link):
            shown[tensor] = link.worst
            continue
        strong = link.typical < ALIKE and tensor.floating
        own = _has_same_inputs(matcher, tensor, link)
        # A tensor that merely stands at the same place counts only if something does go wrong.
        quiet = after <= max(_JUMP * noise[tensor], link.worst / _FAINT)
        idle = not (strong or own) and quiet and link.worst > 4 * noise[tensor]
        scaled = matcher.unit > _HALF and strong and is_scaled(link, 4 * noise[tensor])
        if scaled or not (idle or has_healed(link.worst, after, noise[tensor])):
            shown[tensor] = link.worst
        else:
            del links[tensor]
            doubtful = matcher.unit > _HALF and (strong or own) and tensor.floating
            healed.append(Healed(tensor, link, doubtful))
    return healed[::-1]


def _named_alike(tensor: Tensor, link: Link) -> bool:
    """Values that both programs log under one name are meant to be equal."""
    ours = {stream.name for stream in tensor.streams if stream.first.kind == "value"}
    return any(stream.name in ours for stream in link.pieces[0].stream.tensor.streams)


def _has_same_inputs(matcher: Matcher, tensor: Tensor, link: Link) -> bool:
    """Whether it is the output of a module whose weights and inputs the counterpart's shares."""
    ours, theirs = tensor.streams[0], link.pieces[0].stream
    if not ours.first.kind == theirs.first.kind == "output" or not matcher.shares_weights(
        ours, theirs
    ):
        return False
    if not matcher.is_only_taker(tensor, link):
        return False
    given = {s.tensor for s in matcher.candidate.by_module[theirs.module, "input"]}
    inputs = (matcher.link_of(s) for s in matcher.reference.by_module[ours.module, "input"])
    return any(
        own and own.typical < ALIKE and own.pieces[0].stream.tensor in given for own in inputs
    )
