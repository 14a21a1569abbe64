"""Pairing weights by value: renamed, cast, transposed, fused, split, or with rows in another order.

A few elements of each row are enough to find it. The comparison then checks every element.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from samerun.comparison.align.content.layouts import (
    Layout,
    Shape,
    as_numbers,
    row_hashes,
    spread,
)
from samerun.comparison.align.content.streams import Module
from samerun.comparison.align.content.weight_links import (
    Key,
    Part,
    WeightLink,
    key_of,
    owner_of,
    whole_link,
)
from samerun.comparison.align.content.weight_rows import (
    RowIndex,
    axis_orders,
    fingerprints,
    own_layouts,
    shared_rows,
)
from samerun.core.dtypes import Array, family
from samerun.core.entry import Entry
from samerun.core.precision import coarser

_MOST_PARTS = 512
ALIKE = 0.5
"""Below this relative error two tensors are related. Unrelated ones are 1.4 apart."""


def _is_plain(entry: Entry) -> bool:
    """Whether a weight has no rows to be known by: a vector, or one value throughout."""
    digest = entry.digest
    return max(entry.shape, default=1) == entry.size or not digest or digest.low == digest.high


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
        self._indexes: dict[int, RowIndex] = {}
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
            for axes in axis_orders(other.shape) if alike and entry.full and other.full else ():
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
            a for a in axis_orders(other.shape) if Layout(a, 0).trail(other.shape) == entry.shape
        )
        return whole_link(entry, other, next(fitting, None) if constant else None)

    def _by_rows(self, entry: Entry) -> WeightLink | None:
        if not entry.full:
            return None
        for layout in own_layouts(entry.shape):
            length = math.prod(layout.trail(entry.shape))
            if length not in self._indexes:
                matrices = (e for e in self.candidate.values() if e.full and (not _is_plain(e)))
                self._indexes[length] = RowIndex(matrices, length, self._dtype)
            keys = fingerprints(entry, layout, self._dtype)
            if parts := self._parts(entry, keys, self._indexes[length]):
                return WeightLink(entry.shape, layout, parts)
        return None

    def _parts(self, entry: Entry, keys: Array, index: RowIndex) -> tuple[Part, ...] | None:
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
                ours, rows = shared_rows(keys, theirs, left, rare)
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
