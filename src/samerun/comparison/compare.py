"""Comparing two runs, step by step."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from msgspec import structs

from samerun.comparison import kernel
from samerun.comparison.blame import Blame
from samerun.comparison.hints import find_hint
from samerun.comparison.judge import finding, is_identical, judge
from samerun.comparison.lineup import Lineup, Match
from samerun.comparison.noise import Noise
from samerun.comparison.padding import mark_padding
from samerun.comparison.pairing import Pair, observed, pair_step
from samerun.comparison.region import locate
from samerun.comparison.renaming import RenamedRun, Renames, read_renames, suggest_renames
from samerun.comparison.result import DIFFERENCES, Comparison, Finding, Reason, Unseen, Verdict
from samerun.comparison.tolerance import Rule
from samerun.frameworks.precision import coarser
from samerun.setup.changes import Focus, changes, is_progress
from samerun.store.entry import Unobserved
from samerun.store.globs import Globs
from samerun.store.opening import RunLike, open_run
from samerun.store.run import Run, Step

Progress = Callable[[float], None]

_MAX_THREADS = 8


def compare(
    reference: RunLike,
    candidate: RunLike,
    *,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] | str = (),
    rename: Renames | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Say whether two runs are the same and, if not, where they first differ.

    Each is a run folder, a TensorDumper folder, or a safetensors, NumPy or torch file.

    Args:
        exact: Accept only entries that match bit for bit.
        rtol, atol: Use NumPy's rule, `|c - r| <= atol + rtol * |r|`, in place of the default
            tolerance. A missing one is 0.
        ignore: Globs on the names of entries to leave out.
        rename: A dict, or a YAML or JSON file, that maps the candidate's name prefixes to the
            reference's. `*` stands for one part.
        progress: Called from time to time with the share of the work that is done.
    """
    rule, ignored = Rule(exact, rtol, atol), Globs(ignore)
    return compare_lineup(line_up(reference, candidate, rename), rule, ignored, progress)


def line_up(reference: RunLike, candidate: RunLike, rename: Renames | None = None) -> Lineup:
    """Open two runs, the candidate under the reference's names."""
    one, other, renames = open_run(reference), open_run(candidate), read_renames(rename)
    lineup = Lineup(one, RenamedRun(other, renames) if renames else other)
    lineup.rename = renames
    return lineup


def compare_lineup(
    lineup: Lineup,
    rule: Rule,
    ignored: Globs,
    progress: Progress | None = None,
    steps: Container[int] | None = None,
) -> Comparison:
    """Do what `compare` does, for all steps or only for `steps`."""
    chosen = [step for step in lineup.steps if steps is None or step in steps]
    with Comparer(rule, ignored, any(run.replayed for run in lineup.runs)) as comparer:
        for done, step in enumerate(chosen):

            def advance(share: float, done: int = done) -> None:
                if progress is not None:
                    progress((done + share) / len(chosen))

            comparer.add_step(lineup.read(step), advance)
        return comparer.conclude(lineup)


def _hold_weights_to_own_dtype(pairs: list[Pair]) -> None:
    """Gradients that match bit for bit bring no error into the weights, however coarse they are."""
    for pair in pairs:
        if pair.entry.kind == "parameter" and not (pair.entry.buffer or pair.entry.call):
            for side in filter(None, (pair.reference, pair.candidate)):
                side.precision = None


def _crosses_precision(pair: Pair) -> bool:
    if not (pair.finding and pair.reference and pair.candidate and pair.entry.kind == "output"):
        return False
    one, other = (coarser(side.dtype, side.precision) for side in (pair.reference, pair.candidate))
    return one != other and None not in (one, other)


def _doubt_what_was_not_replayed(pairs: list[Pair], reference: Step) -> None:
    """Without the reference's tensor, a boundary carries the error of all that came before it."""
    for pair in pairs:
        own, found = pair.reference, pair.finding
        unfollowed = not reference.entries or (own and not own.full and own.kind != "parameter")
        if found and unfollowed and found.reason not in ("gap", "cut_short", "shape", "dtype"):
            pair.finding = structs.replace(found, status="unchecked", reason="not_replayed")


class Comparer:
    """Takes the steps of two runs in order, and holds only its findings between them."""

    def __init__(self, rule: Rule, ignore: Globs, replayed: bool) -> None:
        self._rule, self._ignore, self._replayed = rule, ignore, replayed
        self._mixed = False
        self._findings: list[Finding] = []
        self._blame = Blame(replayed)
        self._same_gradients = True
        self._renames: dict[str, str] | None = None
        self._noise: dict[int, Noise] = defaultdict(Noise)
        self._unobserved: tuple[dict[Unobserved, None], ...] = ({}, {})
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._pool = ThreadPoolExecutor(min(cores or 1, _MAX_THREADS), "samerun-compare")

    def __enter__(self) -> Comparer:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add_step(self, ranks: list[Match], advance: Progress) -> None:
        """Compare one step, given for each rank as the reference's and the candidate's."""
        merged: list[Pair] = []
        for done, (rank, reference, candidate) in enumerate(ranks):
            pairs = pair_step(reference, candidate, self._ignore)
            if self._same_gradients:
                _hold_weights_to_own_dtype(pairs)
            for share in self._judge(pairs, reference, candidate):
                advance((done + share) / len(ranks))
            if self._rule.default:
                self._noise[rank].set_aside(pairs)
            if reference.unobserved or candidate.unobserved:
                pairs = list(observed(pairs, reference, candidate))
                for known, step in zip(self._unobserved, (reference, candidate), strict=True):
                    known.update(dict.fromkeys(step.unobserved))
            mark_padding(pairs, self._rule)
            self._mixed = self._mixed or any(map(_crosses_precision, pairs))
            if self._replayed:
                _doubt_what_was_not_replayed(pairs, reference)
            if self._renames is None and {"missing", "extra"} <= {pair.status for pair in pairs}:
                self._renames = suggest_renames(pairs)
            merged += pairs
        if len(ranks) > 1:
            merged.sort(key=lambda pair: pair.position)
        self._blame.read(merged)
        self._same_gradients &= not any(
            pair.finding and pair.entry.kind == "parameter_gradient" for pair in merged
        )
        self._findings += [pair.finding for pair in merged if pair.finding]

    def _judge(self, pairs: list[Pair], reference: Step, candidate: Step) -> Iterator[float]:
        """Give each pair its finding. Yields the share that is done."""
        heavy = []
        for pair in pairs:
            r, c = pair.reference, pair.candidate
            if r is None or c is None:
                if (lacking := reference if r is None else candidate).finished:
                    reason: Reason = "absent" if lacking.entries else "no_step"
                    pair.finding = finding(r, c, "extra" if r is None else "missing", reason)
                else:
                    pair.finding = finding(r, c, "unchecked", "cut_short")
            elif is_identical(r, c):
                continue
            elif r.size <= kernel.BLOCK or not (r.full and c.full):
                pair.finding = judge(r, c, self._rule)
            else:
                heavy.append((pair, r, c))
                kernel.accelerator.expect(r.dtype or "", r.size)
        # Middling tensors get a thread each. A large one is spread over all of them.
        futures: list[Future[Finding | None] | None] = [
            self._pool.submit(judge, r, c, self._rule) if r.size <= 2 * kernel.CHUNK else None
            for _, r, c in heavy
        ]
        total, done = sum(r.size for _, r, _ in heavy), 0
        for (pair, r, c), future in zip(heavy, futures, strict=True):
            pair.finding = future.result() if future else judge(r, c, self._rule, self._pool.map)
            done += r.size
            yield done / total
        yield 1.0

    def conclude(self, lineup: Lineup) -> Comparison:
        """Return the comparison of the steps so far."""
        reference, candidate = lineup.runs
        counts, lead = dict(self._blame.counts), self._blame.lead()
        runs = {"reference": reference, "candidate": candidate}
        cut_short = {
            side: next(iter(run.cut_short.values())) for side, run in runs.items() if run.cut_short
        }
        verdict: Verdict = "close" if counts["close"] else "identical"
        if any(counts[status] for status in DIFFERENCES):
            verdict = "different"
        elif counts["unchecked"] or cut_short or not any(counts.values()):
            verdict = "inconclusive"
        culprit = lead.culprit if lead else None
        focus = Focus(culprit.model, culprit.module, culprit.cause) if culprit else None
        described = reference.setup.tables and candidate.setup.tables
        setup = changes(reference.setup, candidate.setup, focus) if described else ()
        if reference.start != candidate.start:
            setup = tuple(change for change in setup if not is_progress(change.path))
        return Comparison(
            verdict=verdict,
            culprit=culprit,
            setup=setup,
            start=max(reference.start, candidate.start),
            later_steps=reference.later_steps + candidate.later_steps,
            commands={side: run.command for side, run in runs.items() if run.command},
            first=next((f for f in self._findings if f.status in DIFFERENCES), None),
            first_inexact=next(iter(self._findings), None),
            counts=counts,
            findings=tuple(self._findings),
            reference=str(reference.path),
            candidate=str(candidate.path),
            exact=self._rule.exact,
            rtol=None if self._rule.rtol is None else self._rule.bounds.rtol,
            atol=None if self._rule.atol is None else self._rule.bounds.atol,
            before=lead.before if lead else {},
            region=locate(lead.pair) if lead else None,
            hint=find_hint(lead.pair) if lead else None,
            suggested_rename=self._renames or {},
            replayed=self._replayed,
            faults=tuple(self._blame.faults.values()),
            mixed_precision=self._mixed,
            cut_short=cut_short,
            unobserved=tuple(self._unseen(reference, candidate)),
            ignore=self._ignore.patterns,
            rename=lineup.rename,
        )

    def _unseen(self, *runs: Run) -> Iterator[Unseen]:
        ours, theirs = (
            {**known, **{Unobserved(name, "", "not_called"): None for name in run.never_called}}
            for known, run in zip(self._unobserved, runs, strict=True)
        )
        for item in {**ours, **theirs}:
            run: Any = (
                "candidate" if item not in ours else "both" if item in theirs else "reference"
            )
            if item.reason != "inner_gradient" and not (item.reason == "none" and run == "both"):
                yield Unseen(item.model, item.name, item.reason, run)
