"""Whether a value that one run computed appears anywhere among another run's operations."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from samerun.core.digest import DIRECT, sketch_dtype
from samerun.core.dtypes import Array, family
from samerun.core.entry import Digest
from samerun.core.operation import Value

_EXACT = 1e-6
"""The tolerance between integers or booleans. Only their sketches are rounded."""
_RELATED = 0.5
"""Under this relative distance, two tensors hold their elements in the same order."""


class Likeness(NamedTuple):
    """How a value relates to the one that is most like it."""

    kind: Literal["same", "rearranged", "scaled", "near", "new"]
    partner: Value | None = None
    factor: float = 1.0
    """The value over its partner, where it is `scaled`."""


def _digest(value: Value) -> Digest:
    return value.unmasked or value.digest


def _vector(value: Value) -> Array:
    """Return a sketch in the value's own units, of a length that only its size decides."""
    dtype = sketch_dtype(value.dtype)
    stored = np.frombuffer(value.sketch, dtype, len(value.sketch) // dtype.itemsize)[:DIRECT]
    vector = np.zeros(DIRECT)
    vector[: stored.size] = stored
    return vector * _digest(value).peak * (1 if value.size <= DIRECT else math.sqrt(2))


class Pool:
    """Values to search in. Two that are within `tolerance` of each other count as the same."""

    def __init__(self, values: Iterable[Value], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_size: dict[int, dict[str, Value]] = defaultdict(dict)
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        """The shapes in which each content occurs, by its hash."""
        for value in values:
            self.shapes[value.digest.hash].add(value.shape)
            self._by_size[value.size].setdefault(value.digest.hash, value)
        self._tables: dict[int, tuple[list[Value], Array]] = {}
        self._known: dict[tuple[str, int], Likeness] = {}

    def has(self, value: Value) -> bool:
        """Whether the pool holds this value, in the same order."""
        return self.find(value).kind == "same"

    def find(self, value: Value) -> Likeness:
        """Return the closest relation between `value` and one of the pool."""
        key = value.digest.hash, value.size
        if key not in self._known:
            twin = self._by_size[value.size].get(value.digest.hash)
            with np.errstate(all="ignore"):
                self._known[key] = Likeness("same", twin) if twin else self._search(value)
        return self._known[key]

    def _search(self, value: Value) -> Likeness:
        if value.size not in self._tables:
            listed = list(self._by_size[value.size].values())
            self._tables[value.size] = listed, np.array([*map(_vector, listed)]).reshape(-1, DIRECT)
        others, table = self._tables[value.size]
        if not others:
            return Likeness("new")
        own, vector = _digest(value), _vector(value)
        tolerance = self._tolerance if family(value.dtype) in ("float", "complex") else _EXACT
        unit = own.norm or math.ulp(0)
        distances = np.linalg.norm(table - vector, axis=1) / unit
        holes = np.array([bool(own.same_nonfinite(_digest(other))) for other in others])
        if (same := (distances <= tolerance) & holes).any():
            return Likeness("same", others[int(np.where(same, distances, np.inf).argmin())])
        for at in np.flatnonzero(~((distances < _RELATED) & holes)).tolist():
            if _same_elements(value, others[at], tolerance):
                return Likeness("rearranged", others[at])
        factors = np.nan_to_num(table @ vector / (table * table).sum(axis=1))
        rest = np.linalg.norm(table * factors[:, None] - vector, axis=1) / unit
        if (scaled := (rest <= tolerance) & holes & (factors != 0)).any():
            at = int(np.where(scaled, distances, np.inf).argmin())
            return Likeness("scaled", others[at], float(factors[at]))
        nearest = int(np.nan_to_num(distances, nan=np.inf).argmin())
        return (
            Likeness("near", others[nearest]) if distances[nearest] < _RELATED else Likeness("new")
        )


def _same_elements(one: Value, other: Value, tolerance: float) -> bool:
    a, b = _digest(one), _digest(other)
    return (
        a.nonfinite == b.nonfinite
        and abs(a.norm - b.norm) <= tolerance * a.norm
        and max(abs(a.low - b.low), abs(a.high - b.high)) <= tolerance * a.peak
        and abs(one.total * a.peak - other.total * b.peak) <= 4 * tolerance * a.norm
    )
