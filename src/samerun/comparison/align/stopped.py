"""A run that `stop_after` ended, against one that went on."""

from dataclasses import replace

from msgspec import structs

from samerun.core.run import Run, RunView, Step


def over_common_steps(one: Run, other: Run) -> tuple[Run, Run]:
    """Leave out the steps that one run was stopped before. They are no difference."""
    stops = [run.coverage.stopped_at for run in (one, other) if run.coverage]
    stop = min(filter(None, stops), default=None)
    last = max(
        (s for run in (one, other) for steps in run.steps.values() for s in steps), default=0
    )
    if stop is None or last < stop or one.flat or other.flat:
        return one, other
    return _FirstSteps(one, stop), _FirstSteps(other, stop)


class _FirstSteps(RunView):
    def __init__(self, run: Run, stop: int) -> None:
        super().__init__(run)
        self.steps = {rank: [s for s in steps if s < stop] for rank, steps in run.steps.items()}
        if self.coverage is not None:
            gaps = (*self.coverage.gaps, f"Steps from {stop} on, where one run was stopped.")
            self.coverage = structs.replace(self.coverage, gaps=gaps)

    def read_step(self, rank: int, step: int) -> Step:
        contents = self.run.read_step(rank, step)
        return replace(contents, entries=[e for e in contents.entries if e.kind != "final_weight"])
