"""Measuring all the pairs of a step, on this machine's threads."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from samerun.comparison.align.alignment import Pair
from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.measure.pair import is_identical, measure
from samerun.core.entry import Entry

_MAX_THREADS = 8

Measured = Mapping[int, Measurement | None]
"""Measurements that were made elsewhere, by the `id` of their pair."""


def thread_pool() -> ThreadPoolExecutor:
    """Return a pool for `measure_pairs`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(min(cores or 1, _MAX_THREADS), "samerun-compare")


def is_heavy(reference: Entry, candidate: Entry) -> bool:
    """Whether measuring the pair reads more than one block."""
    return reference.size > kernel.BLOCK and reference.full and candidate.full


def measure_pairs(
    pairs: Sequence[Pair], bounds: Bounds, pool: ThreadPoolExecutor, known: Measured,
    progress: Callable[[float], None],
) -> list[Measurement | None]:  # fmt: skip
    """Return a measurement for each pair, or None if it is identical or has one side only."""
    measured: list[Measurement | None] = [None] * len(pairs)
    heavy = []
    for at, pair in enumerate(pairs):
        r, c = pair.reference, pair.candidate
        if r is None or c is None or is_identical(r, c):
            continue
        if id(pair) in known:
            measured[at] = known[id(pair)]
        elif not is_heavy(r, c):
            measured[at] = measure(r, c, bounds)
        else:
            heavy.append((at, r, c))
            kernel.accelerator.expect(r.dtype or "", r.size)
    # Middling tensors get a thread each. A large one is spread over all of them.
    futures: list[Future[Measurement | None] | None] = [
        pool.submit(measure, r, c, bounds) if r.size <= 2 * kernel.CHUNK else None
        for _, r, c in heavy
    ]
    total, done = sum(r.size for _, r, _ in heavy), 0
    for (at, r, c), future in zip(heavy, futures, strict=True):
        measured[at] = future.result() if future else measure(r, c, bounds, pool.map)
        done += r.size
        progress(done / total)
    progress(1.0)
    return measured
