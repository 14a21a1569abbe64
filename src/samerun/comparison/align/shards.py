"""Putting tensors together from the parts that ranks hold."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec import structs

from samerun.comparison.align.alignment import REBUILT
from samerun.comparison.align.entries import Identity, identity
from samerun.core import dtypes
from samerun.core.digest import summarise
from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.hashing import content_hash
from samerun.core.run import Step
from samerun.storage.in_memory import ArraySource, scratch_array, with_digest

_BLOCK = 2**18
_REDUCTIONS = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


def place(entry: Entry) -> object:
    """Return what two entries must share to be the same part of a tensor; None for all of it."""
    shard = entry.shard
    if shard is None or (shard.shape == entry.shape and shard.terms == 1):
        return None
    return shard.shape, shard.offset, entry.shape, shard.term, shard.terms, shard.reduction


def content(entry: Entry) -> object:
    """Return what two entries share exactly when they match bit for bit."""
    digest = entry.digest if entry.dtype is None else with_digest(entry).digest
    return entry.constant, entry.gap, entry.dtype, entry.shape, digest and digest.hash


def made_whole(
    steps: Mapping[int, Step], only: Container[Identity] | None = None
) -> dict[int, Step]:
    """Return each rank's step with whole tensors in place of its shards, or of `only` those."""
    parts: dict[Identity, list[Entry]] = defaultdict(list)
    for step in steps.values():
        for entry in step.entries:
            if entry.shard is not None and (only is None or identity(entry) in only):
                parts[identity(entry)].append(entry)
    wholes: dict[int, Entry] = {}
    for entries in parts.values():
        first = {place(entry): entry for entry in reversed(entries)}
        usual = _assembled(list(first.values()))
        for entry in entries:
            # A replica that has drifted must show in its own rank's tensor.
            agrees = entry is first[place(entry)] or content(entry) == content(first[place(entry)])
            whole = usual if agrees else _assembled(list({**first, place(entry): entry}.values()))
            wholes[id(entry)] = structs.replace(whole, rank=entry.rank, position=entry.position)
    return {
        rank: Step([wholes.get(id(e), e) for e in step.entries], step.unobserved, step.finished)
        for rank, step in steps.items()
    }


def combined(
    parts: Sequence[Entry], shape: tuple[int, ...], fill: Callable[[Array], None]
) -> Entry:
    """Return the entry of a tensor that `fill` writes. It is made again whenever it is read, so a
    step holds none of them."""
    if not all(part.full for part in parts):
        return as_gap(parts[0], "its parts were kept as digests; record this step in full")
    if len({part.dtype for part in parts}) > 1:
        return as_gap(parts[0], "its parts have different dtypes")
    for part in parts:
        part.source.view(part)  # before any memory is taken for the size that it claims

    def make() -> Array:
        fill(array := scratch_array(shape, dtypes.by_name(parts[0].dtype or "")))
        return array

    digest, sketch, _ = summarise(array := make(), content_hash(array))
    return structs.replace(
        parts[0],
        shape=shape,
        shard=None,
        digest=digest,
        file=REBUILT,
        inline=None,
        source=ArraySource(make, sketch),
    )


def as_gap(entry: Entry, reason: str) -> Entry:
    """Return an entry that a comparison reports as unchecked."""
    return structs.replace(entry, dtype=None, shape=(), digest=None, shard=None, gap=reason)


def reduced(parts: Sequence[Entry], reduction: str, into: Array) -> None:
    """Write the sum, mean, largest or smallest of equally shaped tensors, a block at a time."""
    flats = [part.source.view(part).reshape(-1) for part in parts]
    floats = dtypes.family(parts[0].dtype or "") == "float"
    for start in range(0, into.size, _BLOCK):
        terms = np.stack([flat[start : start + _BLOCK] for flat in flats])
        with np.errstate(all="ignore"):
            total = _REDUCTIONS[reduction](terms.astype(np.float64) if floats else terms, axis=0)  # type: ignore[operator]
            into.reshape(-1)[start : start + _BLOCK] = total


def _assembled(parts: list[Entry]) -> Entry:
    shard = parts[0].shard
    assert shard is not None
    if whole := next((part for part in parts if place(part) is None), None):
        return structs.replace(whole, shard=None)
    blocks: dict[tuple[range, ...], list[Entry]] = defaultdict(list)
    for part in parts:
        assert part.shard is not None
        if part.shard.shape != shard.shape or not len(part.shard.offset) == len(part.shape) == len(
            shard.shape
        ):
            return as_gap(part, "the ranks disagree about its shape")
        if part.size:
            spans = zip(part.shard.offset, part.shape, strict=True)
            blocks[tuple(range(start, start + length) for start, length in spans)].append(part)
    if shard.terms > 1 and (
        shard.reduction not in _REDUCTIONS or dtypes.family(parts[0].dtype or "") == "opaque"
    ):
        return as_gap(parts[0], f"it is placed as {', '.join(shard.placements)}")
    if not _tile(list(blocks), shard.shape) or any(len(b) != shard.terms for b in blocks.values()):
        return as_gap(
            parts[0], "its shards do not cover it: a rank is missing, or they are strided"
        )
    return combined(parts, shard.shape, partial(_fill, blocks, shard.reduction))


def _tile(blocks: list[tuple[range, ...]], shape: tuple[int, ...]) -> bool:
    """Whether the blocks form a grid that covers the shape once."""
    count = 1
    for axis, length in enumerate(shape):
        spans = sorted({(block[axis].start, block[axis].stop) for block in blocks})
        edges = [(0, 0), *spans, (length, length)]
        if any(one[1] != other[0] for one, other in itertools.pairwise(edges)):
            return not math.prod(shape)
        count *= len(spans)
    return count == len(blocks)


def _fill(blocks: Mapping[tuple[range, ...], list[Entry]], reduction: str, whole: Array) -> None:
    for spans, terms in blocks.items():
        block = terms[0].source.view(terms[0])
        if len(terms) > 1:
            reduced(terms, reduction, block := scratch_array(block.shape, block.dtype))
        whole[tuple(slice(span.start, span.stop) for span in spans)] = block
