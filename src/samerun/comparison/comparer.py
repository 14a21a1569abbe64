"""What a comparison carries from step to step."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs

from samerun.comparison.blame import Blame, Lead
from samerun.comparison.hints import find_hint
from samerun.comparison.judging import Judged, hold_weights_to_own_dtype, judge_pairs, thread_pool
from samerun.comparison.lineup import Lineup
from samerun.comparison.noise import Noise
from samerun.comparison.padding import Masks, mark_padding
from samerun.comparison.pairing import Match, Pair, observed, pair_step
from samerun.comparison.region import locate
from samerun.comparison.renaming import suggest_renames
from samerun.comparison.result import DIFFERENCES, Comparison, Finding, Unseen, Verdict
from samerun.comparison.tolerance import Rule
from samerun.frameworks.precision import coarser
from samerun.setup.changes import Change, Focus, changes, is_progress
from samerun.store.entry import Unobserved
from samerun.store.globs import Globs
from samerun.store.run import Run, Step

Progress = Callable[[float], None]


def _crosses_precision(pair: Pair) -> bool:
    if not (pair.finding and pair.reference and pair.candidate and pair.entry.kind == "output"):
        return False
    one, other = (coarser(side.dtype, side.precision) for side in (pair.reference, pair.candidate))
    return one != other and None not in (one, other)


def _doubt_what_was_not_replayed(pairs: list[Pair], reference: Step) -> None:
    """Without the reference's tensor, a boundary carries the error of all that came before it."""
    for pair in pairs:
        own, found = pair.reference, pair.finding
        unfollowed = (reference.whole and not reference.entries) or (
            own and not own.full and own.kind != "parameter"
        )
        if found and unfollowed and found.reason not in ("gap", "cut_short", "shape", "dtype"):
            pair.finding = structs.replace(found, status="unchecked", reason="not_replayed")


def _end_of_first_difference(pairs: list[Pair]) -> int:
    """Return how many pairs it takes to show the first difference and its culprit; 0 if none."""
    differences = [n for n, pair in enumerate(pairs, 1) if pair.status in DIFFERENCES]
    numeric = [n for n in differences if pairs[n - 1].status == "different"]
    blamed = (n for n in numeric if pairs[n - 1].entry.model is not None)
    return next(blamed, numeric[0] if numeric else len(pairs) * bool(differences))


class Comparer:
    """Takes the steps of two runs in order, and holds only its findings between them."""

    def __init__(self, lineup: Lineup, rule: Rule, ignore: Globs, first: bool) -> None:
        self._lineup, self._rule, self._ignore, self._first = lineup, rule, ignore, first
        self._replayed = not lineup.across_ranks and any(run.replayed for run in lineup.runs)
        self._mixed = False
        self._findings: list[Finding] = []
        self._blame = Blame(self._replayed, trained=lineup.across_ranks)
        self.same_gradients = True
        """Whether every parameter's gradient has matched bit for bit so far."""
        self.stopped = False
        self._step = -1
        self._positions = array("q")
        """Those of the current step's findings."""
        self._masks: dict[int, Masks] = defaultdict(dict)
        self._renames: dict[str, str] | None = None
        self._noise: dict[int, Noise] = defaultdict(Noise)
        self._unobserved: tuple[dict[Unobserved, None], ...] = ({}, {})
        self._pool = thread_pool()

    def __enter__(self) -> Comparer:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, step: int, ranks: list[Match], judged: Judged, advance: Progress) -> None:
        """Compare one step, or its next stretch. `judged` holds findings that are already made."""
        if step != self._step:
            self._end_step()
            self._step = step
        merged: list[Pair] = []
        for done, match in enumerate(ranks):
            rank, reference, candidate = match
            pairs = pair_step(reference, candidate, self._ignore)
            if self.same_gradients:
                hold_weights_to_own_dtype(pairs)
            for share in judge_pairs(pairs, match, self._rule, self._pool, judged):
                advance((done + share) / len(ranks))
            if self._rule.default:
                self._noise[rank].set_aside(pairs)
            if reference.unobserved or candidate.unobserved:
                pairs = list(observed(pairs, reference, candidate))
                for known, side in zip(self._unobserved, (reference, candidate), strict=True):
                    known.update(dict.fromkeys(side.unobserved))
            mark_padding(pairs, self._rule, self._masks[rank])
            self._mixed = self._mixed or any(map(_crosses_precision, pairs))
            if self._replayed:
                _doubt_what_was_not_replayed(pairs, reference)
            if self._renames is None and {"missing", "extra"} <= {pair.status for pair in pairs}:
                self._renames = suggest_renames(pairs)
            merged += pairs
        if len(ranks) > 1:
            merged.sort(key=lambda pair: pair.position)
        if self._first and (end := _end_of_first_difference(merged)):
            self.stopped, merged = True, merged[:end]
        self._blame.read(merged)
        self.same_gradients &= not any(
            pair.finding and pair.entry.kind == "parameter_gradient" for pair in merged
        )
        self._findings += [pair.finding for pair in merged if pair.finding]
        self._positions.extend(pair.position for pair in merged if pair.finding)

    def _end_step(self) -> None:
        """In a step that came in stretches, an entry with no partner is found out late."""
        if any(one > other for one, other in pairwise(self._positions)):
            start = len(self._findings) - len(self._positions)
            order = np.argsort(self._positions, kind="stable") + start
            self._findings[start:] = [self._findings[at] for at in order]
        self._positions, self._masks = array("q"), defaultdict(dict)
        for noise in self._noise.values():
            noise.next_step()

    def conclude(self) -> Comparison:
        """Return the comparison of the steps so far."""
        self._end_step()
        reference, candidate = (lineup := self._lineup).runs
        counts, lead = dict(self._blame.counts), self._blame.lead()
        runs = {"reference": reference, "candidate": candidate}
        reasons = {"run": reference} if lineup.across_ranks else runs
        cut_short = {side: why for side, run in reasons.items() if (why := run.why_cut_short)}
        unpaired = reference.world_size != candidate.world_size and not lineup.gathered
        verdict: Verdict = "close" if counts["close"] else "identical"
        if any(counts[status] for status in DIFFERENCES):
            verdict = "different"
        elif unpaired or counts["unchecked"] or cut_short or not any(counts.values()):
            verdict = "inconclusive"
        return Comparison(
            verdict=verdict,
            culprit=lead.culprit if lead else None,
            setup=self._changes(lead),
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
            world_sizes={side: run.world_size for side, run in runs.items()},
            gathered=lineup.gathered,
            across_ranks=lineup.across_ranks,
            stopped=self.stopped,
        )

    def _changes(self, lead: Lead | None) -> tuple[Change, ...]:
        """Compare what the rank that differs first has built."""
        reference, candidate = self._lineup.runs
        rank = other = lead.pair.entry.rank if lead else min(candidate.steps, default=0)
        if self._lineup.across_ranks:
            other = int(rank == 0) if lead else rank
        ours, theirs = reference.setup_of(other), candidate.setup_of(rank)
        culprit = lead.culprit if lead else None
        focus = Focus(culprit.model, culprit.module, culprit.cause) if culprit else None
        found = changes(ours, theirs, focus) if ours.tables and theirs.tables else ()
        if reference.start != candidate.start:
            found = tuple(change for change in found if not is_progress(change.path))
        # A run that was cut short may not have come to use its optimizer yet.
        unreached = set(ours.roots) - set(theirs.roots) if candidate.cut_short else set()
        return tuple(change for change in found if change.path not in unreached)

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
