"""Reading a run once, step by step, through every check."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from samerun.core.errors import UsageError
from samerun.core.run import Run
from samerun.core.text import count
from samerun.storage.opening import is_recorded
from samerun.symptoms.episodes import nonfinite_symptoms
from samerun.symptoms.history import HistoryBuilder
from samerun.symptoms.learning import Learning
from samerun.symptoms.lines import with_lines
from samerun.symptoms.lost_updates import LostUpdates
from samerun.symptoms.nonfinite import NonFinite
from samerun.symptoms.result import KINDS, PHASES, Health, History, Symptom
from samerun.symptoms.spikes import Spikes
from samerun.symptoms.steps import SortedStep
from samerun.symptoms.thresholds import THRESHOLDS

_WEIGHT_CHECKS = ("not_optimized", "lost_update", "no_gradient")


class _Rank:
    """The checks of one rank. Each keeps a few numbers for each tensor, and no steps."""

    def __init__(self, run: Run) -> None:
        coverage = run.coverage
        self.nonfinite = NonFinite(
            filtered=bool(coverage and (coverage.include or coverage.exclude)),
            early=coverage is None,
        )
        self.learning, self.updates, self.spikes = Learning(), LostUpdates(), Spikes()
        self.has_model = self.has_backward = False
        self.compiled: set[str] = set()
        self.gaps: set[tuple[str | None, str]] = set()

    def read(self, step: SortedStep) -> None:
        self.has_model = self.has_model or any(entry.model for entry in step.entries)
        self.has_backward |= step.has_backward
        self.gaps.update((e.model, e.name) for e in step.entries if e.gap is not None)
        if not self.nonfinite.read(step):
            for check in (self.learning, self.updates, self.spikes):
                check.read(step)


def examine(
    run: Run,
    progress: Callable[[float], None] | None = None,
    *,
    last_step: int | None = None,
    with_history: bool = True,
) -> Health:
    """Return the symptoms of a run, up to and including `last_step`."""
    if not is_recorded(run.path):
        raise UsageError(f"{run.path} is not a recorded run. Make one with samerun record")
    if run.replayed:
        raise UsageError(f"{run.path} is a replay, so its values are another run's; check that one")
    steps = {
        rank: [number for number in numbers if last_step is None or number <= last_step]
        for rank, numbers in run.steps.items()
    }
    ranks, history = {rank: _Rank(run) for rank in steps}, History()
    done, total = 0, sum(map(len, steps.values()))
    for rank, checks in ranks.items():
        wanted = with_history and not history.gradient_norms
        builder = HistoryBuilder(rank, steps[rank]) if wanted else None
        for number in steps[rank]:
            for stretch in run.read_stretches(rank, number):
                checks.read(step := SortedStep(rank, number, stretch.entries, stretch.whole))
                checks.compiled.update(
                    u.model
                    for u in stretch.unobserved
                    if u.reason == "compiled" and not (run.coverage and run.coverage.left_out(u))
                )
                if builder is not None:
                    builder.read(step)
            done += 1
            if progress is not None:
                progress(done / total)
        if builder is not None and ((own := builder.finish()).gradient_norms or not history.steps):
            history = own
    found = list(nonfinite_symptoms(run, {n: r.nonfinite.finish() for n, r in ranks.items()}))
    for checks in ranks.values():
        found += checks.spikes.finish()
        if run.coverage is not None:
            found += _by_module([*checks.learning.finish(), *checks.updates.finish()])
    if run.coverage is not None and run.coverage.ops:
        found = list(with_lines(run, in_order(found)))
    reasons = _not_checked(run, list(ranks.values()))
    return Health(
        symptoms=in_order(_across_ranks(found)),
        checked=tuple(kind for kind in KINDS if kind not in reasons),
        not_checked={kind: reasons[kind] for kind in KINDS if kind in reasons},
        not_covered=list(_not_covered(run, list(ranks.values()))),
        run=str(run.path),
        command=run.command,
        rerun=_rerun(run),
        steps=len({number for numbers in steps.values() for number in numbers}),
        world_size=run.world_size,
        children=run.children,
        skipped_steps=max((r.nonfinite.skipped_steps for r in ranks.values()), default=0),
        cut_short=run.why_cut_short,
        history=history,
    )


def _rerun(run: Run) -> str | None:
    """Return the command that made a run. That of a job is known only with its launcher."""
    if run.command[:1] == ("--exec",):
        return run.command[-1]
    return shlex.join(["python", *run.command]) if run.command and run.world_size == 1 else None


def in_order(symptoms: Iterable[Symptom]) -> tuple[Symptom, ...]:
    """Put faults first, and then follow the order of the run."""
    return tuple(
        sorted(
            symptoms,
            key=lambda s: (
                s.severity != "fault",
                s.step,
                PHASES.index(s.phase),
                s.position,
                s.rank,
            ),
        )
    )


def _by_module(symptoms: list[Symptom]) -> list[Symptom]:
    """Join the symptoms of a module's weights. The worst speaks for the others."""
    joined: dict[object, Symptom] = {}
    for symptom in in_order(symptoms):
        known = joined.setdefault(key := (symptom.kind, symptom.model, symptom.module), symptom)
        if known is not symptom and known.reason == symptom.reason:
            joined[key] = replace(known, names=tuple(sorted(known.names + symptom.names)))
    return list(joined.values())


def _across_ranks(symptoms: list[Symptom]) -> list[Symptom]:
    """Join what several ranks show in the same place and step."""
    joined: dict[object, Symptom] = {}
    for s in symptoms:
        known = joined.setdefault(
            key := (s.kind, s.severity, s.model, s.module, s.phase, s.step), s
        )
        if s.rank not in known.ranks:
            joined[key] = replace(known, ranks=(*known.ranks, s.rank))
    return list(joined.values())


def _not_checked(run: Run, ranks: list[_Rank]) -> dict[str, str]:
    """Say why each check that no rank allows could not be made. The first reason stands."""
    rules = [
        (not any(run.steps.values()), KINDS, "the run has no finished step"),
        (not any(r.nonfinite.saw_floats for r in ranks), KINDS, "the run holds no floats"),
        (not any(r.has_model for r in ranks), KINDS[1:], "the run has no watched model"),
        (
            run.coverage is None,
            _WEIGHT_CHECKS,
            "the run is from an early release, which did not record optimizers; record it again",
        ),
        (not any(r.has_backward for r in ranks), _WEIGHT_CHECKS, "no backward pass was recorded"),
        (
            not any(r.learning.backward_steps for r in ranks),
            _WEIGHT_CHECKS,
            "no backward pass came out finite",
        ),
        (
            not any(r.learning.optimizer_steps for r in ranks),
            _WEIGHT_CHECKS[:2],
            "no optimizer's step was recorded",
        ),
        (
            not any(r.learning.has_trainable for r in ranks),
            ("no_gradient",),
            "no weight is recorded as trainable",
        ),
        (
            not any(r.spikes.had_history for r in ranks),
            ("spike",),
            f"it takes more than {THRESHOLDS.history} finite steps",
        ),
    ]
    return {kind: why for applies, kinds, why in reversed(rules) if applies for kind in kinds}


def _not_covered(run: Run, ranks: list[_Rank]) -> Iterator[str]:
    if coverage := run.coverage:
        if coverage.include:
            yield f"Entries other than {', '.join(coverage.include)} were not recorded."
        if coverage.exclude:
            yield f"The entries {', '.join(coverage.exclude)} were not recorded."
        if coverage.dither is not None:
            yield "The run is dithered: samerun added one rounding of noise at each module."
        yield from coverage.unseen_training
        yield from coverage.gaps
    for model in sorted({model for rank in ranks for model in rank.compiled}):
        yield f"The modules inside the compiled {model} were not seen (record --eager sees them)."
    if gaps := sorted({name for rank in ranks for _, name in rank.gaps}):
        yield f"{count(len(gaps), 'value')} could not be captured, such as {gaps[0]}."
