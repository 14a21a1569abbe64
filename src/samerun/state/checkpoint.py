"""Saving and restoring the objects that a run is made of."""

from __future__ import annotations

import operator
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

from samerun.errors import FormatError, MissingError, UsageError, warn
from samerun.frameworks import objects
from samerun.frameworks.randomness import GlobalRandomness
from samerun.recording import active
from samerun.setup.changes import changes, is_progress
from samerun.setup.describe import describe_all
from samerun.setup.introspection import kind_of
from samerun.setup.traceable import is_traceable
from samerun.state.encoding import Encoder
from samerun.state.restoring import MisfitError, Plan
from samerun.store import checkpoints
from samerun.store.description import Setup, storable

RANDOM = "global_random"
_CHANGES_SHOWN = 8


class Checkpoint:
    """Named objects that are saved together, and restored in place.

    The global random states of Python, NumPy and torch are always among them. The last `keep`
    checkpoints stay in the folder `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        keep: int = 2,
        background: bool = False,
        **members: Any,
    ) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise UsageError(f"keep must be 1 or more, not {keep!r}")
        if RANDOM in members:
            raise UsageError(f"the name {RANDOM} is taken; choose another")
        for name, member in members.items():
            if isinstance(member, int | float | str | bytes | None):
                raise UsageError(
                    f"{name} is a {type(member).__name__}, which cannot "
                    "change in place. Put it in a dict"
                )
        self.path, self._keep, self._background = Path(path).absolute(), keep, background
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
        saves = checkpoints.list_saves(self.path) if checkpoints.check_folder(self.path) else []
        return [step for step, _ in reversed(saves)]

    def save(self, step: int, *, background: bool | None = None) -> None:
        """Save the members, with `step` as the next step to run.

        With `background`, they are copied and this returns while they are written.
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
        saved = checkpoints.Saved(members, [], self._setup, self._describe("optimizer"))
        write = partial(
            checkpoints.write_checkpoint, self.path, operator.index(step), saved, keep=self._keep
        )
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
        """Restore the latest checkpoint, or that of `step`. Return its step; None if there is none.

        A restore that cannot be whole raises and changes nothing.
        """
        if step is not None and step not in self.steps:
            raise MissingError(f"{self.path} has no step {step}; it has {self.steps}")
        if not self.steps:
            return None
        with checkpoints.locked(self.path, writing=False):
            step, file = self._latest_intact(step)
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
        if active.current is not None:
            active.current.resume(step, plan.restored)
        return step

    def _latest_intact(self, wanted: int | None) -> tuple[int, checkpoints.CheckpointFile]:
        damage: list[FormatError] = []
        for step, path in checkpoints.list_saves(self.path):
            if wanted in (None, step):
                try:
                    file = checkpoints.CheckpointFile(path)
                    file.verify()
                except FormatError as error:
                    damage.append(error)
                    continue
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
