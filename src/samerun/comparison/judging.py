"""Judging all the pairs of a step, on this machine's threads."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from samerun.comparison import kernel
from samerun.comparison.judge import finding, is_identical, judge
from samerun.comparison.pairing import Match, Pair, identity
from samerun.comparison.result import Finding, Reason
from samerun.comparison.tolerance import Rule
from samerun.store.entry import Entry

_MAX_THREADS = 8

Judged = Mapping[object, Finding | None]
"""Findings that were made elsewhere, by `question`."""


def thread_pool() -> ThreadPoolExecutor:
    """Return a pool for `judge_pairs`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(min(cores or 1, _MAX_THREADS), "samerun-compare")


def question(reference: Entry, candidate: Entry) -> object:
    """Return all that a pair's finding depends on within its step."""
    return reference.rank, identity(reference), reference.precision, candidate.precision


def is_heavy(reference: Entry, candidate: Entry) -> bool:
    """Whether judging the pair reads more than one block."""
    return reference.size > kernel.BLOCK and reference.full and candidate.full


def hold_weights_to_own_dtype(pairs: Sequence[Pair]) -> None:
    """Gradients that match bit for bit bring no error into the weights, however coarse they are."""
    for pair in pairs:
        if pair.entry.kind == "parameter" and not (pair.entry.buffer or pair.entry.call):
            for side in filter(None, (pair.reference, pair.candidate)):
                side.precision = None


def judge_pairs(
    pairs: Sequence[Pair], match: Match, rule: Rule, pool: ThreadPoolExecutor, judged: Judged
) -> Iterator[float]:
    """Give each pair its finding. Yields the share that is done."""
    heavy = []
    for pair in pairs:
        r, c = pair.reference, pair.candidate
        if r is None or c is None:
            if (lacking := match.reference if r is None else match.candidate).finished:
                reason: Reason = "absent" if lacking.entries or not lacking.whole else "no_step"
                pair.finding = finding(r, c, "extra" if r is None else "missing", reason)
            else:
                pair.finding = finding(r, c, "unchecked", "cut_short")
        elif is_identical(r, c):
            continue
        elif judged and question(r, c) in judged:
            pair.finding = judged[question(r, c)]
        elif not is_heavy(r, c):
            pair.finding = judge(r, c, rule)
        else:
            heavy.append((pair, r, c))
            kernel.accelerator.expect(r.dtype or "", r.size)
    # Middling tensors get a thread each. A large one is spread over all of them.
    futures: list[Future[Finding | None] | None] = [
        pool.submit(judge, r, c, rule) if r.size <= 2 * kernel.CHUNK else None for _, r, c in heavy
    ]
    total, done = sum(r.size for _, r, _ in heavy), 0
    for (pair, r, c), future in zip(heavy, futures, strict=True):
        pair.finding = future.result() if future else judge(r, c, rule, pool.map)
        done += r.size
        yield done / total
    yield 1.0
