"""Choosing the inputs at which two runs' rows are related."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samerun.comparison.align.content.inputs import Input, exact_keys, near_keys
from samerun.comparison.align.content.layouts import as_numbers, spread
from samerun.comparison.align.content.relation import Relation
from samerun.comparison.align.content.sequences import Pairs, pair_rows
from samerun.comparison.align.content.streams import Forward, Tensor
from samerun.core.dtypes import Array
from samerun.core.precision import coarser

_FIRST_FEW = 4
_FIRST_MANY = 48


def find_relations(reference: Forward, candidate: Forward) -> list[Relation]:
    """Return the relation at the first input that both runs have, and one more for each input of
    another length, such as a decoder's.

    Inputs that match in shape alone are paired in order. Failing that, the runs may share an early
    tensor, as when one is given embeddings or only logs.
    """
    data, inner = zip(_inputs(reference), _inputs(candidate), strict=True)
    found: list[Relation] = []
    for tensor in data[0]:
        known = (r.sides[0].table.space == t.space for r in found for t in tensor.tables)
        if not found or not (tensor.first.size == 1 or tensor.constant or any(known)):
            taken = [relation.sides[1].tensor for relation in found]
            pool = [other for other in data[1] if other not in taken]
            found += _by_value((reference, tensor), candidate, pool, near=not found)
    found = found or list(_in_order(reference, candidate, data[0][:1], data[1]))
    ours, theirs = data[0] + inner[0], data[1] + inner[1]
    for number, tensor in enumerate(() if found else ours):
        pool = theirs if number < _FIRST_FEW else theirs[:_FIRST_FEW]
        if found := _by_value((reference, tensor), candidate, pool, near=True):
            break
    return found or list(_in_order(reference, candidate, ours[:1], theirs[:_FIRST_FEW]))


def _inputs(forward: Forward) -> tuple[list[Tensor], list[Tensor]]:
    """Return what the models were given, the likeliest first, and the first other tensors."""
    tensors = [t for t in forward.tensors if not t.is_loop]
    data = [tensor for tensor in tensors if tensor.is_data]
    # A method's arguments, such as a prompt, stand for fewer passes than those of its calls.
    data = [t for t in data if any(not s.first.extended for s in t.streams)] or data
    data.sort(key=lambda tensor: (tensor.constant, -_variety(tensor)))
    rest = [tensor for tensor in tensors if not (tensor.is_data or tensor.constant)]
    return data[:_FIRST_MANY], (rest if rest or data else tensors)[:_FIRST_MANY]


def _variety(tensor: Tensor) -> int:
    """Count, up to a few, the different steps from one element to the next. Masks and positions
    have two or three, and cannot tell samples apart."""
    starts = [e.source.view(e).reshape(-1)[:1024] for e in tensor.streams[0].entries[:16]]
    return min(len(np.unique(np.diff(as_numbers(np.concatenate(starts))))), 8)


def _by_value(
    reference: tuple[Forward, Tensor], candidate: Forward, pool: list[Tensor], near: bool
) -> list[Relation]:
    best = _best(reference, candidate, pool, False)
    best = best or (_best(reference, candidate, pool, True) if near else None)
    return [best] if best else []


def _readings(
    reference: tuple[Forward, Tensor], candidate: Forward, pool: list[Tensor]
) -> Iterator[tuple[Input, Input]]:
    forward, tensor = reference
    for other in pool:
        if other.floating != tensor.floating or (other.constant and not other.is_data):
            continue
        tables = [(a, b) for a in tensor.tables for b in other.tables if a.width == b.width]
        # Ids are rows by themselves. Single floats are not, unless there is nothing else.
        tables = [(a, b) for a, b in tables if (a.width > 1) == tensor.floating] or tables
        for a, b in tables:
            yield Input(forward, tensor, a), Input(candidate, other, b)


def _best(
    reference: tuple[Forward, Tensor], candidate: Forward, pool: list[Tensor], near: bool
) -> Relation | None:
    best: Relation | None = None
    known: dict[object, Array] = {}
    for one, other in _readings(reference, candidate, pool):
        floating, keys = one.tensor.floating, None
        if not near:
            dtype = coarser(one.tensor.first.dtype, other.tensor.first.dtype)
            for table in (one.table, other.table):
                if (table, dtype) not in known:
                    known[table, dtype] = exact_keys(table, dtype)
            keys = known[one.table, dtype], known[other.table, dtype]
        elif floating and one.table.width > 1:
            keys = near_keys(one, other)
        if keys is None or np.isin(keys[0][spread(len(keys[0]), 64)], keys[1]).mean() < 0.1:
            continue
        distinct = floating and one.table.width > 1
        pairs = pair_rows(one.sequences(keys[0]), other.sequences(keys[1]), distinct)
        if not len(pairs.choice):
            continue
        r, c = (
            np.flatnonzero(one.live)[pairs.reference],
            np.flatnonzero(other.live)[pairs.candidate],
        )
        relation = Relation(one, other, Pairs(r, c, pairs.choice), True)
        if max(relation.coverage) >= 0.5 and (
            not best or sum(relation.coverage) > sum(best.coverage)
        ):
            best = relation
        if best and sum(best.coverage) == 2:
            break
    return best and _with_other_data(best)


def _with_other_data(relation: Relation) -> Relation:
    """If both runs have whole samples left, of the same lengths, one was given other data."""
    left = []
    for number, side in enumerate(relation.sides):
        untouched = np.add.reduceat(relation.paired(number), side.starts[:-1]) == 0
        left.append(np.flatnonzero(np.repeat(untouched, np.diff(side.starts)) & side.live))
    if not len(left[0]) or len(left[0]) != len(left[1]):
        return relation
    r, c = (np.concatenate([pair, rows]) for pair, rows in zip(relation.pairs, left, strict=True))
    return Relation(*relation.sides, Pairs(r, c, np.arange(len(r))), True)


def _in_order(
    reference: Forward, candidate: Forward, ours: list[Tensor], theirs: list[Tensor]
) -> Iterator[Relation]:
    for tensor in ours:
        pool = [other for other in theirs if other.is_data == tensor.is_data]
        for one, other in _readings((reference, tensor), candidate, pool):
            r, c = np.flatnonzero(one.live), np.flatnonzero(other.live)
            alike = tensor.is_data or tensor.first.name == other.tensor.first.name
            if len(r) == len(c) and alike:
                yield Relation(one, other, Pairs(r, c, np.arange(len(r))), False)
                return
