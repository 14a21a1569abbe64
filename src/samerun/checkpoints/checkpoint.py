"""Saving and restoring the objects that a run is made of."""

from __future__ import annotations

import operator
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

from samerun.adapters import objects
from samerun.adapters.randomness import GlobalRandomness
from samerun.adapters.ranks import Job, current_job
from samerun.checkpoints.encoding import Encoder
from samerun.checkpoints.restoring import MisfitError, Plan
from samerun.core.description import Setup, storable
from samerun.core.errors import FormatError, MissingError, UsageError, warn
from samerun.recording import active
from samerun.setup.changes import changes, is_progress
from samerun.setup.describe import describe_all
from samerun.setup.introspection import kind_of
from samerun.setup.traceable import is_traceable
from samerun.storage.checkpoints import folder as checkpoints
from samerun.storage.checkpoints.locks import locked
from samerun.storage.checkpoints.ranks import SetWriter, finished_sets, stranded_step, withdraw

RANDOM = "global_random"
_CHANGES_SHOWN = 8
_RANKS_VERIFIED = 8
"""Up to this many ranks check each other's files too, so that all fall back to the same step."""


class Checkpoint:
    """Saves the objects of a training run together, and restores them in place.

    The global random states of Python, NumPy and torch are always saved too, so that a resumed run
    can match an unbroken one bit for bit. Gradients are not, so save between optimizer steps.

    Args:
        path: The folder that holds the checkpoints.
        keep: How many of the latest checkpoints stay in it. Those of steps that this job has
            not reached yet stay too.
        background: Make `save` copy the state and return, while a thread writes it.
        per_rank: Under torchrun, srun or mpirun, each rank saves its own members, and a
            step counts once all have. Pass False if one rank saves for all, or each has a folder
            of its own.
        **members: The objects to save, by name: anything with `state_dict` and `load_state_dict`,
            Keras models, tensors, random generators, `traceable` objects, or containers of
            these. Put a plain number or string in a dict, so that it can change in place.

    Example:
        >>> progress = {"best_loss": 0.25}
        >>> checkpoint = samerun.Checkpoint("ckpt", progress=progress)
        >>> checkpoint.save(100)
        >>> progress["best_loss"] = 9.0
        >>> checkpoint.restore()
        100
        >>> progress
        {'best_loss': 0.25}
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        keep: int = 2,
        background: bool = False,
        per_rank: bool = True,
        **members: Any,
    ) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise UsageError(f"keep must be 1 or more, not {keep!r}")
        if not isinstance(per_rank, bool):  # a member that has this name
            members, per_rank = {"per_rank": per_rank, **members}, True
        if RANDOM in members:
            raise UsageError(f"the name {RANDOM} is taken; choose another")
        for name, member in members.items():
            if isinstance(member, int | float | str | bytes | None):
                raise UsageError(
                    f"{name} is a {type(member).__name__}, which cannot "
                    "change in place. Put it in a dict"
                )
        self.path, self._background = Path(path).absolute(), background
        self._job = current_job() if per_rank else Job()
        self._writer = SetWriter(self.path, self._job, keep)
        checkpoints.check_folder(self.path)
        # Last, since restoring the others may draw random numbers.
        self._members = {**members, RANDOM: GlobalRandomness()}
        self._setup = self._describe("model", "optimizer", "scheduler", "data")
        self._warned: set[str] = set()
        self._saving: Future[None] | None = None

    @property
    def steps(self) -> list[int]:
        """The steps that can be restored, the latest saved last."""
        self.wait()
        return list(dict.fromkeys(one.step for one in finished_sets(self.path)))[::-1]

    def save(self, step: int, *, background: bool | None = None) -> None:
        """Save the members, then drop all but the last `keep` checkpoints.

        Args:
            step: The next step to run, which `restore` will return.
            background: Copy the members, and return while they are written. The default is the
                constructor's.
        """
        if isinstance(step, bool) or not hasattr(step, "__index__") or operator.index(step) < 0:
            raise UsageError(f"step must be a whole number, zero or more, not {step!r}")
        self.wait()
        encoder = Encoder()
        members = {name: encoder.encode(member, name) for name, member in self._members.items()}
        for path in encoder.left_out:
            if path not in self._warned:
                self._warned.add(path)
                warn(
                    f"{path} is over 1 MB and is left out of the "
                    "checkpoint. Whitelist or blacklist it"
                )
        saved = checkpoints.Saved(
            members, [], self._setup, self._describe("optimizer"), encoder.shards
        )
        write = partial(self._writer.write, operator.index(step), saved)
        if not (self._background if background is None else background):
            write(encoder.tensors)
            return
        copies = [read().copy().view for read in encoder.tensors]
        pool = ThreadPoolExecutor(1)
        self._saving = pool.submit(write, copies)
        self._saving.add_done_callback(_warn_of_failure)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Wait until a background save is on disk, and raise its error if it had one."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def restore(self, step: int | None = None) -> int | None:
        """Load a checkpoint into the members. Return its step, or None if nothing was ever saved.

        If any member does not fit what was saved, this raises and changes nothing.

        Args:
            step: One of `steps`. The default is the latest saved that is not damaged.
        """
        self.wait()
        self._writer.await_others()
        if step is not None and step not in self.steps:
            raise MissingError(f"{self.path} has no step {step}; it has {self.steps}")
        if step is None and (stranded := stranded_step(self.path)) is not None:
            warn(
                f"step {stranded} in {self.path} does not count, as "
                "only one rank has ever saved there. "
                "If that is meant, pass per_rank=False."
            )
        if not self.steps:
            return None
        rewinding = step is not None
        with ExitStack() as locks:
            step, file = self._latest_intact(step, locks)
            drift = self._drift(file.saved)
            randomness = self._members[RANDOM].state_dict()
            try:
                plan = Plan(file, self._members)
                plan.carry_out()
            except MisfitError as error:
                self._members[RANDOM].load_state_dict(randomness)
                raise MisfitError(
                    f"step {step} in {self.path} was not restored: {error}"
                ) from error.__cause__
        if unused := [name for name in file.saved.members if name not in self._members]:
            drift.append(f"{', '.join(unused)}: saved, but not a member now")
        if drift:
            more = (
                [f"and {len(drift) - _CHANGES_SHOWN} more"] if len(drift) > _CHANGES_SHOWN else []
            )
            listed = "\n  ".join(drift[:_CHANGES_SHOWN] + more)
            warn(
                f"the setup has changed since step {step} was saved, and saved "
                f"state wins (saved -> now):\n  {listed}"
            )
        self._writer.restored(step)
        self._writer.gives_up(max(self.steps) if rewinding else step)
        if active.current is not None:
            active.current.resume(step, plan.restored)
        return step

    def _latest_intact(
        self, wanted: int | None, locks: ExitStack
    ) -> tuple[int, checkpoints.CheckpointFile]:
        damage: list[FormatError] = []
        for folder in (self.path, self.path / f"rank-{self._job.rank}"):
            locks.enter_context(locked(folder, writing=False))
        for one in finished_sets(self.path):
            if wanted in (None, step := one.step):
                own = one.paths.get(self._job.rank) or next(iter(one.paths.values()))
                few = len(one.paths) <= _RANKS_VERIFIED
                try:
                    for path in [*(p for p in one.paths.values() if few and p != own), own]:
                        (file := checkpoints.CheckpointFile(path)).verify()
                except FormatError as error:
                    if not few:
                        withdraw(own)
                        raise FormatError(
                            f"{error}. Step {step} no longer counts; start the job again."
                        ) from error
                    damage.append(error)
                    continue
                if len(one.paths) not in (1, self._job.world_size):
                    warn(
                        f"step {step} was saved by {len(one.paths)} ranks, and this job has "
                        f"{self._job.world_size}. It cannot go on bit for bit."
                    )
                if damage:
                    warn(
                        f"falling back to step {step}, as the latest "
                        f"checkpoint is damaged: {damage[0]}"
                    )
                return step, file
        raise damage[0] if damage else MissingError(f"{self.path} no longer has step {wanted}")

    def _describe(self, *kinds: str) -> Setup:
        """Describe the members that have a setup, as opposed to being nothing but state."""
        built = {
            name: member
            for name, member in self._members.items()
            if not objects.is_frame(cls := cast(Any, type(member)))
            and (kind_of(cls) in kinds or (len(kinds) > 1 and is_traceable(cls)))
        }
        described: Setup = storable(describe_all(built))
        return described

    def _drift(self, saved: checkpoints.Saved) -> list[str]:
        now = self._describe("model", "optimizer", "scheduler", "data")
        found = [
            c
            for c in changes(saved.setup, now)
            if c.path.partition(".")[0] in {*saved.setup.roots} & {*now.roots}
        ]
        # A rate that training has moved is no change, nor is one that a scheduler sets.
        moved = {change.path for change in changes(saved.optimizers, now)}
        rescheduled = any(change.path.endswith("initial_lr") for change in found)
        scheduled = {table.id for table in now.tables if "initial_lr" in str(table.arguments)}
        lines = []
        for change in found:
            root, last = change.path.partition(".")[0], change.path.rpartition(".")[2]
            if last == "lr" and root in scheduled and not rescheduled:
                continue
            if (
                (last == "lr" or not is_progress(change.path))
                and last != "training"
                and (root not in saved.optimizers.roots or change.path in moved)
            ):
                lines.append(
                    f"{change.path}: {change.reference!r:.200} -> {change.candidate!r:.200}"
                )
        return lines


def _warn_of_failure(saving: Future[None]) -> None:
    if (error := saving.exception()) is not None:
        warn(f"a checkpoint could not be saved in the background: {error}")
