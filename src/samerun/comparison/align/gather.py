"""Seeing the ranks of a step as the one process that they stand for.

Shards are put together. Where the ranks split a batch, their activations are joined along it.
Data parallelism averages gradients, so it minimises the mean of the ranks' losses: numbers are
averaged too, and the gradient of a joined activation is divided by the number of parts.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import takewhile

import numpy as np
from msgspec import structs

from samerun.comparison.align.alignment import Match
from samerun.comparison.align.entries import Identity, identity
from samerun.comparison.align.shards import as_gap, combined, content, made_whole, reduced
from samerun.core.dtypes import Array, family, widen
from samerun.core.entry import GRADIENT_KINDS, WEIGHT_KINDS, Entry
from samerun.core.run import Step


class _Ranks:
    """One run's step."""

    def __init__(self, steps: Mapping[int, Step]) -> None:
        self.finished = all(step.finished for step in steps.values())
        self.unobserved = list(dict.fromkeys(u for s in steps.values() for u in s.unobserved))
        self.untrained = {
            rank
            for rank, step in steps.items()
            if not any(entry.kind in WEIGHT_KINDS for entry in step.entries)
        }
        """The ranks that ran no model with weights."""
        self.sharded = {
            identity(entry) for step in steps.values() for entry in step.entries if entry.shard
        }
        # Without one rank's share, a join would look like a difference.
        steps = made_whole(steps) if self.finished or len(steps) == 1 else {}
        self.entries: dict[Identity, dict[int, Entry]] = defaultdict(dict)
        self.data: dict[int, list[Entry]] = {}
        """What each rank's first outermost call was given."""
        for rank, step in steps.items():
            for entry in step.entries:
                if not (rank and entry.kind in ("optimizer_state", "loss_scale", "recomputed")):
                    self.entries[identity(entry)][rank] = entry
            first = takewhile(lambda entry: entry.kind != "output", step.entries)
            if data := [e for e in first if e.kind == "input" and e.caller is None and e.shape]:
                self.data[rank] = data
        leaders: dict[object, int] = {}
        self.leader = {
            rank: leaders.setdefault(tuple(map(content, data)), rank)
            for rank, data in self.data.items()
        }
        """The lowest rank that has the same data as each rank."""

    @property
    def split(self) -> bool:
        """Whether the ranks share out a batch."""
        return len(set(self.leader.values())) > 1

    def parts(self, key: Identity) -> list[Entry]:
        """Return an entry once for each part of the batch or, if it is not split, each rank."""
        held = self.entries.get(key, {})
        return [e for rank, e in held.items() if not self.split or self.leader.get(rank) == rank]

    def accumulates(self, key: Identity) -> bool:
        """Whether this is a weight's gradient that a later backward pass of the step adds to."""
        return key[0] == "parameter_gradient" and (*key[:3], key[3] + 1) in self.entries

    def lacking(self, key: Identity) -> set[int]:
        """Return the ranks that owe a weight's gradient. Other entries may be one rank's alone,
        and so may a gradient where only that rank's samples use the weight."""
        kind, model, name, _ = key
        if kind != "parameter_gradient" or self.split:
            return set()
        holders = self.entries.get(("parameter", model, name, 0), {})
        return {*holders, *self.untrained} - self.entries[key].keys()


def gather(reference: Mapping[int, Step], candidate: Mapping[int, Step]) -> list[Match]:
    """Return the two steps as rank 0, and then what any other rank holds that disagrees."""
    sides = _Ranks(reference), _Ranks(candidate)
    _align_synced_gradients(*sides)
    _align_synced_gradients(*sides[::-1])
    interleaved = _settle_batches(*sides)
    mains: list[dict[Identity, Entry]] = [{}, {}]
    strays: dict[int, dict[Identity, dict[int, Entry | None]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for number, side in enumerate(sides):
        for key in side.entries:
            main, *others = _as_one(side, sides[1 - number], key, interleaved)
            mains[number][key] = structs.replace(main, rank=0)
            for other in others:
                strays[other.rank][key][number] = other
            for rank in side.lacking(key):
                strays[rank][key][number] = None
    steps = (
        Step(sorted(main.values(), key=lambda e: e.position), side.unobserved, side.finished)
        for main, side in zip(mains, sides, strict=True)
    )
    matches = [Match(0, *steps)]
    for rank, entries in sorted(strays.items()):
        shared = [key for key in entries if key in mains[0] and key in mains[1]]
        held = (
            [
                structs.replace(entry, rank=rank)
                for key in shared
                if (entry := entries[key].get(n, mains[n][key])) is not None
            ]
            for n in (0, 1)
        )
        matches.append(Match(rank, *map(Step, held)))
    return matches


def _align_synced_gradients(side: _Ranks, other: _Ranks) -> None:
    """A shard gets no gradient from a backward pass that FSDP2 does not sync. So pair the ones
    that `side` has with the last ones of `other`."""
    ours, theirs = (
        Counter(key[:3] for key in ranks.entries if key[0] == "parameter_gradient")
        for ranks in (side, other)
    )
    for weight, count in ours.items():
        if (*weight, 0) in side.sharded and (unsynced := theirs[weight] - count) > 0:
            synced = [side.entries.pop((*weight, call), None) for call in range(count)]
            for call in range(unsynced):
                other.entries.pop((*weight, call), None)
            for call, held in enumerate(filter(None, synced), unsynced):
                side.entries[*weight, call] = {
                    rank: structs.replace(entry, call=call) for rank, entry in held.items()
                }


def _settle_batches(one: _Ranks, other: _Ranks) -> bool:
    """Decide from the data's shapes which ranks split a batch. Return whether they take samples
    in turns, as DistributedSampler does, and not in blocks."""
    if not (one.data and other.data):
        return False
    key = identity(next(iter(one.data.values()))[0])
    held = [list(side.entries.get(key, {}).values()) for side in (one, other)]
    if len({entry.shape for entries in held for entry in entries}) == 1:
        # Each rank has a whole batch, so other data on one of them is a difference there.
        one.leader, other.leader = {}, {}
        return False
    if _axis(*held) is not None:  # every rank has a part, though some parts may be equal
        one.leader, other.leader = ({rank: rank for rank in side.data} for side in (one, other))
    joined = [
        _as_one(a, b, key, True)[0] for a, b in ((one, other), (other, one)) if key in a.entries
    ]
    return len(joined) == 2 and joined[0].gap is None and _same_values(*joined)


def _same_values(one: Entry, other: Entry) -> bool:
    if one.dtype == other.dtype or not (one.full and other.full and one.shape == other.shape):
        return content(one) == content(other)
    r, c = (widen(entry.source.view(entry)) for entry in (one, other))
    return bool(np.allclose(r, c, rtol=0.01, atol=0))


def _as_one(side: _Ranks, other: _Ranks, key: Identity, interleaved: bool) -> list[Entry]:
    """Return the entry that the ranks stand for, followed by those that disagree with it."""
    held, parts = side.entries[key], side.parts(key)
    first = next(iter(held.values()))
    replicas = [
        first,
        *(e for e in held.values() if e is not first and content(e) != content(first)),
    ]
    # Under `no_sync`, ranks agree on a gradient only after the last pass.
    replicated = first.kind in WEIGHT_KINDS and not (side.split and side.accumulates(key))
    if len(parts) < 2 or replicated or any(part.dtype is None for part in parts):
        return replicas
    if side.split and any(
        content(e) != content(held.get(side.leader.get(rank, rank), e)) for rank, e in held.items()
    ):
        return [as_gap(first, "ranks with the same data hold parts of it that carry no placement")]
    theirs = other.parts(key) if other.split else other.parts(key)[:1]
    parts = parts if side.split else _one_group(parts, theirs)
    if first.kind not in WEIGHT_KINDS and (axis := _axis(parts, theirs)) is not None:
        shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
        batch = side.data[min(side.data)][0].shape[0] if side.split and interleaved else 1
        averaged = side.split and first.kind in GRADIENT_KINDS
        return [combined(parts, shape, partial(_join, parts, axis, batch, averaged))]
    alike = (
        all(part.shape == first.shape for part in parts) and family(first.dtype or "") == "float"
    )
    if side.split and alike and len(replicas) > 1:
        return [combined(parts, first.shape, partial(reduced, parts, "avg"))]
    return replicas


def _one_group(parts: list[Entry], theirs: list[Entry]) -> list[Entry]:
    """Return the parts of the first tensor-parallel group, if all the others repeat them."""
    for size in range(2, len(parts) // 2 + 1):
        if not len(parts) % size and _axis(parts[:size], theirs) is not None:
            repeated = all(content(p) == content(parts[n % size]) for n, p in enumerate(parts))
            return parts[:size] if repeated else parts
    return parts


def _axis(parts: list[Entry], theirs: list[Entry]) -> int | None:
    """Return the one axis along which both sides' parts add up to the same tensor."""
    shapes = {entry.shape for entry in (*parts, *theirs)}
    if not (parts and theirs) or len({len(shape) for shape in shapes}) > 1:
        return None
    for axis in range(len(parts[0].shape)):
        rest = {shape[:axis] + shape[axis + 1 :] for shape in shapes}
        if len(rest) == 1 and sum(p.shape[axis] for p in parts) == sum(
            t.shape[axis] for t in theirs
        ):
            return axis
    return None


def _join(parts: list[Entry], axis: int, batch: int, averaged: bool, whole: Array) -> None:
    """With a `batch` above 1, each part is cut into that many samples, which alternate."""
    lengths = {part.shape[axis] for part in parts}
    batch = batch if batch and len(lengths) == 1 and not min(lengths) % batch else 1
    target, at = np.moveaxis(whole, axis, 0), 0
    samples = [np.array_split(np.moveaxis(p.source.view(p), axis, 0), batch) for p in parts]
    for turn in zip(*samples, strict=True):
        for sample in turn:
            target[at : at + len(sample)] = sample
            at += len(sample)
    if averaged:
        np.divide(whole, len(parts), out=whole, casting="unsafe")
