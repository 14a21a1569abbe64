"""What a verdict says nothing about, as sentences."""

import shlex
from collections.abc import Iterator

from samerun.comparison.result import Comparison
from samerun.core.entry import Coverage
from samerun.core.run import Run
from samerun.core.text import count, plain

UNOBSERVED = {
    "compiled": "inside compiled code (--eager looks inside)",
    "not_called": "never called",
    "outside": "called but not part of the model",
    "not_data": "not data",
    "none": "None in one run",
}


def not_covered(comparison: Comparison, runs: dict[str, Run], watched: bool) -> Iterator[str]:
    """Yield what the recordings or the options left out. `watched` says if a model took part."""
    yield from _of_recordings(runs, watched)
    if comparison.alignment and comparison.verdict == "different":
        yield from comparison.alignment.doubts
    with_ops = [side for side, run in runs.items() if run.coverage and run.coverage.ops]
    if len(with_ops) == 1 < len(runs) and comparison.first_inexact:
        yield f"Only the {with_ops[0]} was recorded with --ops, which can change the last bits."
    if comparison.ignore:
        yield f"Ignored: {plain(shlex.join(comparison.ignore))}"
    if comparison.later_steps:
        later = count(comparison.later_steps, "later step")
        yield f"A file pairs with a run's first step: {later} left out."
    if comparison.start:
        yield f"Compared from step {comparison.start}, where a run was resumed."
    if comparison.across_ranks:
        yield "Across ranks, only weights are compared, and no buffers."
    if comparison.gathered and any(run.children for run in runs.values()):
        yield "Child processes, which --gather leaves out."
    if comparison.verdict != "different" and any(f.estimated for f in comparison.findings):
        yield "Some errors are estimated from digests, which can miss a few wrong elements."
    for reason, text in UNOBSERVED.items():
        if items := [item for item in comparison.unobserved if item.reason == reason]:
            sides = {item.run for item in items}
            where = f" in the {items[0].run}" if len(sides) == 1 and "both" not in sides else ""
            more = f" and {len(items) - 1:,} more" if len(items) > 1 else ""
            yield f"Unobserved{where}, {text}: {plain(items[0].name or items[0].model, 60)}{more}."


def left_out_of(coverage: Coverage) -> Iterator[str]:
    """Yield what one recording left out."""
    yield from (*coverage.unseen_training, *coverage.gaps)
    if coverage.include:
        yield f"Only these entries were recorded: {shlex.join(coverage.include)}"
    if coverage.exclude:
        yield f"These entries were not recorded: {shlex.join(coverage.exclude)}"


def _of_recordings(runs: dict[str, Run], watched: bool) -> Iterator[str]:
    sentences: dict[str, list[str]] = {}
    for side, run in runs.items():
        coverage, own = run.coverage, list[str]()
        if coverage is not None:
            own += left_out_of(coverage)
        elif not run.flat and (watched or any(other.children for other in runs.values())):
            own.append(
                "An earlier samerun recorded no losses, optimizer steps, last update, direct calls "
                "of methods, tensors inside objects or child processes."
            )
        for sentence in own:
            sentences.setdefault(plain(sentence, 400), []).append(side)
    for sentence, sides in sentences.items():
        yield sentence if len(sides) == len(runs) else f"In the {sides[0]}: {sentence}"
