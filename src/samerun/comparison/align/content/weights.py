"""Pairing weights by value: renamed, cast, transposed, fused, split, or with rows in another order.

A few elements of each row are enough to find it. The comparison then checks every element.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from samerun.comparison.align.content.layouts import (
    Layout,
    Shape,
    as_numbers,
    as_slice,
    row_hashes,
    spread,
)
from samerun.comparison.align.content.streams import Module
from samerun.core.dtypes import Array, family
from samerun.core.entry import Entry
from samerun.core.precision import coarser

Key = tuple[str | None, str]
_COLUMNS = 8
_MOST_PARTS = 512
_MOST_SOURCES = 256
ALIKE = 0.5
"""Below this relative error two tensors are related. Unrelated ones are 1.4 apart."""


class Part(NamedTuple):
    """The reference's rows `ours` are the rows `theirs` of one of the candidate's weights."""

    key: Key
    shape: Shape
    layout: Layout
    ours: Array
    theirs: Array

    @property
    def permuted(self) -> bool:
        """Whether the rows are in another order."""
        return bool((np.diff(self.theirs) < 0).any())


class WeightLink(NamedTuple):
    """How to read one of the reference's weights, as rows in `layout`, from the candidate's."""

    shape: Shape
    layout: Layout
    parts: tuple[Part, ...]

    @property
    def whole(self) -> bool:
        """Whether it is one weight, with all its rows in their order."""
        part = self.parts[0]
        alone = len(self.parts) == 1 and math.prod(part.shape) == math.prod(self.shape)
        return alone and np.array_equal(part.ours, part.theirs)

    @property
    def transposed(self) -> bool:
        """Whether the axes are in another order."""
        ours = np.argsort(self.layout.order(self.shape)).tolist()
        theirs = (np.argsort(part.layout.order(part.shape)).tolist() for part in self.parts)
        if not self.layout.moves(self.shape):
            return any(part.layout.moves(part.shape) for part in self.parts)
        return any(order != ours for order in theirs)

    @property
    def as_is(self) -> bool:
        """Whether the elements lie in the same order."""
        return self.whole and not self.transposed

    def read(self, arrays: list[Array]) -> Array:
        """Return the reference's layout of the parts' weights, or of their gradients."""
        if self.as_is:
            return arrays[0].reshape(self.shape)
        lead, trail = self.layout.lead(self.shape), self.layout.trail(self.shape)
        pieces = []
        for part, array in zip(self.parts, arrays, strict=True):
            if part.layout.split == 1:
                array = array.transpose(part.layout.axes)[as_slice(part.theirs)]
                pieces.append(Layout(tuple(range(array.ndim)), 1).table(array))
            else:
                pieces.append(part.layout.table(array)[as_slice(part.theirs)])
        table = pieces[0]
        if len(pieces) > 1:
            table = np.empty((math.prod(lead), math.prod(trail)), pieces[0].dtype)
            for part, piece in zip(self.parts, pieces, strict=True):
                table[as_slice(part.ours)] = piece
        return self.layout.tensor(table, self.shape)


def key_of(entry: Entry) -> Key:
    """Return what identifies a weight in any step."""
    return entry.model, entry.name


def owner_of(entry: Entry) -> Module:
    """Return a weight's module. In a file, that is the start of its name."""
    path = entry.name.rpartition(".")[0]
    return entry.model, path if entry.module is None else entry.module


def rows_first(shape: Shape) -> Layout:
    """Return the layout that reads a tensor as it lies."""
    return Layout(tuple(range(len(shape))), min(len(shape), 1))


def whole_link(reference: Entry, candidate: Entry, axes: Shape | None = None) -> WeightLink:
    """Return the link to all of one weight, in its own order or with `axes`."""
    count = len(reference.shape)
    own = Layout(tuple(range(count)), 0)
    layout = Layout(tuple(range(len(candidate.shape))) if axes is None else axes, 0)
    row = np.zeros(1, np.int64)
    return WeightLink(
        reference.shape, own, (Part(key_of(candidate), candidate.shape, layout, row, row),)
    )


def _is_plain(entry: Entry) -> bool:
    """Whether a weight has no rows to be known by: a vector, or one value throughout."""
    digest = entry.digest
    return max(entry.shape, default=1) == entry.size or not digest or digest.low == digest.high


@cache
def _orders(shape: Shape) -> list[Shape]:
    """Return the distinct orders of a weight's axes, its own first."""
    count = len(shape)
    turns = [(*range(n, count), *range(n)) for n in range(count)] + [
        (count - 1, count - 2, *range(count - 2))
    ]
    orders = itertools.permutations(range(count)) if count <= 4 else turns
    distinct: dict[Shape, Shape] = {}
    for axes in orders:
        distinct.setdefault(Layout(axes, 0).order(shape), axes)
    return list(distinct.values())


def _own_layouts(shape: Shape) -> Iterator[Layout]:
    """Yield the ways in which one of the reference's weights may have been cut or joined."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in dict.fromkeys([long[0], long[-1], *long]):
        yield Layout((axis, *(other for other in range(len(shape)) if other != axis)), 1)
    if len(shape) == 3 and len(long) == 3:  # experts or heads, stacked
        yield from (Layout(axes, 2) for axes in ((0, 1, 2), (0, 2, 1), (1, 2, 0)))


class _RowIndex:
    """The rows of one length that the candidate's weights have, in any layout."""

    def __init__(self, weights: Iterable[Entry], length: int, dtype: str | None) -> None:
        self.sources = [
            (entry, Layout(axes, split))
            for entry in weights
            if entry.size % length == 0
            for axes in _orders(entry.shape)
            for split in [
                next(
                    (
                        n
                        for n in range(len(axes))
                        if math.prod(entry.shape[a] for a in axes[n:]) == length
                    ),
                    -1,
                )
            ]
            if split >= 0
        ]
        self.keys = [_fingerprints(entry, layout, dtype) for entry, layout in self.sources]
        keys = np.concatenate([*self.keys, np.empty(0, np.uint64)])
        order = keys.argsort(kind="stable")
        self._sorted = keys[order]
        self._source = np.repeat(np.arange(len(self.keys)), [len(k) for k in self.keys])[order]

    def counts(self, keys: Array) -> Array:
        """Return how many rows have each key."""
        found: Array = self._sorted.searchsorted(keys, "right") - self._sorted.searchsorted(keys)
        return found

    def holders(self, key: np.uint64) -> list[int]:
        """Return the sources that have a row with this key."""
        span = slice(self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right"))
        holders: list[int] = np.unique(self._source[span])[:_MOST_SOURCES].tolist()
        return holders


def _fingerprints(entry: Entry, layout: Layout, dtype: str | None) -> Array:
    rows, width = math.prod(layout.lead(entry.shape)), math.prod(layout.trail(entry.shape))
    picked = layout.pick(entry.source.view(entry), np.arange(rows), spread(width, _COLUMNS))
    return row_hashes(picked, dtype)


class WeightLinks:
    """Finds the link of each of the reference's weights. Those that equal many, such as a norm's
    ones, wait for `settle`, when more is known about their modules."""

    def __init__(self, reference: Mapping[Key, Entry], candidate: Mapping[Key, Entry]) -> None:
        self.reference, self.candidate = reference, candidate
        self.links: dict[Key, WeightLink] = {}
        self.modules: dict[Module, dict[Module, None]] = defaultdict(dict)
        """The candidate's modules that hold each of the reference's modules' weights."""
        self.by_module: dict[Module, list[Key]] = defaultdict(list)
        self._theirs: dict[Module, list[Entry]] = defaultdict(list)
        self._used: set[tuple[Key, int]] = set()
        self._indexes: dict[int, _RowIndex] = {}
        names = {e.dtype for side in (reference, candidate) for e in side.values()}
        floats = [name for name in names if family(name or "") == "float"]
        self._dtype: str | None = None
        for name in floats:
            self._dtype = coarser(self._dtype, name)
        self._equal: dict[object, list[Entry]] = defaultdict(list)
        for entry in candidate.values():
            self._theirs[owner_of(entry)].append(entry)
            self._equal[self._content(entry)].append(entry)
        for key, entry in reference.items():
            self.by_module[owner_of(entry)].append(key)
            if not _is_plain(entry):
                self._link(entry, self._same(entry) or self._by_rows(entry))
        for entry in self._waiting():
            self._link(entry, self._beside(entry, self.modules.get(owner_of(entry), {})))
        for entry in self._waiting():
            if entry.digest and entry.digest.low < entry.digest.high:
                self._link(entry, self._same(entry) or self._piecewise(entry))

    def settle(self, modules: Mapping[Module, Iterable[Module]]) -> None:
        """Link what waits: by the modules whose outputs match, then by name, then in order."""
        for entry in self._waiting():
            self._link(entry, self._beside(entry, modules.get(owner_of(entry), ())))
        for by_name in (True, False):
            for entry in self._waiting():
                link = None if entry.buffer and not by_name else self._same(entry, unused=True)
                if link and (not by_name or link.parts[0].key[1] == entry.name):
                    self._link(entry, link)

    def link_nearest(self, key: Key, others: Iterable[Entry], within: float) -> None:
        """Link a weight that equals none to the nearest of `others` of its shape, in any order."""
        entry, found = self.reference[key], []
        ours = self._sample(entry, tuple(range(len(entry.shape))))
        for other in others:
            alike = other.size == entry.size and family(other.dtype or "") == family(
                entry.dtype or ""
            )
            for axes in _orders(other.shape) if alike and entry.full and other.full else ():
                lengths = [other.shape[axis] for axis in axes if other.shape[axis] > 1]
                if lengths == [length for length in entry.shape if length > 1]:
                    error = np.linalg.norm(self._sample(other, axes) - ours)
                    found.append((error / (np.linalg.norm(ours) or 1.0), other, axes))
        if found and (best := min(found, key=lambda item: float(item[0])))[0] < within:
            self._link(entry, whole_link(entry, best[1], best[2]))

    def spare(self, module: Module | None = None) -> list[Entry]:
        """Return the candidate's weights, or one module's, that no link reads."""
        linked = {key for key, _ in self._used}
        pool = self.candidate.values() if module is None else self._theirs.get(module, [])
        return [entry for entry in pool if key_of(entry) not in linked]

    def _sample(self, entry: Entry, axes: Shape) -> Array:
        if not entry.full:
            return np.zeros(1)
        row, columns = np.zeros(1, np.int64), spread(entry.size, 256)
        return as_numbers(Layout(axes, 0).pick(entry.source.view(entry), row, columns))

    def _waiting(self) -> list[Entry]:
        return [e for key, e in self.reference.items() if key not in self.links and _is_plain(e)]

    def _link(self, entry: Entry, link: WeightLink | None) -> None:
        if link is not None:
            self.links[key_of(entry)] = link
            for part in link.parts:
                self._used.add((part.key, int(part.theirs[0])))
                self.modules[owner_of(entry)][owner_of(self.candidate[part.key])] = None

    def _content(self, entry: Entry) -> object:
        """Return what equal weights share. For a vector, that is true of its casts too."""
        digest = entry.digest
        assert digest is not None
        if digest.low == digest.high and not digest.nonfinite:
            return entry.size, self._cast(np.array([digest.low]), entry).tobytes()
        if _is_plain(entry) and entry.full:
            return self._cast(entry.source.view(entry), entry).tobytes()
        return entry.dtype, digest.hash

    def _cast(self, values: Array, entry: Entry) -> Array:
        floating = family(entry.dtype or "") == "float"
        return row_hashes(values.reshape(-1, 1), self._dtype if floating else None)

    def _preference(self, entry: Entry, other: Entry, row: int = 0) -> tuple[bool, ...]:
        """Of equal weights, such as those of cloned layers, the same name or the next unused."""
        ends = (name.rpartition(".")[2] for name in (entry.name, other.name))
        beside = owner_of(other) in self.modules.get(owner_of(entry), ())
        used = (key_of(other), row) in self._used
        return (
            other.name != entry.name,
            used,
            not beside,
            other.buffer != entry.buffer,
            len({*ends}) > 1,
        )

    def _same(self, entry: Entry, unused: bool = False) -> WeightLink | None:
        equal = self._equal.get(self._content(entry), [])
        equal = [e for e in equal if not (unused and (key_of(e), 0) in self._used)]
        return self._first_of(entry, equal)

    def _first_of(self, entry: Entry, equal: list[Entry]) -> WeightLink | None:
        if not equal:
            return None
        other = min(equal, key=lambda other: self._preference(entry, other))
        constant = entry.digest and entry.digest.low == entry.digest.high
        fitting = (
            a for a in _orders(other.shape) if Layout(a, 0).trail(other.shape) == entry.shape
        )
        return whole_link(entry, other, next(fitting, None) if constant else None)

    def _by_rows(self, entry: Entry) -> WeightLink | None:
        if not entry.full:
            return None
        for layout in _own_layouts(entry.shape):
            length = math.prod(layout.trail(entry.shape))
            if length not in self._indexes:
                matrices = (e for e in self.candidate.values() if e.full and (not _is_plain(e)))
                self._indexes[length] = _RowIndex(matrices, length, self._dtype)
            keys = _fingerprints(entry, layout, self._dtype)
            if parts := self._parts(entry, keys, self._indexes[length]):
                return WeightLink(entry.shape, layout, parts)
        return None

    def _parts(self, entry: Entry, keys: Array, index: _RowIndex) -> tuple[Part, ...] | None:
        counts, left = index.counts(keys), np.ones(len(keys), bool)
        parts: list[Part] = []
        if (counts > 0).mean() <= 0.5:
            return None
        while left.any() and len(parts) < _MOST_PARTS:
            if not len(known := np.flatnonzero(left & (counts > 0))):
                return None
            rare = known[counts[known].argmin()]
            options = []
            for source in index.holders(keys[rare]):
                (other, layout), theirs = index.sources[source], index.keys[source]
                ours, rows = _shared_rows(keys, theirs, left, rare)
                rank = -len(ours), self._preference(entry, other, int(rows[0]))
                options.append((rank, Part(key_of(other), other.shape, layout, ours, rows)))
            parts.append(min(options, key=lambda option: option[0])[1])
            left[parts[-1].ours] = False
        return None if left.any() else tuple(sorted(parts, key=lambda part: part.ours[0]))

    def _beside(self, entry: Entry, modules: Iterable[Module]) -> WeightLink | None:
        """Look in these modules. A bias is cut, joined and permuted as its matrix's rows are."""
        for key in self.by_module[owner_of(entry)]:
            link = self.links.get(key)
            if link and not link.whole and (found := self._following(entry, link, True)):
                return found
        content = self._content(entry)
        others = [other for module in modules for other in self._theirs.get(module, [])]
        unused = [other for other in others if (key_of(other), 0) not in self._used]
        equal = {id(other) for other in self._equal.get(content, ())}
        return self._first_of(entry, [other for other in unused if id(other) in equal])

    def _following(self, entry: Entry, link: WeightLink, beside: bool) -> WeightLink | None:
        if not entry.full or math.prod(link.layout.lead(link.shape)) != entry.size:
            return None
        values, parts = self._cast(entry.source.view(entry), entry), []
        for part in link.parts:
            size = math.prod(part.layout.lead(part.shape))
            near = self._theirs[owner_of(self.candidate[part.key])]
            fitting = [
                other
                for other in (near if beside else self.spare())
                if other.size == size
                and other.full
                and _is_plain(other)
                and np.array_equal(
                    self._cast(other.source.view(other), other)[part.theirs], values[part.ours]
                )
            ]
            if not fitting:
                return None
            other = min(fitting, key=lambda o: self._preference(entry, o, int(part.theirs[0])))
            parts.append(
                part._replace(key=key_of(other), shape=other.shape, layout=_elements(other))
            )
        return WeightLink(entry.shape, _elements(entry), tuple(parts))

    def _piecewise(self, entry: Entry) -> WeightLink | None:
        """A vector with no matrix of its own may be permuted as another module's is."""
        permuted = (link for link in list(self.links.values()) if link.parts[0].permuted)
        return next(filter(None, (self._following(entry, link, False) for link in permuted)), None)


def _elements(entry: Entry) -> Layout:
    return Layout(tuple(range(len(entry.shape))), len(entry.shape))


def _shared_rows(ours: Array, theirs: Array, left: Array, rare: int) -> tuple[Array, Array]:
    """Return which of the rows that are `left` one source has, and where. A stretch in which most
    rows match is taken whole, so that a wrong row in it shows as a difference."""
    shift = int(np.flatnonzero(theirs == ours[rare])[0]) - int(rare)
    span = np.arange(max(0, -shift), min(len(ours), len(theirs) - shift))
    matching = theirs[span + shift] == ours[span]
    order = theirs.argsort(kind="stable")
    places = np.minimum(theirs[order].searchsorted(ours), len(theirs) - 1)
    found = theirs[order][places] == ours
    inside = left[span].all() and len(span) == min(len(ours), len(theirs))
    if inside and matching.mean() > 0.5 and not found[span][~matching].any():
        return span, span + shift
    rows = np.flatnonzero(found & left)
    # Equal rows, such as rows of zeros, take their partners in turn.
    by_key = ours[rows].argsort(kind="stable")
    turns = np.empty(len(rows), np.int64)
    turns[by_key] = np.arange(len(rows)) - ours[rows][by_key].searchsorted(ours[rows][by_key])
    last = theirs[order].searchsorted(ours[rows], "right") - 1
    return rows, order[np.minimum(places[rows] + turns, last)]
