"""Two runs side by side, by content: which steps meet, and what is carried from one to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from samerun.comparison.align.alignment import Alignment, Match
from samerun.comparison.align.content.files import align_files
from samerun.comparison.align.content.ranks import ON_RANK, as_one_process, one_after_another
from samerun.comparison.align.content.saved import read_pins
from samerun.comparison.align.content.step import StepAlignment, align_step
from samerun.comparison.align.content.streams import (
    Forward,
    digested,
    is_numeric,
    is_outermost,
    qualified,
)
from samerun.comparison.align.content.training import pair_weights
from samerun.comparison.align.content.weight_links import Key, key_of
from samerun.comparison.align.content.weights import WeightLinks
from samerun.comparison.align.content.wording import how_weight, some
from samerun.comparison.align.entries import identity
from samerun.comparison.align.rename import MARK, is_alignment
from samerun.comparison.align.steps import StepPairing, read_step
from samerun.comparison.align.training import align_training
from samerun.comparison.correspondence import Correspondence, Paired
from samerun.core.entry import WEIGHT_VALUE_KINDS, Entry
from samerun.core.errors import UsageError
from samerun.core.globs import Globs
from samerun.core.run import Run, Step
from samerun.core.text import count, plain
from samerun.storage.opening import RunLike


class ContentPairing(StepPairing):
    """Steps pair by their weights, and what they hold by `align_step`."""

    def __init__(
        self, reference: RunLike, candidate: RunLike, rename: dict[str, Any], gather: bool
    ) -> None:
        saved = rename if is_alignment(rename) else {MARK: 1}
        super().__init__(reference, candidate, None if is_alignment(rename) else rename, gather)
        self.rename = rename
        self._pins, self._weight_pins = read_pins(saved, "tensors"), read_pins(saved, "weights")
        self._files = all(run.holds_weights for run in self.runs)
        self._weights: dict[int, WeightLinks] = {}
        self._learnt: dict[int, dict[str, tuple[str, ...]]] = {}
        self._parts = [1, 1]
        self._first: StepAlignment | None = None
        self._rows: list[str] = []
        self._doubts: dict[str, None] = {}
        self._left_out: list[str] = []
        self.left_out = self._left_out
        self._by_content = False
        self._pair_steps()

    def _pair_steps(self) -> None:
        ours, theirs = (
            sorted({s for steps in run.steps.values() for s in steps}) for run in self.runs
        )
        self._joined = len(ours) != len(theirs) and not any(map(_trains, self.runs))
        self._numbers, self._offset = (ours, theirs), 0
        if self._joined or not (ours and theirs):
            self.steps = ours[:1] if theirs else []
            self._rows += ["No run trains, so each run's steps were joined."] * self._joined
            return
        self._offset = _step_offset(self.runs, ours, theirs)
        shifted = {step + self._offset for step in theirs}
        self.steps = [step for step in ours if step in shifted]
        if self._offset:
            own = theirs[0] if theirs[0] + self._offset in ours else ours[0] - self._offset
            self._rows.append(
                f"The candidate's step {own} is the reference's step {own + self._offset}."
            )
        if self.steps and (earlier := [step for step in ours if step < self.steps[0]]):
            self._left_out.append(f"The reference's first {count(len(earlier), 'step')}.")
        if later := [s for s in ours if s not in shifted and (not self.steps or s > self.steps[0])]:
            self._doubts[
                f"The candidate lacks {count(len(later), 'step')}, from step {later[0]}."
            ] = None
        if extra := shifted.difference(ours):
            self._left_out.append(f"{count(len(extra), 'step')} of the candidate alone.")

    def stretches(self, step: int) -> Iterator[list[Match]]:
        yield self.read(step)

    def read(self, step: int) -> list[Match]:
        """Read a step of the reference, and the candidate's that meets it."""
        if self.gathered:
            sides = []
            for side, run in enumerate(self.runs):
                ranks = [r for r in {0: 0, **run.steps, **run.cut_short} if r not in run.children]
                steps = {rank: self._read(side, rank, step) for rank in ranks}
                whole, self._parts[side] = as_one_process(steps, copies=bool(side))
                sides.append(whole)
            return [Match(0, *sides)]
        ranks = sorted({rank for run in self.runs for rank in run.steps})
        matches = (Match(r, self._read(0, r, step), self._read(1, r, step)) for r in ranks)
        return [match for match in matches if match.reference.entries or match.candidate.entries]

    def _read(self, side: int, rank: int, step: int) -> Step:
        run = self.runs[side]
        if self._joined:
            found = one_after_another(read_step(run, rank, n) for n in self._numbers[side])
        else:
            found = read_step(run, rank, step - self._offset * side)
        if found.entries and found.entries[0].step != step:
            return replace(found, entries=[structs.replace(e, step=step) for e in found.entries])
        return found

    def align(self, match: Match, ignore: Globs) -> Alignment:
        """Pair the entries of a step that `read` gave."""
        steps = match.reference, match.candidate
        full = _is_full(match)
        if not (self._pins or self._weight_pins) and _are_twins(*steps, identical=full):
            return super().align(match, ignore)
        if match.rank not in self._learnt and self.steps and _step_of(match) != self.steps[0]:
            for earlier in self.read(self.steps[0]):  # weights are equal only there
                if earlier.rank == match.rank:
                    self._align(earlier, ignore, _is_full(earlier))
        self._by_content = True
        found = self._align(match, ignore, full)
        self._doubts |= dict.fromkeys(found.doubts)
        pairs = [
            structs.replace(pair, ignored=True) if pair.entry.name in ignore else pair
            for pair in found.pairs
        ]
        left_out = tuple(found.left_out)
        aligned = Alignment(match.rank, match.reference, match.candidate, pairs, left_out, True)
        return align_training(aligned, self.runs[0].never_called + self.runs[1].never_called)

    def _align(self, match: Match, ignore: Globs, full: bool) -> StepAlignment:
        first = match.rank not in self._weights
        if first:
            self._weights[match.rank] = self._link_weights(match)
        weights, learnt = self._weights[match.rank], self._learnt.setdefault(match.rank, {})
        if self._files:
            found = align_files(match, weights)
        elif not (match.reference.finished and match.candidate.finished):
            return StepAlignment()
        elif not full:
            found = StepAlignment(pair_weights(match.reference, match.candidate, weights).pairs)
            step = _step_of(match)
            found.doubts += [
                f"Step {step} holds digests, which cannot be aligned. Record both runs with "
                "--level full, or only that step with --steps."
            ][: not any("holds digests" in doubt for doubt in self._doubts)]
        else:
            if first:
                self._check_pins(match)
            ignored = {
                e.name: ()
                for e in match.reference.entries
                if ignore and e.kind == "output" and is_outermost(e) and e.name in ignore
            }
            pins = {**learnt, **self._pins, **ignored}
            found = align_step(match, weights, pins, first, self._parts[0] / self._parts[1])
            if first:
                learnt |= {paired.reference: paired.candidate for paired in found.tensors}
                learnt |= dict.fromkeys(found.dropped, ())
        if first:
            found.left_out += _lone_weights(weights, self._files)
        self._first = self._first or found
        return found

    def _link_weights(self, match: Match) -> WeightLinks:
        sides: list[dict[Key, Entry]] = [{}, {}]
        for known, step in zip(sides, match[1:], strict=True):
            for entry in step.entries:
                weight = self._files or entry.kind in WEIGHT_VALUE_KINDS - {"update"}
                if weight and is_numeric(entry) and key_of(entry) not in known:
                    known[key_of(entry)] = digested(entry)
        names = [{qualified(*key): key for key in side} for side in sides]
        for name, others in self._weight_pins.items():
            _check_names(name, others, names, "weight")
            if not others:
                del sides[0][names[0][name]]
        weights = WeightLinks(*sides)
        for name, others in self._weight_pins.items():
            key, pinned = names[0][name], [names[1][other] for other in others]
            link = weights.links.get(key)
            if len(pinned) == 1 and not (link and link.parts[0].key == pinned[0]):
                weights.link_nearest(key, [sides[1][pinned[0]]], math.inf)
        return weights

    def _check_pins(self, match: Match) -> None:
        names = [Forward(step).by_name for step in match[1:]] if self._pins else []
        for name, others in self._pins.items():
            _check_names(name, others, names, "tensor")

    def correspondence(self) -> Correspondence:
        """Return what has been paired so far."""
        first, weights = self._first or StepAlignment(), next(iter(self._weights.values()), None)
        rows = [*self._rows, *first.rows]
        if not self._by_content and self.steps:
            rows.append("The runs are twins, so their entries were paired by name.")
        return Correspondence(
            tuple(rows), tuple(first.tensors), tuple(_paired(weights)) if weights else (),
            first.modules, tuple(first.candidate_modules), tuple(self._doubts), self._by_content,
        )  # fmt: skip


def _check_names(name: str, others: tuple[str, ...], known: list[Any], what: str) -> None:
    for side, own in (("reference", name), *(("candidate", other) for other in others)):
        if own not in known[side == "candidate"]:
            raise UsageError(
                f"the alignment file names a {what} that the {side} lacks: {plain(own)}"
            )


def _paired(weights: WeightLinks) -> Iterator[Paired]:
    for key, entry in weights.reference.items():
        if link := weights.links.get(key):
            names = tuple(qualified(*part.key) for part in link.parts)
            yield Paired(
                qualified(*key),
                names,
                how_weight(link, entry, weights.candidate[link.parts[0].key]),
            )


def _lone_weights(weights: WeightLinks, files: bool) -> Iterator[str]:
    ours = [] if files else [qualified(*k) for k in weights.reference if k not in weights.links]
    theirs = [qualified(*key_of(e)) for e in weights.spare() if ON_RANK not in (e.model or "")]
    for side, names in (("reference", ours), ("candidate", theirs)):
        if names:
            yield f"{count(len(names), 'weight')} of the {side} alone: {some(names)}."


def _step_of(match: Match) -> int:
    return next((entry.step for step in match[1:] for entry in step.entries[:1]), 0)


def _is_full(match: Match) -> bool:
    activations = (
        e for s in match[1:] for e in s.entries if e.kind in ("input", "output", "value")
    )
    return all(entry.full or entry.gap is not None for entry in activations)


def _are_twins(reference: Step, candidate: Step, identical: bool) -> bool:
    """Whether the steps have the same names and shapes and, if asked, the same bits."""

    def traits(step: Step) -> dict[object, object]:
        return {
            identity(e): (
                e.shape,
                identical and (e.digest or id(e), e.constant)
                if e.dtype
                else e.constant and identical and e.constant,
            )
            for e in step.entries
        }

    return len(reference.entries) == len(candidate.entries) and traits(reference) == traits(
        candidate
    )


def _trains(run: Run) -> bool:
    if run.coverage is not None:
        return run.coverage.trained
    steps = (step for _, _, step in run.iter_steps())
    return any(e.kind == "parameter_gradient" for step in steps for e in step.entries)


def _traits(run: Run, step: int) -> tuple[set[str], set[str], float]:
    """Return the hashes of a step's weights and of its data, and the weights' sum of squares."""
    entries = read_step(run, min(run.steps), step).entries
    weights = [e.digest for e in entries if e.kind == "parameter" and e.digest and not e.buffer]
    data = {e.digest.hash for e in entries if e.kind == "input" and e.caller is None and e.digest}
    return {digest.hash for digest in weights}, data, sum(digest.norm**2 for digest in weights)


def _step_offset(runs: tuple[Run, Run], ours: list[int], theirs: list[int]) -> int:
    """Return what must be added to the candidate's step numbers. One run's first step meets the
    step of the other that has the same weights or, failing that, the same data."""
    if len(ours) == len(theirs) == 1:
        return ours[0] - theirs[0]
    firsts = _traits(runs[0], ours[0]), _traits(runs[1], theirs[0])

    def score(
        one: tuple[set[str], set[str], float], other: tuple[set[str], set[str], float]
    ) -> tuple[int, bool, int]:
        same_size = bool(one[2]) and math.isclose(one[2], other[2], rel_tol=1e-7)
        return len(one[0] & other[0]), same_size, len(one[1] & other[1])

    start = max(ours[0], theirs[0])
    best, offset = (0, False, 0), 0
    if start in ours and start in theirs:
        both = _traits(runs[0], start), _traits(runs[1], start)
        best = score(*both)
        if best[0] == len(both[0][0]) == len(both[1][0]) or best[1]:
            return 0
    for side, steps in enumerate((ours, theirs)):
        for step in steps:
            found = score(_traits(runs[side], step), firsts[1 - side])
            if found > best:
                best, offset = found, (step - theirs[0] if side == 0 else ours[0] - step)
    return offset
