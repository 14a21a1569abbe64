"""Finding the same tokens in two runs that batch them differently.

Each row of an input has a key, which equal rows share. A segment is the rows of one sample in one
forward pass. One side's segment may be several of the other's, as when it is decoded token by token
or packed with others. Rows pair in runs, so that equal tokens are told apart by their context.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from samerun.core.dtypes import Array

_SURE_RUN = 4
"""So many equal tokens in a row are taken to be no chance."""
_MOST_OPTIONS = 16
_MOST_TRIED = 4096
_MOST_TIES = 1_000_000


@dataclass(frozen=True, eq=False)
class Sequences:
    """One side's rows without the padding. `starts` has each segment's first row, and the end."""

    keys: Array
    starts: Array
    passes: Array
    slots: Array
    """Each segment's forward pass, and its place in the batch."""

    @cached_property
    def segments(self) -> Array:
        """Each row's segment."""
        return np.repeat(np.arange(len(self.passes)), np.diff(self.starts))

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array, Array]:
        rows, heads = self.keys.argsort(kind="stable"), self.starts[:-1]
        heads = heads[self.keys[heads].argsort(kind="stable")]
        return rows, self.keys[rows], heads, self.keys[heads]

    def with_key(self, key: int, heads_only: bool) -> Array:
        """Return the rows that have a key, or only those of them that begin a segment."""
        rows, keys = self._sorted[2:] if heads_only else self._sorted[:2]
        return rows[keys.searchsorted(key) : keys.searchsorted(key, "right")][:_MOST_TRIED]

    @cached_property
    def grams(self) -> Array:
        """For each row, a key for it and the few after it."""
        grams = np.zeros(len(self.keys), np.uint64)
        for shift in range(_SURE_RUN):
            grams *= np.uint64(0x9E3779B97F4A7C15)
            grams[: max(len(grams) - shift, 0)] += self.keys[shift:].astype(np.uint64)
        return grams

    def text(self, segment: int) -> bytes:
        """Return a segment's keys."""
        return self.keys[self.starts[segment] : self.starts[segment + 1]].tobytes()


class Run(NamedTuple):
    """`length` rows from `start` are the other side's from `partner`, or from one of `others`."""

    start: int
    partner: int
    length: int
    others: tuple[int, ...] = ()


class Pairs(NamedTuple):
    """Rows of the two sides. Those with one `choice` are alternatives, the likeliest first."""

    reference: Array
    candidate: Array
    choice: Array


def pair_rows(reference: Sequences, candidate: Sequences, distinct: bool) -> Pairs:
    """Pair two sides' rows. With `distinct`, rows are unlikely to be equal by chance."""
    one, other = reference, candidate
    if np.array_equal(one.keys, other.keys) and (
        np.array_equal(one.starts, other.starts) or len({*one.passes}) == len({*other.passes}) == 1
    ):
        return Pairs(*[np.arange(len(one.keys))] * 3)
    flipped = len(one.keys) * len(other.passes) < len(other.keys) * len(one.passes)
    lead, rest = (other, one) if flipped else (one, other)
    runs = _Search(lead, rest, distinct).runs()
    if sum(run.length for run in runs) < len(lead.keys) and len(one.keys) == len(other.keys):
        runs = _shuffled(lead, rest) or runs
    runs += _prefixes(lead, rest, runs)
    ties = sum(run.length * len(run.others) for run in runs) <= _MOST_TIES
    firsts = np.cumsum([0, *(run.length for run in runs)])
    table = np.array(
        [
            (run.start, partner, first, run.length)
            for run, first in zip(runs, firsts, strict=False)
            for partner in (run.partner, *run.others[: _MOST_OPTIONS * ties])
        ],
        np.int64,
    ).reshape(-1, 4)
    lengths = table[:, 3]
    within = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    own, partner, choice = (np.repeat(table[:, n], lengths) + within for n in range(3))
    order = choice.argsort(kind="stable")
    sides = (partner[order], own[order]) if flipped else (own[order], partner[order])
    return Pairs(*sides, choice[order])


class _Search:
    """Walks the side with the longer segments, and finds each stretch on the other."""

    def __init__(self, lead: Sequences, rest: Sequences, distinct: bool) -> None:
        self._lead, self._rest, self._distinct = lead, rest, distinct
        self._used = np.full(len(rest.passes), -1)
        """For each segment, the last pass of the leading side that took rows from it."""

    def runs(self) -> list[Run]:
        lead, rest = self._lead, self._rest
        equal: dict[bytes, deque[int]] = defaultdict(deque)
        for segment in range(len(rest.passes)):
            equal[rest.text(segment)].append(int(rest.starts[segment]))
        batch = self._distinct or 1 in (len({*lead.passes}), len({*rest.passes}))
        found: list[Run] = []
        last: dict[int, int | None] = {}
        """By slot: the row that its latest token paired with. None once a token did not pair."""
        for segment, (start, end) in enumerate(zip(lead.starts, lead.starts[1:], strict=False)):
            slot, long = int(lead.slots[segment]), end - start >= _SURE_RUN
            twins = equal.get(lead.text(segment)) if long or batch else None
            if twins:
                others = tuple(twins[n] for n in range(1, min(len(twins), _MOST_OPTIONS)))
                found.append(Run(start, twins[0], end - start, others))
                last[slot] = twins[0] + end - start - 1
                self._used[rest.segments[twins[0]]] = lead.passes[segment]
                twins.rotate(-1)
            else:
                previous = -1 if long or batch else last.get(slot, -1)
                last[slot] = self._walk(segment, previous, found)
        return found

    def _walk(self, segment: int, previous: int | None, found: list[Run]) -> int | None:
        """Cover a segment with runs. A short run counts only if the row before it has paired."""
        lead = self._lead
        at, end = int(lead.starts[segment]), int(lead.starts[segment + 1])
        while at < end:
            if run := self._best(segment, at, end, previous):
                found.append(run)
                at, previous = at + run.length, run.partner + run.length - 1
                self._used[self._rest.segments[run.partner]] = lead.passes[segment]
                continue
            ahead = self._openings[self._openings.searchsorted(at, "right") :]
            at, previous = int(ahead[0]) if len(ahead) else end, None
        return previous

    @cached_property
    def _openings(self) -> Array:
        """The leading side's rows from which one of the other's segments seems to begin."""
        heads = self._rest.starts[:-1]
        if self._distinct:
            return np.flatnonzero(np.isin(self._lead.keys, self._rest.keys[heads]))
        return np.flatnonzero(np.isin(self._lead.grams, self._rest.grams[heads]))

    def _best(self, segment: int, at: int, end: int, previous: int | None) -> Run | None:
        lead, rest = self._lead, self._rest
        rows = rest.with_key(lead.keys[at], heads_only=at > lead.starts[segment])
        segments = rest.segments[rows]
        room = np.minimum(rest.starts[segments + 1] - rows, end - at)
        lengths = _run_lengths(lead.keys[at:end], rest.keys, rows, room)
        complete = lengths == room
        sure = lengths >= (1 if self._distinct else _SURE_RUN)
        if not (valid := sure | (complete & (previous is not None))).any():
            return None
        rows, segments, lengths, complete = (a[valid] for a in (rows, segments, lengths, complete))
        whole = lengths == rest.starts[segments + 1] - rest.starts[segments]
        before = rest.segments[previous] if previous is not None and previous >= 0 else None
        wait = rest.passes[segments] - (-1 if before is None else rest.passes[before])
        slot = lead.slots[segment] if before is None else rest.slots[before]
        used = self._used[segments] == lead.passes[segment]
        ranks = rest.slots[segments] != slot, np.abs(wait), wait <= 0, -lengths, used, ~complete
        order = np.lexsort((*ranks, ~whole))
        alike = (wait == wait[order[0]]) & (lengths == lengths[order[0]])
        best, *others = rows[order[alike[order]]].tolist()
        return Run(at, best, int(lengths[order[0]]), tuple(others))


def _run_lengths(text: Array, keys: Array, rows: Array, room: Array) -> Array:
    """Return how many keys from each of `rows` repeat the start of `text`, up to its `room`."""
    lengths, open_, stride = np.ones(len(rows), np.int64), np.flatnonzero(room > 1), 4
    while len(open_):
        offsets = lengths[open_, None] + np.arange(stride)
        same = text.take(offsets, mode="clip") == keys.take(
            rows[open_, None] + offsets, mode="clip"
        )
        more = np.logical_and.accumulate(same & (offsets < room[open_, None]), axis=1).sum(axis=1)
        lengths[open_] += more
        open_, stride = open_[more == stride], min(2 * stride, 1024)
    return lengths


def _shuffled(lead: Sequences, rest: Sequences) -> list[Run]:
    """A vector of ids may be a batch of single samples, in any order."""
    own, theirs = lead.keys.argsort(kind="stable"), rest.keys.argsort(kind="stable")
    keys = lead.keys[own]
    if lead.slots.any() or rest.slots.any() or not np.array_equal(keys, rest.keys[theirs]):
        return []
    ends = np.minimum(keys.searchsorted(keys, "right"), np.arange(len(keys)) + _MOST_OPTIONS)
    begins = np.maximum(keys.searchsorted(keys), np.arange(len(keys)) - _MOST_OPTIONS)
    return [
        Run(own[n], theirs[n], 1, (*theirs[n + 1 : ends[n]], *theirs[begins[n] : n]))
        for n in range(len(keys))
    ]


def _prefixes(lead: Sequences, rest: Sequences, runs: list[Run]) -> list[Run]:
    """Pair the segments that are left if they repeat the start of one of the leading side's, as
    those of a generation without a cache do."""
    taken = {int(rest.segments[run.partner]) for run in runs}
    found = []
    for segment in sorted(set(range(len(rest.passes))) - taken):
        start, end = map(int, rest.starts[segment : segment + 2])
        rows = lead.with_key(rest.keys[start], heads_only=True)
        rows = rows[lead.starts[lead.segments[rows] + 1] - rows >= max(end - start, _SURE_RUN)]
        room = np.full(len(rows), end - start)
        rows = rows[_run_lengths(rest.keys[start:end], lead.keys, rows, room) == room]
        if len(rows) and end - start >= _SURE_RUN:
            found.append(Run(int(rows[0]), start, end - start))
    return found
