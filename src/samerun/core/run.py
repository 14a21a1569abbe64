"""A run: anything that can be read one step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from samerun.core.description import Setup
from samerun.core.entry import TRAINING_KINDS, Coverage, Entry, Unobserved
from samerun.core.operation import Operation

_FACTS = (
    "path", "steps", "cut_short", "never_called", "replayed", "start", "command", "flat",
    "nameless", "world_size", "sharded", "coverage", "children", "holds_weights",
)  # fmt: skip


@dataclass(frozen=True)
class Step:
    """One rank's entries in one step, in execution order."""

    entries: list[Entry] = field(default_factory=list)
    unobserved: list[Unobserved] = field(default_factory=list)
    finished: bool = True
    whole: bool = True
    """False where these are only a stretch of the step's entries."""


class Run(ABC):
    """Something that can be listed and compared.

    Attributes:
        path: Its folder or file.
        steps: Each rank's step numbers, in order.
        entries: Every entry, by step, rank and position.
        setup: What the run built, and its environment.
        operations: What ran inside the modules that `ops` chose.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", 0.25)
        >>> run = samerun.load("runs/a")
        >>> run.steps, run.complete
        ({0: [0]}, True)
    """

    path: Path
    steps: dict[int, list[int]]
    """Each rank's step numbers, in order."""
    cut_short: dict[int, str]
    """Why a rank did not finish, for each rank that did not."""
    never_called: tuple[str, ...] = ()
    """Watched models that no step saw."""
    replayed = False
    """Whether its module boundaries were overwritten with another run's."""
    start = 0
    """The step at which the run was resumed from a checkpoint."""
    command: tuple[str, ...] = ()
    """The script and arguments that `samerun record` ran."""
    flat = False
    """Whether it is only named values, as a file is, with no steps or kinds."""
    nameless = False
    world_size = 1
    """How many ranks the job had, whether or not each left data."""
    sharded = False
    """Whether some of its entries are parts of DTensors."""
    coverage: Coverage | None = None
    """What the recording left out. None for a file, and for a run from an early release."""
    children: tuple[int, ...] = ()
    """The ranks, beyond `world_size`, under which child processes are listed."""
    holds_weights = False
    """Whether it is a checkpoint, whose tensors no arithmetic has touched."""
    later_steps = 0
    """Where this is the first step of a run that is compared with a file: how many follow."""

    @abstractmethod
    def read_step(self, rank: int, step: int) -> Step:
        """Read one of the steps in `steps`."""

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        """Yield the step whole or, if that would take too much memory, a stretch at a time."""
        yield self.read_step(rank, step)

    def read_operations(self, rank: int, step: int) -> list[Operation]:
        """Read the operations of one step, in order. Only a run recorded with `ops` has any."""
        return []

    @cached_property
    def operations(self) -> list[Operation]:
        """Every operation, by step, rank and number."""
        places = sorted((step, rank) for rank, steps in self.steps.items() for step in steps)
        return [found for step, rank in places for found in self.read_operations(rank, step)]

    def has_step(self, rank: int, step: int) -> bool:
        """Whether `read_step` can read this step."""
        steps = self.steps.get(rank, [])
        at = bisect_left(steps, step)
        return steps[at : at + 1] == [step]

    @property
    def setup(self) -> Setup:
        """What the run built, and its environment. Of several ranks, the lowest one's."""
        return self.setup_of(min(self.steps, default=0))

    def setup_of(self, rank: int) -> Setup:
        """Return what one rank built."""
        return Setup()

    @property
    def complete(self) -> bool:
        """False if the run was killed, failed, or is still being written."""
        return not self.cut_short

    @property
    def why_cut_short(self) -> str | None:
        """The first few reasons in `cut_short`: a rank that dies makes the others fail too."""
        reasons = list(dict.fromkeys(self.cut_short.values()))
        if not reasons or self.world_size == 1:
            return next(iter(reasons), None)
        return "; ".join(map(self._with_ranks, reasons[:3]))

    def _with_ranks(self, reason: str) -> str:
        ranks = [str(rank) for rank, own in self.cut_short.items() if own == reason]
        listed = ", ".join(ranks[:5] + ["..."] * (len(ranks) > 5))
        return f"{reason} (rank{'s' * (len(ranks) > 1)} {listed} of {self.world_size})"

    def iter_steps(self, training: bool = False) -> Iterator[tuple[int, int, Step]]:
        """Yield `(step, rank, contents)` in order, holding one step in memory at a time. With
        `training`, the entries are those of `Run.training`."""
        for step, rank in sorted((s, rank) for rank, steps in self.steps.items() for s in steps):
            contents = self.read_step(rank, step)
            chosen = [e for e in contents.entries if (e.kind in TRAINING_KINDS) == training]
            yield step, rank, replace(contents, entries=chosen)

    @cached_property
    def entries(self) -> list[Entry]:
        """Every entry, by step, rank and position."""
        return [entry for _, _, step in self.iter_steps() for entry in step.entries]

    @cached_property
    def training(self) -> list[Entry]:
        """What the run did around its module calls: losses, optimizer steps, and weights that
        changed in other ways. docs/recording.md lists the kinds."""
        return [e for _, _, step in self.iter_steps(training=True) for e in step.entries]

    @cached_property
    def losses(self) -> list[tuple[int, float]]:
        """The step and value of each loss that the lowest rank called `backward` on, without a
        GradScaler's scale."""
        found = []
        for number, rank, step in self.iter_steps(training=True):
            scale = 1.0
            for entry in step.entries if rank == min(self.steps) else ():
                if entry.kind in ("loss", "loss_scale") and entry.dtype and entry.full:
                    value = float(entry.source.view(entry).real.reshape(-1)[0])
                    if entry.kind == "loss":
                        found.append((number, value / scale))
                    else:
                        scale = value or 1.0
        return found

    @cached_property
    def unobserved(self) -> list[Unobserved]:
        """The modules and arguments that some step did not see."""
        found = (item for _, _, step in self.iter_steps() for item in step.unobserved)
        return list(dict.fromkeys(i for i in found if i.reason not in ("none", "inner_gradient")))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, complete={self.complete})"


class RunView(Run):
    """Another run, with its facts, for a subclass to show in another way."""

    def __init__(self, run: Run) -> None:
        self.run = run
        for name in _FACTS:
            setattr(self, name, getattr(run, name))

    def setup_of(self, rank: int) -> Setup:
        return self.run.setup_of(rank)

    def read_operations(self, rank: int, step: int) -> list[Operation]:
        return self.run.read_operations(rank, step)
