"""The stages of a comparison, one step at a time: align, measure, decide, blame."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from samerun.comparison.align.alignment import Alignment
from samerun.comparison.align.steps import StepPairing
from samerun.comparison.align.suggestions import suggest_renames
from samerun.comparison.blame.culprit import Blame, Lead
from samerun.comparison.blame.evidence import with_compiler, with_lines
from samerun.comparison.blame.hints import find_hint
from samerun.comparison.blame.losses import Losses
from samerun.comparison.blame.region import locate
from samerun.comparison.coverage import not_covered
from samerun.comparison.policy.calls import Facts
from samerun.comparison.policy.limits import Tolerance
from samerun.comparison.policy.noise_runs import NoiseRuns
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.policy.policy import Policy
from samerun.comparison.result import DIFFERENCES, Comparison, Finding, Horizon, Unseen, Verdict
from samerun.comparison.runners.local import Measured, measure_pairs, thread_pool
from samerun.core.entry import TRAINING_KINDS, Unobserved
from samerun.core.globs import Globs
from samerun.core.precision import coarser
from samerun.core.run import Run
from samerun.setup.changes import Change, Focus, changes, is_progress

Progress = Callable[[float], None]


def advance_within(progress: Progress | None, done: int, parts: int, share: float) -> None:
    """Report that `share` of one part is done, after `done` whole ones."""
    if progress is not None:
        progress((done + share) / parts)


def _crosses_precision(pair: Outcome) -> bool:
    if not (pair.finding and pair.reference and pair.candidate and pair.entry.kind == "output"):
        return False
    one, other = (coarser(side.dtype, side.precision) for side in (pair.reference, pair.candidate))
    return one != other and None not in (one, other)


def _end_of_first_difference(pairs: list[Outcome]) -> int:
    """Return how many pairs it takes to show the first difference and its culprit; 0 if none."""
    differences = [n for n, pair in enumerate(pairs, 1) if pair.status in DIFFERENCES]
    numeric = [n for n in differences if pairs[n - 1].status == "different"]
    blamed = (n for n in numeric if pairs[n - 1].entry.kind != "value")
    return next(blamed, numeric[0] if numeric else len(pairs) * bool(differences))


class Pipeline:
    """Takes the steps of two runs in order, and holds only its findings between them."""

    def __init__(
        self, pairing: StepPairing, rule: Tolerance, ignore: Globs, first: bool,
        noise: Sequence[Run] = (),
    ) -> None:  # fmt: skip
        self._pairing, self._rule, self._ignore, self._first = pairing, rule, ignore, first
        runs, self._noise = pairing.runs, NoiseRuns(noise)
        self._replayed = not pairing.across_ranks and any(run.replayed for run in runs)
        facts = Facts(
            replayed=self._replayed,
            filtered=any(r.coverage and (r.coverage.include or r.coverage.exclude) for r in runs),
            early=any(run.coverage is None for run in runs),
            stored=all(run.holds_weights for run in runs),
        )
        self._policies: dict[int, Policy] = defaultdict(lambda: Policy(rule, facts, self._noise))
        self._blame = Blame(
            self._replayed, pairing.across_ranks, not (facts.early or pairing.across_ranks)
        )
        self._mixed = self._watched = self.stopped = False
        self._findings: list[Finding] = []
        self._losses = Losses()
        self._close_training: Finding | None = None
        self._step = -1
        self._positions = array("q")
        """Those of the current step's findings."""
        self._renames: dict[str, str] | None = None
        self._unobserved: tuple[dict[Unobserved, None], ...] = ({}, {})
        self._pool = thread_pool()

    @property
    def differs(self) -> bool:
        """Whether a difference has been found so far."""
        return any(self._blame.counts[status] for status in DIFFERENCES)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, step: int, ranks: list[Alignment], known: Measured, advance: Progress) -> None:
        """Take an aligned step, or its next stretch, through the other three stages."""
        if step != self._step:
            self._end_step()
            self._step = step
        merged: list[Outcome] = []
        for done, aligned in enumerate(ranks):
            progress = partial(advance_within, advance, done, len(ranks))
            measured = measure_pairs(aligned.pairs, self._rule.bounds, self._pool, known, progress)
            pairs = self._policies[aligned.rank].decide(aligned, measured)
            for seen, side in zip(self._unobserved, aligned[1:3], strict=True):
                seen.update(dict.fromkeys(side.unobserved))
            self._mixed = self._mixed or any(map(_crosses_precision, pairs))
            if self._renames is None and not aligned.by_content:
                lone = [
                    [p.entry for p in pairs if p.status == s and p.entry.kind not in TRAINING_KINDS]
                    for s in ("missing", "extra")
                ]
                self._renames = suggest_renames(*lone) if all(lone) else None
            self._losses.read(aligned, pairs)
            merged += pairs
        if len(ranks) > 1:
            merged.sort(key=lambda pair: pair.position)
        if self._first and (end := _end_of_first_difference(merged)):
            self.stopped, merged = True, merged[:end]
        self._blame.read(merged)
        self._watched = self._watched or any(pair.entry.model for pair in merged)
        # What a training loop's entries add to the findings is their differences. Their rounding
        # shows in the weights of the next step.
        listed = []
        for pair in merged:
            if pair.status == "close" and pair.entry.kind in TRAINING_KINDS:
                self._close_training = self._close_training or pair.finding
            elif pair.finding:
                listed.append(pair)
        merged = listed
        self._findings += [pair.finding for pair in merged if pair.finding]
        self._positions.extend(pair.position for pair in merged if pair.finding)

    def _end_step(self) -> None:
        """In a step that came in stretches, an entry with no partner is found out late."""
        if any(one > other for one, other in pairwise(self._positions)):
            start = len(self._findings) - len(self._positions)
            order = np.argsort(self._positions, kind="stable") + start
            self._findings[start:] = [self._findings[at] for at in order]
        self._positions = array("q")
        for policy in self._policies.values():
            policy.next_step()

    def conclude(self) -> Comparison:
        """Return the comparison of the steps so far."""
        self._end_step()
        reference, candidate = (pairing := self._pairing).runs
        counts, lead = dict(self._blame.counts), self._blame.lead()
        runs = {"reference": reference, "candidate": candidate}
        reasons = {"run": reference} if pairing.across_ranks else runs
        cut_short = {side: why for side, run in reasons.items() if (why := run.why_cut_short)}
        unpaired = reference.world_size != candidate.world_size and not pairing.gathered
        unseen = any(run.coverage and run.coverage.unseen_training for run in pairing.runs)
        if not any(counts.values()):
            counts["identical"] = self._blame.training["identical"]
        if self._close_training and not self._findings:
            counts["close"], self._findings = 1, [self._close_training]
        aligned = pairing.correspondence()
        by_content = bool(aligned and aligned.by_content)
        unpaired |= bool(aligned and aligned.doubts)
        verdict: Verdict = "close" if counts["close"] or by_content else "identical"
        if any(counts[status] for status in DIFFERENCES):
            verdict = "different"
        elif unpaired or unseen or counts["unchecked"] or cut_short or not any(counts.values()):
            verdict = "inconclusive"
        focus = None
        if lead and lead.culprit:
            lead.culprit, focus = with_lines(
                lead.culprit, lead.pair, pairing.runs, self._findings, not by_content
            )
        comparison = Comparison(
            verdict=verdict,
            culprit=lead.culprit if lead else None,
            setup=self._changes(lead, focus),
            start=max(reference.start, candidate.start),
            later_steps=reference.later_steps + candidate.later_steps,
            commands={side: run.command for side, run in runs.items() if run.command},
            not_torch=tuple(
                s for s, run in runs.items() if run.coverage and run.coverage.not_torch
            ),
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
            losses=self._losses.ranked(),
            mixed_precision=self._mixed,
            cut_short=cut_short,
            unobserved=tuple(self._unseen(reference, candidate)),
            ignore=self._ignore.patterns,
            rename=pairing.rename,
            world_sizes={side: run.world_size for side, run in runs.items()},
            gathered=pairing.gathered,
            across_ranks=pairing.across_ranks,
            stopped=self.stopped,
            horizon=self._horizon() if verdict == "inconclusive" else None,
            noise=tuple(str(run.path) for run in self._noise.runs),
            alignment=aligned,
            suggests_align=aligned is None and not pairing.across_ranks and self._pairs_little(),
            children=max(reference.children, candidate.children, key=len),
        )
        left_out = [s for policy in self._policies.values() for s in policy.left_out]
        sentences = [*not_covered(comparison, reasons, self._watched), *pairing.left_out, *left_out]
        return replace(with_compiler(comparison), not_covered=list(dict.fromkeys(sentences)))

    def _pairs_little(self) -> bool:
        """Whether the runs look like other programs, and not like twins with a fault."""
        counts, first = self._blame.counts, next(iter(self._findings), None)
        shapes = [found for found in self._findings if found.reason == "shape"]
        unpaired = counts["missing"] + counts["extra"] + len(shapes)
        # Another batch, or a run that starts from other weights and counts its steps anew.
        other_batch = any(found.kind == "input" and not found.module for found in shapes[:1])
        shorter = any(found.reason == "no_step" for found in self._findings[-1:])
        resumed = shorter and first is not None and first.reason != "no_step" and not first.step
        stepless = sum(found.reason == "no_step" for found in self._findings)
        return other_batch or resumed or unpaired - stepless > (sum(counts.values()) - stepless) / 4

    def _horizon(self) -> Horizon | None:
        parted = {id(p.parted.finding): p.parted for p in self._policies.values() if p.parted}
        for found in self._findings:
            if found.reason == "near_limit":
                return Horizon(found, "near_limit")
            if found.reason == "horizon":
                return parted.get(id(found)) or Horizon(found, next(iter(parted.values())).reason)
        return None

    def _changes(self, lead: Lead | None, focus: Focus | None) -> tuple[Change, ...]:
        """Compare what the rank that differs first has built."""
        reference, candidate = self._pairing.runs
        rank = other = lead.pair.entry.rank if lead else min(candidate.steps, default=0)
        if self._pairing.across_ranks:
            other = int(rank == 0) if lead else rank
        ours, theirs = reference.setup_of(other), candidate.setup_of(rank)
        found = changes(ours, theirs, focus) if ours.tables and theirs.tables else ()
        if reference.start != candidate.start:
            found = tuple(change for change in found if not is_progress(change.path))
        # A run that was cut short may not have come to use its optimizer yet.
        unreached = set(ours.roots) - set(theirs.roots) if candidate.cut_short else set()
        return tuple(change for change in found if change.path not in unreached)

    def _unseen(self, *runs: Run) -> Iterator[Unseen]:
        ours, theirs = (
            dict.fromkeys(
                [
                    *(item for item in known if not (run.coverage and run.coverage.left_out(item))),
                    *(Unobserved(name, "", "not_called") for name in run.never_called),
                ]
            )
            for known, run in zip(self._unobserved, runs, strict=True)
        )
        for item in {**ours, **theirs}:
            run: Any = (
                "candidate" if item not in ours else "both" if item in theirs else "reference"
            )
            if item.reason != "inner_gradient" and not (item.reason == "none" and run == "both"):
                yield Unseen(item.model, item.name, item.reason, run)
