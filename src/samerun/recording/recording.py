"""A recording, from its start to its end."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from samerun.errors import StateError, UsageError
from samerun.frameworks import tracing
from samerun.frameworks.keras import KerasWatcher
from samerun.frameworks.objects import ancestry
from samerun.frameworks.ranks import Job, current_job
from samerun.frameworks.values import is_being_compiled, leaves, loaded_type
from samerun.recording import active
from samerun.recording.background import Background
from samerun.recording.collector import LOGGED, Collector
from samerun.recording.inventory import Inventory
from samerun.recording.leaves import logged_precision
from samerun.recording.options import DEFAULT_BUDGET, Level, Options, parse_size, parse_steps
from samerun.store import layout
from samerun.store.claiming import check_vacant, claim
from samerun.store.description import ENVIRONMENT
from samerun.store.globs import Globs

if TYPE_CHECKING:
    from samerun.comparison.result import Comparison
    from samerun.frameworks.torch.watcher import Watcher
    from samerun.recording.live import LiveCheck
    from samerun.recording.replay import Replay

M = TypeVar("M")


def record(
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    level: Level = "auto",
    budget: int | str = DEFAULT_BUDGET,
    steps: Iterable[int] | int | str | None = None,
    include: Iterable[str] | str | None = None,
    exclude: Iterable[str] | str | None = None,
    eager: bool = False,
    replay: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    per_rank: bool = True,
    **tolerance: Any,
) -> Recording:
    """Return a recording into the folder `path`, to be used in a `with` block.

    Args:
        overwrite: Replace a run that is already there. Nothing else is ever replaced.
        level: `full` keeps every tensor, `digest` only digests, and `auto` keeps tensors until
            `budget` bytes are spent.
        steps: Keep these steps in full, whatever the budget, and the others as digests.
        include: Record only entries whose name matches one of these globs.
        exclude: Leave out entries whose name matches one of these globs.
        eager: Run compiled code eagerly, so that its inner modules are seen.
        replay: Overwrite each module's inputs, outputs and gradients with this run's, once they
            have been recorded, so that a diff judges each module on its own error.
        against: Compare with this run while recording, and raise `Mismatch` at the first
            difference. `exact`, `rtol`, `atol` and `ignore` then mean what they do in `compare`.
        per_rank: Where `RANK` and `WORLD_SIZE` are set, record this rank's part of the job's run.
            With False, the run is this process's alone.
    """
    options = Options(level, parse_size(budget), parse_steps(steps), Globs(include), Globs(exclude))
    job = current_job() if per_rank else Job()
    check_vacant(Path(path), overwrite, job)
    live = None
    if against is not None:
        from samerun.recording.live import LiveCheck

        live = LiveCheck(Path(against), Path(path), job, **tolerance)
    elif tolerance:
        raise UsageError(f"record takes no {', '.join(tolerance)}; tolerances go with against")
    script = None
    if replay is not None:
        from samerun.recording.replay import Replay

        script = Replay(Path(replay), Path(path), job)
    return Recording(Path(path), options, overwrite, eager, live, script, job)


def _deliver(name: str, precision: str | None, leaf: object) -> None:
    """A traced function outlives the recording that traced it, and logs into the one now active."""
    if active.current is not None:
        active.current.add("value", LOGGED, name, leaf, precision)


class Recording(Collector):
    """A run being recorded. `record` makes one."""

    def __init__(
        self,
        path: Path,
        options: Options,
        overwrite: bool,
        eager: bool,
        live: LiveCheck | None,
        replay: Replay | None,
        job: Job = Job(),
    ) -> None:
        super().__init__(path, options, live, replay)
        self.comparison: Comparison | None = None
        """With `against`, how the runs compare, once the recording has ended cleanly."""
        self.command: list[str] = []
        """The script and its arguments, under `samerun record`."""
        self._overwrite, self._eager, self._job = overwrite, eager, job

    def __enter__(self) -> Self:
        if active.current is not None:
            raise StateError(f"{active.current.path} is being recorded; only one can be at a time")
        self._step = 0
        tracing.retrace()
        home = claim(self.path, self._overwrite, self._job)
        self._background = Background(home, self._options.budget)
        self._inventory = Inventory(self.path)
        if self._replay is not None:
            self._replay.step = lambda: self._step
            self._background.write_note(layout.REPLAY, True)
        active.current = self
        if self._eager and "torch" in sys.modules:
            self._torch_watcher()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._background is None:
            return
        clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        tracing.finish_pending()
        active.current = None
        models = self._watcher.roster.models() if self._watcher else []
        never_called = [model.name for model in models if not model.ever_called]
        never_called += (
            [n for n in self._keras.models if n not in self._keras.called] if self._keras else []
        )
        try:
            for model in models:
                if not model.ever_called and (root := model.root()) is not None:
                    self._inventory.add_model(model.name, root, None)
            if self._used or self._logged_in_graph:
                self._end_step(finished=clean, checked=False)
            self._write_setup()
        finally:
            self._inventory.close()
            with self._lock:
                background, self._background = self._background, None
            self._stop_watching()
            background.close(
                None if clean else f"it ended with {type(error).__name__}",
                never_called,
                self.command,
            )
        if clean and self._live is not None:
            self.comparison = self._live.conclude()

    def watch(self, model: M, name: str | None = None) -> M:
        """Record the inputs, outputs, weights and gradients of `model`'s modules; return it.

        `name` tells several models apart. The default is `model`, `model_1` and so on, or the
        class name for a model without parameters.
        """
        if self._background is None:
            raise StateError("watch() works only inside the recording's `with` block")
        if "keras.Layer" in ancestry(type(model)):
            if self._replay is not None:
                raise UsageError("a replay overwrites the boundaries of torch models only")
            self._keras = self._keras or KerasWatcher(self)
            known = next((n for n, other in self._keras.models.items() if other is model), None)
            count = len(self._keras.models)
            if name in self._keras.models and name != known:
                raise UsageError(f"another watched model is already named {name!r}")
            self._keras.watch(model, known or name or (f"model_{count}" if count else "model"))
        elif isinstance(model, loaded_type("torch.nn", "Module")):
            watched = self._torch_watcher().roster.watch(model, name)
            if self._replay is not None:
                self._replay.check_weights(watched.name, watched.weight_shapes())
        else:
            raise UsageError(f"watch() takes a torch or Keras model, not a {type(model).__name__}")
        return model

    def describe(self, **objects: object) -> None:
        """Add objects to the run's setup, as they are now, under these names."""
        if self._background is None:
            raise StateError("describe() works only inside the recording's `with` block")
        if ENVIRONMENT in objects:
            raise UsageError(f"the name {ENVIRONMENT!r} is taken; choose another")
        for name, obj in objects.items():
            self._inventory.add(name, obj)

    def log(self, name: str, value: object) -> None:
        """Do what `samerun.log` does."""
        if is_being_compiled():
            from samerun.frameworks.torch.compiling import between_graphs, forbids_graph_breaks

            if forbids_graph_breaks():
                self._logged_in_graph = True  # the compiler repeats this each time the graph runs
            else:
                between_graphs(self.log, name, value)
            return
        in_step = self._watcher.precision if self._watcher else None
        try:
            self._inventory.note_numerics()
            for leaf_name, leaf in leaves(str(name), value):
                if self.wants(leaf_name):
                    precision = logged_precision(leaf, in_step)
                    tracing.when_known(leaf, partial(_deliver, leaf_name, precision))
        except Exception as error:
            self.fault(error)

    def step(self) -> None:
        """Do what `samerun.step` does."""
        self._steps_itself = True
        tracing.finish_pending()
        self._end_step(finished=True)

    @property
    def is_checked(self) -> bool:
        """Whether it is compared with another run as it goes."""
        return self._live is not None

    def resume(self, step: int, restored: set[int]) -> None:
        """Move to the step of a checkpoint, which has restored the objects with these ids."""
        if self._used:
            self._end_step(finished=True, checked=False)
        with self._lock:
            if self._background is not None and step > self._step:
                self._background.write_note(layout.RESUME, step)
            if step > self._step:
                self._inventory.restored = (self._inventory.restored or set()) | restored
            self._step = step

    def watch_everything(self) -> None:
        """Adopt each outermost module, and end steps after optimizers. Needs torch imported."""
        self._automatic = True
        if self._background is not None:
            self._torch_watcher()

    def leave_out_of_setup(self, *names: str) -> None:
        """Store nothing under these names of the environment, such as `git`."""
        self._inventory.left_out.update(names)

    def disown(self) -> None:
        """In a forked child: leave the folder to the parent. Takes no lock, as one may be held."""
        self._background, self._lock = None, threading.RLock()
        self._inventory.close()
        if self._watcher is not None:
            self._watcher.disown()
            self._watcher = None

    def _torch_watcher(self) -> Watcher:
        if self._watcher is None:
            from samerun.frameworks.torch.replaying import ReplayWatcher
            from samerun.frameworks.torch.watcher import Watcher

            if self._replay is None:
                self._watcher = Watcher(self, eager=self._eager)
            else:
                self._watcher = ReplayWatcher(self, self._replay, eager=self._eager)
        self._watcher.roster.automatic = self._automatic
        return self._watcher

    def _stop_watching(self) -> None:
        for watcher in self._watchers():
            watcher.close()
        self._watcher = self._keras = None
