"""Following the error of a half-precision run through its operations, against a widened replay.

A module's boundary can hide a loss: attention averages wrong rotary angles away until it has
learned to attend. So each operation's result is measured too.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.core.digest import COLUMNS, DIRECT, sketch_dtype
from samerun.core.dtypes import Array, family
from samerun.core.operation import Operation, Value
from samerun.core.precision import mantissa_bits
from samerun.symptoms.thresholds import THRESHOLDS

_CASTS = frozenset({"to_copy", "copy", "clone", "detach", "alias", "lift_fresh"})
"""Widening drops some of these, and a replay adds others, so they do not pair."""
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "exponential", "multinomial", "poisson")
_MOST_ROUNDINGS = 100
_ADDED = 1.2
"""An operation whose result is this much worse than its operands has added an error."""


def error_between(half: Value, wide: Value) -> float:
    """Estimate the relative error of a tensor. Other integers, shapes or NaNs give infinity."""
    a, b = half.unmasked or half.digest, wide.unmasked or wide.digest
    if half.digest.hash == wide.digest.hash:
        return 0.0
    is_float = family(half.dtype) in ("float", "complex")
    if not is_float or half.shape != wide.shape or not a.same_nonfinite(b):
        return math.inf
    one, other = _vector(half) * a.peak, _vector(wide) * b.peak
    length = min(one.size, other.size)
    gain = 1 if half.size <= DIRECT else math.sqrt(4 * COLUMNS / max(length, 1))
    return gain * float(np.linalg.norm(one[:length] - other[:length])) / (b.norm or a.norm or 1)


def _vector(value: Value) -> Array:
    dtype = sketch_dtype(value.dtype)
    return np.frombuffer(value.sketch, dtype, len(value.sketch) // dtype.itemsize).astype(float)


@dataclass(eq=False)
class Node:
    """One result of the half-precision run. `error` is None where it has no counterpart."""

    operation: Operation
    value: Value
    error: float | None
    feeds: list[tuple["Node | None", float | None]]
    """What made each operand, and that operand's error."""
    origin: "Node | None" = None
    """The first result on the way here that is over the limit."""
    excused: bool = False
    """It follows other random numbers, or a choice that rounding has flipped."""

    @property
    def given(self) -> float:
        """The largest error of an operand."""
        return max((error or 0.0 for _, error in self.feeds), default=0.0)


class Loss(NamedTuple):
    """An error over the limit that has spoiled other values, and the operation that let it in."""

    origin: Node
    user: Operation


class ErrorFlow:
    """The operations of one step in both runs. `unit` is the half-precision dtype's rounding."""

    def __init__(self, half: Sequence[Operation], wide: Sequence[Operation], unit: float) -> None:
        self._unit, self.limit = unit, THRESHOLDS.lost_roundings * unit
        self._made: dict[str, list[Node]] = {}
        self.losses: list[Loss] = []
        partners = dict(_keyed(wide))
        keys = {id(operation): key for key, operation in _keyed(half)}
        for operation in half:
            self._add(operation, partners.get(keys.get(id(operation))))

    def maker_of(self, hash: str, position: float = math.inf) -> Node | None:
        """Return the latest result with these bytes, before the entry at `position`."""
        nodes = reversed(self._made.get(hash, ()))
        return next((node for node in nodes if node.operation.position <= position), None)

    def _add(self, operation: Operation, partner: Operation | None) -> None:
        errors = _errors(operation.operands, partner.operands if partner else None)
        feeds = [
            (self.maker_of(value.digest.hash), error)
            for value, error in zip(operation.operands, errors, strict=True)
        ]
        # The replay gives each module exact inputs, so nothing passes through those.
        carried = [n for n, error in feeds if n and (error is None or error > 2 * self._unit)]
        lossy = [
            n for n, error in feeds if n and n.origin and (error is None or error > self.limit)
        ]
        floats = sum(family(v.dtype) == "float" and v.size > 1 for v in operation.operands)
        results = _errors(operation.results, partner.results if partner else None)
        for value, error in zip(operation.results, results, strict=True):
            node = Node(operation, value, error, feeds, excused=any(n.excused for n in carried))
            if error is None:
                node.origin = lossy[0].origin if lossy else None
            elif error > self.limit and not node.excused:
                node.origin = lossy[0].origin if lossy else node
                if not lossy and partner and self._is_other_work(node, partner):
                    node.origin, node.excused = None, True
                elif lossy and floats > 1 and node.origin is not None:
                    self.losses.append(Loss(node.origin, operation))
            self._made.setdefault(value.digest.hash, []).append(node)

    def _is_other_work(self, node: Node, partner: Operation) -> bool:
        """Whether a result differs for a reason other than precision: random numbers, a discrete
        choice, or other data from a loader."""
        operation = node.operation
        constants = {re.sub(r"\w*dtype=[\w.]+|[, ]", "", o.arguments) for o in (operation, partner)}
        return (
            operation.name.startswith(_DRAWS)
            or "dropout" in operation.name
            or family(node.value.dtype) == "integer"
            or [v.shape for v in operation.results] != [v.shape for v in partner.results]
            or len(constants) > 1
            or any(maker is None and (error or 0) > self.limit for maker, error in node.feeds)
        )

    def blamed(self, origin: Node) -> list[Operation]:
        """Return where the precision is lost, likeliest first: the last rounding before the error
        blows up, the coarsest rounding before that, and the operation that blows it up."""
        roundings: list[Node] = []
        node: Node | None = origin
        while node is not None and len(roundings) < _MOST_ROUNDINGS:
            # Under autocast an exact operand is rounded by a cast, which has no error of its own.
            source, error = max(node.feeds, key=_weight, default=(None, 0.0))
            node = source if error is None or error > self._unit / 100 else None
            roundings += [node] if node is not None and _rounds(node) else []
        own = origin.value.digest.nonfinite or origin.given <= self._unit / 100
        if _is_half(origin.value) and (own or not origin.value.digest.norm):
            return [origin.operation, *(node.operation for node in roundings)]
        first, rest = roundings[:1], [n for n in roundings if _line(n) != _line(roundings[0])]
        coarsest = sorted(rest, key=lambda n: n.given - (n.error or self._unit / 2))[:1]
        return [node.operation for node in (*first, *coarsest, origin)]


def _line(node: Node) -> object:
    line = node.operation.line
    return line and (line.file, line.line)


def _weight(feed: tuple[Node | None, float | None]) -> float:
    return 0.0 if feed[0] is None else math.inf if feed[1] is None else feed[1]


def _rounds(node: Node) -> bool:
    """Whether a result was rounded to half precision, and was not only moved."""
    if not _is_half(node.value):
        return False
    if node.error is None:
        return node.operation.name in _CASTS and not all(map(_is_half, node.operation.operands))
    return node.error > _ADDED * node.given or len(node.operation.operands) > 1


def _is_half(value: Value) -> bool:
    return (mantissa_bits(value.dtype) or 52) < 23


def _errors(half: Sequence[Value], wide: Sequence[Value] | None) -> list[float | None]:
    if wide is None or len(wide) != len(half):
        return [None] * len(half)
    with np.errstate(all="ignore"):
        return [error_between(a, b) for a, b in zip(half, wide, strict=True)]


def _keyed(operations: Sequence[Operation]) -> Iterator[tuple[object, Operation]]:
    """Both runs execute the same lines, so an operation is known by its line and its turn there."""
    turns: Counter[object] = Counter()
    for o in operations:
        if o.name not in _CASTS and o.line is not None:
            stack = tuple((line.file, line.line) for line in (o.line, *o.stack[:1]))
            place = o.model, o.module, o.call, o.phase, o.node, o.name, stack
            yield (place, turns[place]), o
            turns[place] += 1
