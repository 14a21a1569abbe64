"""A recording, from its start to its end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from samerun.adapters.contents import values_in
from samerun.adapters.nests import is_being_compiled, when_known
from samerun.adapters.ranks import Job, current_job
from samerun.adapters.registry import adapter_of, finish_pending, loaded_adapters
from samerun.core.description import ENVIRONMENT
from samerun.core.errors import CommandError, StateError, UsageError
from samerun.core.protocols import Site
from samerun.recording import active
from samerun.recording.children import claim_for_child
from samerun.recording.collector import Collector, Stopped
from samerun.recording.imports import after_import
from samerun.recording.nesting import adopt
from samerun.recording.options import DEFAULT_BUDGET, Level, Options, parse_options
from samerun.storage import layout
from samerun.storage.new_run import check_vacant, claim
from samerun.watchers.registry import frameworks, watcher_for, watcher_named

if TYPE_CHECKING:
    from samerun.comparison.result import Comparison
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
    depth: int | None = None,
    eager: bool = False,
    replay: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    per_rank: bool = True,
    dither: bool | int = False,
    ops: Iterable[str] | str | None = None,
    widen: bool = False,
    stop_after: int | None = None,
    flight_recorder: bool = False,
    exec: str | Sequence[str] | None = None,
    **tolerance: Any,
) -> Recording:
    """Return a recording into the folder `path`, to be used in a `with` block.

    Args:
        path: The folder for the run.
        overwrite: Replace a run that is already there. Nothing else is ever replaced.
        level: `full` keeps every tensor, `digest` only digests, and `auto` keeps tensors until
            `budget` bytes are spent.
        budget: How much tensor data `auto` keeps, as in `500MB`.
        steps: Keep these steps in full, whatever the budget, and the others as digests.
        include: Record only entries whose name matches one of these globs.
        exclude: Leave out entries whose name matches one of these globs.
        depth: Record only the calls of modules down to this depth. The root is 0, and `blocks.0`
            is 2. The weights of deeper modules are kept, under the module around them.
        eager: Run compiled code eagerly, so that its inner modules are seen.
        replay: Overwrite each module's inputs, outputs and gradients with this run's, once they
            have been recorded, so that a diff judges each module on its own error.
        against: Compare with this run while recording, and raise `Mismatch` at the first
            difference. `exact`, `rtol`, `atol`, `ignore`, `noise` and `rename` are then as in
            `compare`.
        per_rank: Where `RANK` and `WORLD_SIZE` are set, record this rank's part of the job's run.
            With False, the run is this process's alone.
        dither: Add one rounding of seeded noise at each module, to make a noise run for
            `compare`. A number from 1 up chooses another seed.
        ops: Record each operation inside the modules whose paths match these globs, with its line.
        widen: Run half-precision code in float32.
        stop_after: End the block once this many steps have run.
        flight_recorder: Keep digests and, where a NaN or an infinity that does harm is first
            born, that module call in full. `budget` then bounds the memory that this takes.
        exec: Run this command now and record its Python processes, in place of a `with` block.
        tolerance: What counts as a difference for `against`.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", 0.25)
        >>> len(samerun.load("runs/a").entries)
        1
    """
    options = parse_options(
        level=level, budget=budget, steps=steps, include=include, exclude=exclude, eager=eager,
        dither=dither, ops=ops, widen=widen, stop_after=stop_after, flight_recorder=flight_recorder,
        depth=depth,
    )  # fmt: skip
    if exec is not None and against is not None:
        raise UsageError(
            "exec does not go with against. Record the command, and then diff the runs"
        )
    if dither and (against is not None or replay is not None):
        raise UsageError("a dithered run only measures noise; it takes neither against nor replay")
    job = current_job() if per_rank and exec is None else Job()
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
    if exec is None:
        return Recording(Path(path), options, overwrite, live, script, job)
    from samerun.recording.commands import record_processes, why_empty
    from samerun.recording.processes import Command

    command, reference = Command.parse(exec), None if replay is None else Path(replay)
    ended = record_processes(command, Path(path), options, overwrite=overwrite, replay=reference)
    if (problem := why_empty(Path(path), ended)) or ended.status:
        raise CommandError(f"`{command}` {problem or ended}", status=ended.status)
    return _Finished(Path(path), options, overwrite, None, None)


def _deliver(site: Site, name: str, precision: str | None, leaf: object) -> None:
    """A traced function outlives the recording that traced it, and logs into the one now active."""
    if active.current is not None:
        active.current.sink.add("value", site, name, leaf, precision)


class Recording:
    """A run being recorded. `record` makes one.

    Attributes:
        path: The run's folder.
        comparison: With `against`, how the runs compare, once the recording has ended cleanly.

    Example:
        >>> import torch
        >>> with samerun.record("runs/a") as run:
        ...     _ = run.watch(torch.nn.ReLU())(torch.ones(2))
        >>> [entry.name for entry in samerun.load(run.path).entries]
        ['input.input', 'output']
    """

    def __init__(
        self,
        path: Path,
        options: Options,
        overwrite: bool,
        live: LiveCheck | None,
        replay: Replay | None,
        job: Job = Job(),
    ) -> None:
        self.path, self.sink = path.absolute(), Collector(path, options, live, replay)
        self.comparison: Comparison | None = None
        self.children = self.path
        """The folder that child processes record into."""
        self._outer: Recording | None = None
        """The recording of `samerun record`, which pauses while the script records for itself."""
        self._waiting = ExitStack()
        self.options, self._overwrite, self._live, self._job = options, overwrite, live, job
        self._replay = replay
        self.is_whole_program = False
        """Whether it was started from outside the program, which may record for itself too."""

    def __enter__(self) -> Self:
        check_vacant(self.path, self._overwrite, self._job)
        if active.current is not None and active.current.is_whole_program:
            self._take_over(active.current)
        elif active.current is not None and active.current.sink.open_later:
            active.current.sink.disown()  # a forked child that records for itself
        elif active.current is not None:
            raise StateError(f"{active.current.path} is being recorded; only one can be at a time")
        for adapter in loaded_adapters():
            adapter.start_recording()
        self.sink.open(home := claim(self.path, self._overwrite, self._job))
        self.children = home / layout.CHILDREN
        active.current = self
        if self.options.acts_on_torch:
            self._waiting.callback(
                after_import("torch", lambda: self.sink.watcher(watcher_named("torch")))
            )
        return self

    def _take_over(self, outer: Recording) -> None:
        """Record for `samerun record` too, with those of its options that change the run."""
        outer._waiting.close()
        outer.sink.pause()
        self._outer, own, asked = outer, self.options, outer.options
        self.options = replace(
            own, eager=own.eager or asked.eager, dither=own.dither or asked.dither,
            ops=(*own.ops, *asked.ops), widen=own.widen or asked.widen,
            stop_after=own.stop_after or asked.stop_after, compile_inside=asked.compile_inside,
        )  # fmt: skip
        self.sink = Collector(self.path, self.options, self._live, self._replay)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None = None
    ) -> bool:
        if not (self.sink.is_open or (self.sink.stops and active.current is self)):
            return False
        clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        finish_pending()
        active.current = None
        for adapter in loaded_adapters():
            adapter.stop_recording()
        self._waiting.close()
        self.sink.close(None if clean else f"it ended with {type(error).__name__}")
        outer, self._outer = self._outer, None
        if outer is not None:
            active.current = outer
            adopt(self.children.parent, outer.children)
            outer.watch_whole_program()
        if clean and self._live is not None:
            self.comparison = self._live.conclude()
        return isinstance(error, Stopped) and not (outer and outer.options.stop_after)

    def watch(self, model: M, name: str | None = None) -> M:
        """Record the inputs, outputs, weights and gradients of `model`'s modules; return it.

        `name` tells several models apart. The default is `model`, `model_1` and so on, or the
        class name for a model without parameters.
        """
        if not self.sink.is_open:
            raise StateError("watch() works only inside the recording's `with` block")
        if (kind := watcher_for(model)) is None:
            raise UsageError(
                "watch() takes a torch, Keras, Flax or Equinox model, or an ONNX Runtime "
                f"session, not a {type(model).__name__}"
            )
        self.sink.watcher(kind).watch(model, name)
        return model

    def describe(self, **objects: object) -> None:
        """Add objects to the run's setup, as they are now, under these names."""
        if not self.sink.is_open:
            raise StateError("describe() works only inside the recording's `with` block")
        if ENVIRONMENT in objects:
            raise UsageError(f"the name {ENVIRONMENT!r} is taken; choose another")
        for name, obj in objects.items():
            self.sink.setup.add(name, obj)

    def log(self, name: str, value: object) -> None:
        """Do what `samerun.log` does."""
        if is_being_compiled():
            from samerun.adapters.torch.compiling import between_graphs, forbids_graph_breaks

            if forbids_graph_breaks():
                self.sink.logged_in_graph = True  # repeated each time that the graph runs
            else:
                between_graphs(self.log, name, value)
            return
        try:
            if self.sink.automatic:  # a bare fork inside `with record(...)` logs nothing
                self.sink.begin()
            if not self.sink.is_open:
                return
            self.sink.setup.note_numerics()
            for leaf_name, leaf, facts in values_in(str(name), value):
                if self.sink.wants(leaf_name):
                    adapter, site = adapter_of(leaf), Site(facts=facts)
                    site = (
                        site.with_facts(independent=True) if adapter.is_independent(leaf) else site
                    )
                    precision = adapter.lowest_precision(leaf)
                    when_known(leaf, partial(_deliver, site, leaf_name, precision))
        except Exception as error:
            self.sink.fault(error)

    def step(self) -> None:
        """Do what `samerun.step` does."""
        self.sink.steps_itself = True
        finish_pending()
        self.sink.end_step(finished=True)

    @property
    def is_checked(self) -> bool:
        """Whether it is compared with another run as it goes."""
        return self._live is not None

    def resume(self, step: int, restored: set[int]) -> None:
        """Move to the step of a checkpoint, which has restored the objects with these ids."""
        self.sink.resume(step, restored)

    def watch_everything(self, framework: str = "torch") -> None:
        """Watch every model of a framework that has been imported, and end a step after each
        optimizer step."""
        if (self.sink.is_open or self.sink.open_later) and (
            kind := watcher_named(framework)
        ).finds_models:
            self.sink.automatic = True
            self.sink.watcher(kind).watch_everything()

    def watch_whole_program(self) -> None:
        """Record a program that knows nothing of this recording."""
        self.is_whole_program = True
        self._waiting.enter_context(watch_on_import(self))

    def leave_out_of_setup(self, *names: str) -> None:
        """Store nothing under these names of the environment, such as `git`."""
        self.sink.setup.left_out.update(names)

    def forked(self) -> None:
        """In a forked child: leave this folder to the parent, and record into one of its own."""
        watched = self.sink.watched()
        self._waiting.close()
        self.sink.disown()
        child = start_child(self.children, self.options)
        if self.sink.automatic:
            child.watch_whole_program()
        for kind, name, model in watched:
            child.sink.watcher(kind).watch(model, name)


def watch_on_import(recording: Recording) -> ExitStack:
    """Watch the models of each framework that the program imports. Closing the result stops
    waiting for the others."""
    waiting = ExitStack()
    for framework in frameworks():
        waiting.callback(after_import(framework, partial(recording.watch_everything, framework)))
    return waiting


class _Finished(Recording):
    """That of a command, which has already run. A `with` block adds nothing to it."""

    def __enter__(self) -> Self:
        return self


def start_child(folder: Path, options: Options, replay: Replay | None = None) -> Recording:
    """Make this process record into `folder`, from the moment that it has work to record."""
    child = active.current = Recording(folder, options, False, None, replay)
    child.children = folder
    child.sink.open_later = partial(claim_for_child, folder, partial(child.__exit__, None))
    return child
