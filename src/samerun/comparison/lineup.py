"""Which step of which rank is compared with which."""

from collections import defaultdict
from typing import Any, NamedTuple

from samerun.comparison.aligning import align_runs
from samerun.store.run import Run, Step


class Match(NamedTuple):
    """What the two runs hold for one rank in one step."""

    rank: int
    reference: Step
    candidate: Step


class Lineup:
    """Two runs side by side. Steps pair by number, and so do ranks."""

    def __init__(self, reference: Run, candidate: Run) -> None:
        self.runs = align_runs(reference, candidate)
        self.rename: dict[str, Any] = {}
        start = max(run.start for run in self.runs)
        ranks: dict[int, set[int]] = defaultdict(set)
        for run in self.runs:
            for rank, steps in run.steps.items():
                for step in steps:
                    ranks[step].add(rank)
        self.steps = {step: sorted(ranks[step]) for step in sorted(ranks) if step >= start}
        """The ranks that either run has in each step."""

    def read(self, step: int) -> list[Match]:
        """Read one of `steps`."""
        return [
            Match(rank, *(read_step(run, rank, step) for run in self.runs))
            for rank in self.steps[step]
        ]


def read_step(run: Run, rank: int, step: int) -> Step:
    """Read a step. One that the rank lacks is empty, and unfinished if the run was cut short."""
    return run.read_step(rank, step) if run.has_step(rank, step) else Step(finished=run.complete)
