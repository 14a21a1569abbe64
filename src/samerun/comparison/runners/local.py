"""Measuring all the pairs of a step, on this machine's threads."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from samerun.comparison.align.alignment import Pair, content_of
from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.measure.pair import is_identical, measure
from samerun.core.entry import Entry
from samerun.core.rows import ROW_KINDS

_MAX_THREADS = 8
_NOT_TENSORS = ("settings", "optimizer_state")
"""These are compared part by part, when they are decided."""

Measured = Mapping[int, Measurement | None]
"""Measurements that were made elsewhere, by the `id` of their pair."""


def thread_pool() -> ThreadPoolExecutor:
    """Return a pool for `measure_pairs`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(min(cores or 1, _MAX_THREADS), "samerun-compare")


def is_heavy(reference: Entry, candidate: Entry) -> bool:
    """Whether measuring the pair reads more than one block."""
    return reference.size > kernel.BLOCK and reference.full and candidate.full


def to_measure(pairs: Sequence[Pair]) -> dict[object, list[int]]:
    """Return the places of the pairs that need measuring, grouped by content. Most inputs are an
    earlier output, and most weights are recorded twice."""
    groups: dict[object, list[int]] = {}
    for at, pair in enumerate(pairs):
        r, c = pair.reference, pair.candidate
        if r and c and r.kind not in _NOT_TENSORS and not is_identical(r, c):
            key = content_of(r, c)
            groups.setdefault((key, r.full, c.full, r.kind in ROW_KINDS) if key else at, []).append(
                at
            )
    return groups


def measure_pairs(
    pairs: Sequence[Pair], bounds: Bounds, pool: ThreadPoolExecutor, known: Measured,
    progress: Callable[[float], None],
) -> list[Measurement | None]:  # fmt: skip
    """Return a measurement for each pair, or None if it is identical or has one side only."""
    groups = list(to_measure(pairs).values())
    measured: list[Measurement | None] = [None] * len(pairs)
    heavy = []
    for at, *_ in groups:
        r, c = pairs[at].reference, pairs[at].candidate
        assert r is not None and c is not None
        if id(pairs[at]) in known:
            measured[at] = known[id(pairs[at])]
        elif not is_heavy(r, c):
            measured[at] = measure(r, c, bounds)
        else:
            heavy.append((at, r, c))
    # Middling tensors get a thread each. A large one is spread over all of them.
    futures: list[Future[Measurement | None] | None] = [
        pool.submit(measure, r, c, bounds) if r.size <= 4 * kernel.CHUNK else None
        for _, r, c in heavy
    ]
    total, done = sum(r.size for _, r, _ in heavy), 0
    for (at, r, c), future in zip(heavy, futures, strict=True):
        measured[at] = future.result() if future else measure(r, c, bounds, pool.map)
        done += r.size
        progress(done / total)
    for first, *repeats in groups:
        for at in repeats:
            measured[at] = measured[first]
    progress(1.0)
    return measured
