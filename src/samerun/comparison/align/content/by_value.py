"""Linking tensors that are each other's nearest, by a few of their rows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from samerun.comparison.align.content.layouts import row_errors
from samerun.comparison.align.content.links import (
    Family,
    Link,
    Matcher,
    Piece,
    is_scaled,
)
from samerun.comparison.align.content.streams import Tensor
from samerun.comparison.align.content.weights import ALIKE
from samerun.core.dtypes import Array

_SUSPECTS = 6


def link_by_value(
    matcher: Matcher, tensors: list[Tensor], tokens: bool, scaled: bool = False
) -> None:
    """Search in two rounds: tensors with a row for each token, and then the rest."""
    pools: dict[tuple[int, bool], dict[Family, list[Piece]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for other in matcher.candidate.tensors:
        if not (other.constant or other.is_cache) and (tokens or other not in matcher.takers):
            for table, family in matcher.readings(1, other):
                if not tokens or (family[0] >= 0 and family[1].scheme == "tokens"):
                    pools[table.width, other.floating][family].append(
                        Piece(other.streams[0], table)
                    )
    stacks: dict[object, Array] = {}
    nearest: dict[Tensor, Link] = {}
    for tensor in tensors:
        if tensor.constant or tensor.result or tensor.first.size == 1:
            continue
        suspects = []
        for table, ours in matcher.readings(0, tensor):
            if tokens and (ours[0] < 0 or ours[1].scheme != "tokens"):
                continue
            for theirs, pieces in pools.get((table.width, tensor.floating), {}).items():
                if (rows := matcher.rows(ours, theirs)) is None:
                    continue
                if (key := (table.width, tensor.floating, ours, theirs)) not in stacks:
                    j = rows.candidate[rows.probe]
                    stacks[key] = np.stack([p.table.probe(j) for p in pieces]).astype("f4")
                own = table.probe(rows.reference[rows.probe]).astype("f4")
                suspects += [
                    Link(table, rows, (pieces[at],), (ours, theirs), typical, worst)
                    for at, typical, worst in _nearest_of(own, stacks[key])
                ]
        if suspects:
            nearest[tensor] = matcher.best(tensor, suspects)
    least: dict[Tensor, float] = defaultdict(lambda: math.inf)
    for link in (*matcher.links.values(), *nearest.values()):
        other = link.pieces[0].stream.tensor
        least[other] = min(least[other], link.error)
    for tensor, link in nearest.items():
        best = least[link.pieces[0].stream.tensor]
        mutual = link.typical < ALIKE and link.error <= 1.05 * best + matcher.unit
        mutual = mutual and (not scaled or is_scaled(link, 0.05))
        if tensor.is_loop or link.pieces[0].stream.tensor.is_loop:  # half the calls could match
            mutual = (
                mutual
                and link.worst < ALIKE
                and link.pieces[0].stream.tensor.is_loop != tensor.is_loop
            )
        if mutual if tensor.floating else _equal(link):
            matcher.accept(tensor, link)


def _nearest_of(own: Array, stack: Array) -> Iterator[tuple[int, float, float]]:
    """Yield the place, the typical error and the worst of the few nearest tables in a stack."""
    places = np.arange(len(stack))
    if len(stack) > 4 * _SUSPECTS:  # a look at a few columns keeps a deep model's cost low
        few = slice(None, None, max(1, own.shape[1] // 16))
        rough = np.sort(row_errors(own[:, few], stack[:, :, few]), axis=1)[:, (len(own) - 1) // 2]
        places = np.argpartition(rough, _SUSPECTS)[:_SUSPECTS]
    errors = np.sort(row_errors(own, stack[places]), axis=1)
    typical = errors[:, (len(own) - 1) // 2]
    for at in typical.argsort(kind="stable")[:_SUSPECTS]:
        yield int(places[at]), float(typical[at]), float(errors[at, -1])


def _equal(link: Link) -> bool:
    """Integers that differ anywhere, such as positions under other padding, are not one tensor."""
    rows, other = link.rows, link.pieces[0].table
    return not link.worst and np.array_equal(
        link.table.take(rows.reference), other.take(rows.candidate)
    )
