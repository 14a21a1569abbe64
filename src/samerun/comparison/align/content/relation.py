"""The one relation between two runs' rows. It is found at the input, and can only narrow.

Every other tensor's rows are derived from the input's: one for each token, the last few of each
sample, or a block for each sample. So no later tensor gets to choose its own order of rows, and a
model that mixes up two samples differs.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from samerun.comparison.align.content.inputs import Input
from samerun.comparison.align.content.layouts import Space, Table, row_errors, spread
from samerun.comparison.align.content.sequences import Pairs
from samerun.core.dtypes import Array

Scheme = Literal["tokens", "time-major", "shared", "last", "blocks"]
_PROBE_ROWS = 12


class Labels(NamedTuple):
    """A guess at what a table's rows stand for. With `split`, a pass holds several samples end to
    end, and they are cut where the other run's are."""

    space: Space
    scheme: Scheme
    split: bool = False


class Rows(NamedTuple):
    """The rows of two tables that belong together, in the order of the reference's."""

    reference: Array
    candidate: Array
    probe: Array
    """The places of a few pairs, from all over, that are quick to compare."""
    lacking: int = 0
    """How many of the reference's rows have no partner and are not padding."""

    @classmethod
    def of(cls, reference: Array, candidate: Array, lacking: int = 0) -> Rows:
        """Sort pairs of rows, and drop repeats."""
        if (np.diff(reference) <= 0).any():
            width = int(candidate.max()) + 1
            reference, candidate = np.divmod(np.unique(reference * width + candidate), width)
        return cls(reference, candidate, spread(len(reference), _PROBE_ROWS), lacking)


class Relation:
    """Which rows of an input of the reference are which rows of one of the candidate's."""

    def __init__(self, reference: Input, candidate: Input, options: Pairs, by_value: bool) -> None:
        self.sides, self.by_value = (reference, candidate), by_value
        self._options = options
        self._settle()

    def _settle(self) -> None:
        options = self._options
        first = np.diff(options.choice, prepend=-1) > 0
        self.pairs = options.reference[first], options.candidate[first]
        self.ties = len(np.unique(options.choice[~first]))
        """How many rows have several partners that nothing has told apart."""
        self._rows: dict[tuple[Labels, Labels], Rows | None] = {}
        self._with_padding: dict[tuple[Labels, Labels], tuple[Rows, Rows] | None] = {}
        self._labels: dict[tuple[int, Space, bool], list[Labels]] = {}
        self._cut: dict[tuple[int, bool], Array] = {}
        self._padding: Array | None = None

    @property
    def in_order(self) -> bool:
        """Whether both runs have the same rows in the same order."""
        everything = np.arange(self.sides[0].size)
        sizes = self.sides[0].size == self.sides[1].size
        return sizes and all(np.array_equal(side, everything) for side in self.pairs)

    def paired(self, side: int) -> Array:
        """Return which of a side's rows have a partner."""
        found = np.zeros(self.sides[side].size, bool)
        found[self.pairs[side]] = True
        return found

    def lone(self, side: int) -> int:
        """Count a side's rows that have no partner and are not padding."""
        return int((~self.paired(side) & ~(self.padding(side))).sum())

    def padding(self, side: int) -> Array:
        """Return which rows are padding: masked or, in a batch where some sample has none, zeros
        at the end of a sample that the other run does not have."""
        own = self.sides[side]
        if side == 0 and self._padding is not None:
            return self._padding
        padding, paired = ~own.live, self.paired(side)
        for start, samples, rows in own.shapes.values():
            known = paired[start : start + samples * rows].reshape(samples, rows)
            if known.any(axis=1).all() and known.all(axis=1).any() and not known.all():
                spare = start + np.flatnonzero(~known)
                if (np.diff(known).sum(axis=1) < 2).all() and not own.table.take(spare).any():
                    padding[spare] = True
        self._padding = padding if side == 0 else self._padding
        return padding

    def narrow(self, tables: tuple[Table, Table], labels: tuple[Labels, Labels]) -> bool:
        """Drop the alternatives that two matched tensors rule out. Return whether pairs changed."""
        options, before = self._options, self.pairs
        if not self.ties or any(own.scheme not in ("tokens", "time-major") for own in labels):
            return False
        r, c = (self._token_rows(n, labels[n])[options[n]] for n in (0, 1))
        open_ = np.flatnonzero(
            (np.bincount(options.choice)[options.choice] > 1) & (r >= 0) & (c >= 0)
        )
        if not len(open_):
            return False
        errors = row_errors(tables[0].probe(r[open_]), tables[1].probe(c[open_]))
        least = np.full(options.choice[-1] + 1, np.inf)
        np.minimum.at(least, options.choice[open_], errors)
        least = least[options.choice[open_]]
        kept = np.ones(len(options.choice), bool)
        kept[open_] = errors <= 4 * least + 1e-5
        if kept.all():
            return False
        self._options = Pairs(*(side[kept] for side in options))
        self._settle()
        return not all(map(np.array_equal, before, self.pairs))

    def labels(self, side: int, table: Table) -> list[Labels]:
        """Return the guesses that fit a table's numbers of rows, the likeliest first."""
        key = side, table.space, table.width > 1
        if key not in self._labels:
            self._labels[key] = list(self._fitting(*key))
        return self._labels[key]

    def _fitting(self, side: int, space: Space, wide: bool) -> Iterator[Labels]:
        shapes = self.sides[side].shapes
        if any(number not in shapes for number, _ in space):
            return
        passes = [(count, *shapes[number][1:]) for number, count in space]
        batched = any(samples > 1 and rows > 1 for _, samples, rows in passes)
        if all(count == samples * rows for count, samples, rows in passes):
            yield Labels(space, "tokens")
            if batched:
                yield Labels(space, "time-major")
        elif all(count == rows for count, _, rows in passes):
            yield Labels(space, "shared")
        splits = not np.array_equal(self._cuts(side, True), self._cuts(side, False))
        for split in (False, True)[: 1 + splits]:
            sizes = [(count, len(self._samples(side, n, split))) for n, count in space]
            if all(samples and not count % samples for count, samples in sizes):
                most = max(count // samples for count, samples in sizes)
                if wide or most == 1:
                    yield Labels(space, "blocks", split)
                if most < max(rows for _, _, rows in passes) or (most == 1 and split):
                    yield Labels(space, "last", split)

    def _cuts(self, side: int, split: bool) -> Array:
        """Return the first row of each of a side's samples, and the end."""
        if (side, split) not in self._cut:
            own, other = self.sides[side], self.sides[1 - side]
            cuts = own.starts
            if split:
                rows, first = np.unique(self.pairs[side], return_index=True)
                partners = other.starts.searchsorted(self.pairs[1 - side][first], "right")
                starts = [start for start, _, _ in own.shapes.values()]
                passes = np.searchsorted(starts, rows, "right")
                changes = (np.diff(partners) != 0) & (np.diff(passes) == 0)
                cuts = np.unique(np.concatenate([starts, rows[1:][changes], [own.size]]))
            self._cut[side, split] = cuts
        return self._cut[side, split]

    def _samples(self, side: int, number: int, split: bool) -> Array:
        start, samples, rows = self.sides[side].shapes[number]
        return np.arange(*self._cuts(side, split).searchsorted([start, start + samples * rows]))

    def _token_rows(self, side: int, labels: Labels) -> Array:
        """Return the table's row for each row of the input, or -1."""
        own, offset = self.sides[side], 0
        found = np.full(own.size, -1)
        for number, count in labels.space:
            start, samples, rows = own.shapes[number]
            order = np.arange(count)
            if labels.scheme == "last":
                cuts, chosen = (
                    self._cuts(side, labels.split),
                    self._samples(side, number, labels.split),
                )
                each = count // len(chosen)
                places = (cuts[chosen + 1, None] - each + np.arange(each)).ravel()
                inside = places >= np.repeat(cuts[chosen], each)
                found[places[inside]] = offset + order[inside]
            else:
                if labels.scheme == "time-major":
                    order = order.reshape(rows, samples).T.ravel()
                found[start : start + samples * rows] = offset + np.resize(order, samples * rows)
            offset += count
        return found

    def _blocks(self, side: int, labels: Labels) -> Array:
        """For each input row that is its sample's last paired one, give four figures: where that
        sample's block starts in the table, the block's length, the sample's, and its paired rows.
        Elsewhere they are -1."""
        cuts, paired = self._cuts(side, labels.split), np.flatnonzero(self.paired(side))
        found, offset = np.full((4, self.sides[side].size), -1), 0
        for number, count in labels.space:
            chosen = self._samples(side, number, labels.split)
            each, (start, end) = (
                count // len(chosen),
                paired.searchsorted([cuts[chosen], cuts[chosen + 1]]),
            )
            figures = (
                offset + np.arange(len(chosen)) * each,
                each,
                np.diff(cuts)[chosen],
                end - start,
            )
            found[:, paired[end[end > start] - 1]] = np.stack(np.broadcast_arrays(*figures))[
                :, end > start
            ]
            offset += count
        return found

    def rows(self, reference: Labels, candidate: Labels) -> Rows | None:
        """Return the rows of two tables that belong together, or None if none do."""
        if (key := (reference, candidate)) not in self._rows:
            blocks = reference.scheme == "blocks", candidate.scheme == "blocks"
            if any(blocks):
                self._rows[key] = self._by_samples(*key) if all(blocks) else None
            else:
                self._rows[key] = self._by_tokens(*key, self.pairs)
        return self._rows[key]

    def with_padding(self, reference: Labels, candidate: Labels) -> tuple[Rows, Rows] | None:
        """Return `rows` with those that it takes for padding put back, and then those alone.
        Return None if it has none, or if they have no partners."""
        if (key := (reference, candidate)) not in self._with_padding:
            self._with_padding[key] = self._put_padding_back(*key)
        return self._with_padding[key]

    def _put_padding_back(self, reference: Labels, candidate: Labels) -> tuple[Rows, Rows] | None:
        rows = self.rows(reference, candidate)
        height, width = (sum(count for _, count in own.space) for own in (reference, candidate))
        if rows is None or len(rows.reference) + rows.lacking >= height:
            return None
        if reference.scheme == candidate.scheme == "last":
            whole = self.rows(*(own._replace(scheme="blocks") for own in (reference, candidate)))
        else:
            whole = self._by_tokens(reference, candidate, self._padded_pairs())
        if whole is None or not (added := ~np.isin(whole.reference, rows.reference)).any():
            return None
        some, every = (pairs.reference * width + pairs.candidate for pairs in (rows, whole))
        if not np.isin(some, every).all():
            return None
        return whole, Rows.of(whole.reference[added], whole.candidate[added])

    def _padded_pairs(self) -> tuple[Array, Array]:
        """Add each padded row, with the one that lies as far from its sample's tokens."""
        (one, other), pads = self.sides, np.flatnonzero(self.padding(0))
        order = self.pairs[0].argsort(kind="stable")
        r, c = self.pairs[0][order], self.pairs[1][order]
        sample = one.starts.searchsorted(pads, "right")
        first, end = r.searchsorted(one.starts[sample - 1]), r.searchsorted(one.starts[sample])
        pads, first, end = (values[end > first] for values in (pads, first, end))
        nearest = r.searchsorted(pads).clip(first, end - 1)
        partners = c[nearest] + pads - r[nearest]
        samples = [other.starts.searchsorted(rows, "right") for rows in (partners, c[nearest])]
        kept = samples[0] == samples[1]
        kept[kept] = self.padding(1)[partners[kept]]
        return np.append(r, pads[kept]), np.append(c, partners[kept])

    def _by_tokens(
        self, reference: Labels, candidate: Labels, pairs: tuple[Array, Array]
    ) -> Rows | None:
        own = self._token_rows(0, reference)
        r, c = own[pairs[0]], self._token_rows(1, candidate)[pairs[1]]
        if not (both := (r >= 0) & (c >= 0)).any():
            return None
        lacking = np.ones(sum(count for _, count in reference.space), bool)
        padding, live = (own >= 0) & self.padding(0), (own >= 0) & ~self.padding(0)
        if reference.scheme == "last":
            # Rows that would all be padding stand for their sample, as a pooled output does.
            cuts = self._cuts(0, reference.split)
            padding &= np.repeat(np.logical_or.reduceat(live, cuts[:-1]), np.diff(cuts))
        lacking[own[padding]] = False
        lacking[own[live]] = True
        lacking[r[both]] = False
        return Rows.of(r[both], c[both], int(lacking.sum()))

    def _by_samples(self, reference: Labels, candidate: Labels) -> Rows | None:
        ours = self._blocks(0, reference)[:, self.pairs[0]]
        theirs = self._blocks(1, candidate)[:, self.pairs[1]]
        both = (ours[0] >= 0) & (theirs[0] >= 0)
        (r, each, length, used), (c, other, its_length, its_used) = ours[:, both], theirs[:, both]
        # Blocks may be of other lengths only where one sample was padded further.
        padded = (used == its_used) & (np.sign(each - other) == np.sign(length - its_length))
        if not len(r) or not ((each == other) | padded).all():
            return None
        counts = np.minimum(each, other)
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        r, c = np.repeat(r, counts) + within, np.repeat(c, counts) + within
        return Rows.of(r, c, sum(count for _, count in reference.space) - len(np.unique(r)))

    @cached_property
    def coverage(self) -> tuple[float, float]:
        """The share of each side's rows that have a partner."""
        r, c = (self.paired(n).sum() / max(self.sides[n].live.sum(), 1) for n in (0, 1))
        return float(r), float(c)
