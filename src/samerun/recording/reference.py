"""The rank of an earlier run that a live check or a replay follows."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from samerun.adapters.ranks import Job
from samerun.core.description import Setup
from samerun.core.errors import UsageError
from samerun.core.run import RunView, Step
from samerun.storage.opening import open_run


class Counterpart(RunView):
    """The same rank of the run at `path` or, where that is one process, that process."""

    def __init__(self, path: Path, job: Job) -> None:
        super().__init__(run := open_run(path.absolute()))
        if run.world_size not in (1, job.world_size):
            raise UsageError(
                f"{path} has {run.world_size} ranks and this job has "
                f"{job.world_size}, so it cannot be "
                "followed while running. Compare the runs afterwards, with samerun diff."
            )
        self.children = ()
        self._own = own = job.rank if run.world_size > 1 else 0
        self.world_size, self.steps = job.world_size, {job.rank: run.steps.get(own, [])}
        self.cut_short = {job.rank: run.cut_short[own]} if own in run.cut_short else {}

    def setup_of(self, rank: int) -> Setup:
        return self.run.setup_of(self._own)

    def read_step(self, rank: int, step: int) -> Step:
        contents = self.run.read_step(self._own, step)
        return replace(contents, entries=[structs.replace(e, rank=rank) for e in contents.entries])
