"""Turning what the watchers see into numbered entries and steps."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from samerun.adapters.nests import Gap
from samerun.adapters.ranks import current_job
from samerun.adapters.registry import adapter_of
from samerun.core.entry import HOLE, Entry, Kind, Unobserved
from samerun.core.errors import warn
from samerun.core.operation import Operation
from samerun.core.protocols import Site, Watcher, WatchOptions
from samerun.core.text import count
from samerun.recording.background import Background
from samerun.recording.depth import DepthLimit
from samerun.recording.masking import masked
from samerun.recording.numbering import Numbering
from samerun.recording.operation_log import OperationLog
from samerun.recording.options import Options
from samerun.recording.setup_log import SetupLog
from samerun.setup.secrets import mask_text
from samerun.storage import layout
from samerun.storage.capture import capture, own_part, storable

if TYPE_CHECKING:
    from samerun.recording.live import LiveCheck
    from samerun.recording.replay import Replay

LOGGED = Site()
_MOST_SENTENCES = 50
_DRAFT_SECONDS = 1.0
_STOPS_IGNORED = 3


class Stopped(SystemExit):
    """Ends a program, or a `with record(...)` block, that has run the steps of `stop_after`."""


class Collector:
    """The `Sink` of a recording, with its watchers. It drops what comes while it is not open."""

    setup: SetupLog

    def __init__(
        self, path: Path, options: Options, live: LiveCheck | None, replay: Replay | None
    ) -> None:
        self.path = path.absolute()
        self._options, self._live, self._replay = options, live, replay
        self.wants = options.wants
        self._depth = None if options.depth is None else DepthLimit(options.depth)
        self._lock = threading.RLock()
        self._background: Background | None = None
        self._watchers: dict[type[Watcher], Watcher] = {}
        self.model_names: set[str] = set()
        self.automatic = self.steps_itself = self._step_due = self._faulted = False
        self._used = self.logged_in_graph = False
        self._step = self._setup_step = 0
        self._last_step: tuple[int, Numbering] | None = None
        self._coverage = options.coverage()
        self.command: list[str] = []
        """The script and its arguments, under `samerun record`."""
        self.stops = 0
        """How often `Stopped` has been raised."""
        self._steps_run = self._root_calls = 0
        self._drafts_end = threading.Event()
        self.open_later: Callable[[], Path | None] | None = None
        """In a child process: gives the folder once there is work, or None to record nothing."""
        self._start_step()

    @property
    def is_open(self) -> bool:
        """Whether entries are being taken."""
        return self._background is not None

    def open(self, home: Path) -> None:
        """Start writing into a rank's empty folder."""
        self._step = 0
        self._background, self.setup = Background(home, self._options.budget), SetupLog(self.path)
        self._background.write_note(layout.COVERAGE, self._coverage)
        if self._replay is not None:
            self._replay.step = lambda: self._step
            self._background.write_note(layout.REPLAY, True)
        self._drafts_end.clear()
        threading.Thread(target=self._write_drafts, name="samerun-drafts", daemon=True).start()

    def _write_drafts(self) -> None:
        """A program with no optimizer may be one long step, which a kill must not lose whole."""
        seen = written = (self._step, 0)
        while not self._drafts_end.wait(_DRAFT_SECONDS):
            with self._lock:
                before, seen = seen, (self._step, self._numbers.taken)
                if self._background and self._used and before[0] == seen[0] and seen != written:
                    self._background.write_draft(self._step)
                    self._background.write(self._operations.part(self._step, final=False))
                    written = seen

    def close(self, cut_short: str | None) -> None:
        """Write the last step and the end of the run, and stop the watchers."""
        try:
            self._seal(cut_short)
        finally:
            self.close_watchers()

    def pause(self) -> None:
        """End the step and stop the watchers, so that another recording can have the frameworks."""
        if self._used:
            self.end_step(finished=True, checked=False)
        self.close_watchers()

    def close_watchers(self) -> None:
        """Leave the frameworks as they were found."""
        while self._watchers:
            self._watchers.popitem()[1].close()

    def _stop(self, cut_short: str | None = None) -> None:
        """End the run, and then the program. The watchers stay until that has unwound."""
        if self.is_open and cut_short is None:
            self._cover(stopped_at=self._step)
            self.not_covered(f"It was stopped after {count(self._steps_run, 'step')}.")
        self._seal(cut_short)
        self.stops += 1
        if self.automatic and self.stops > _STOPS_IGNORED:  # its loop catches everything
            sys.stdout.flush()
            os._exit(0)
        raise Stopped(0)

    def _seal(self, cut_short: str | None) -> None:
        if (background := self._background) is None:
            return
        self._drafts_end.set()
        idle = {n: m for w in self._watchers.values() for n, m in w.never_called().items()}
        try:
            if cut_short is None:
                self._finish()
            for name, model in idle.items():
                if model is not None:
                    self.setup.add_model(name, model, None)
            if self._used or self.logged_in_graph:
                self.end_step(finished=cut_short is None, checked=False)
            self._write_setup()
        finally:
            self.setup.close()
            with self._lock:
                self._background = None
            background.close(cut_short, list(idle), self.command)

    def _finish(self) -> None:
        """Let the watchers add their last entries. Those start no step of their own."""
        if not (self._used or self.logged_in_graph) and self._last_step is not None:
            (self._step, self._numbers), self._last_step = self._last_step, None
        for watcher in self._watchers.values():
            watcher.finish()

    def disown(self) -> None:
        """In a forked child: leave the folder to the parent. Takes no lock, as one may be held."""
        if self.is_open:
            self.setup.close()
        self._background, self._lock, self.open_later = None, threading.RLock(), None
        while self._watchers:
            self._watchers.popitem()[1].disown()

    def resume(self, step: int, restored: set[int]) -> None:
        """Move to the step of a checkpoint, which has restored the objects with these ids."""
        if self._used:
            self.end_step(finished=True, checked=False)
        with self._lock:
            if self._background is not None and step > self._step:
                self._background.write_note(layout.RESUME, step)
                self.setup.restored = (self.setup.restored or set()) | restored
            if self._background is not None:
                self._background.restart()
            self._step, self._last_step = step, None

    def watcher(self, kind: type[Watcher]) -> Watcher:
        """Return this recording's watcher of a kind, which starts on first use."""
        if kind not in self._watchers:
            chosen = self._options
            options = WatchOptions(
                chosen.eager, self._replay, chosen.dither, chosen.ops, chosen.widen,
                chosen.compile_inside, chosen.depth,
            )  # fmt: skip
            self._watchers[kind] = kind(self, options)
        return self._watchers[kind]

    def watched(self) -> list[tuple[type[Watcher], str, object]]:
        """Return each watched model, with its watcher's kind and its name."""
        return [(k, *item) for k, w in self._watchers.items() for item in w.watched().items()]

    def begin(self, *, training: bool = False) -> None:
        if self.open_later is not None:
            choose, self.open_later = self.open_later, None
            if (home := choose()) is not None:
                self.open(home)
        if training and not self._coverage.trained:
            self._cover(trained=True)

    def not_covered(self, sentence: str, *, training: bool = False) -> None:
        field = "unseen_training" if training else "gaps"
        known, sentence = getattr(self._coverage, field), storable(mask_text(sentence))
        if sentence not in known and len(known) < _MOST_SENTENCES:
            self._cover(**{field: (*known, sentence)})

    def _cover(self, **changes: Any) -> None:
        with self._lock:
            self._coverage = replace(self._coverage, **changes)
            if self._background is not None:
                self._background.write_note(layout.COVERAGE, self._coverage)

    def add(
        self,
        kind: Kind,
        site: Site,
        name: str,
        leaf: object,
        precision: str | None = None,
        call: int = 0,
        position: int | None = None,
    ) -> None:
        if self._background is None or not (
            self.wants(name) or name == HOLE or kind == "loss_scale"
        ):
            return
        if self._depth is not None:
            if (placed := self._depth.place(kind, site)) is None:
                self.unobserved(site.model or "", site.module or "", "compiled")
                return
            site = placed
        leaf, shard = own_part(leaf)
        # A live check and a replay need the values now.
        deferred = None if self._live or self._replay else adapter_of(leaf).device_outline(leaf)
        fields, array = capture(leaf if deferred is None else deferred, precision)
        name = storable(name)
        fields = {
            **masked(name, fields), **(site.facts or {}), "model": site.model,
            "module": site.module, "module_type": site.module_type, "caller": site.caller,
            "buffer": site.buffer, "shard": shard,
        }  # fmt: skip
        if self._replay is not None and self._replay.in_trial:
            self._replay.remember(Entry(kind=kind, name=name, call=call, **fields), array)
            return
        with self._lock:
            if self._background is not None:
                call = self._numbers.free_call((kind, site.model, name), call)
                position = self.reserve() if position is None else position
                entry = Entry(kind=kind, name=name, call=call, position=position, **fields)
                self._used = True
                if self._replay is not None:
                    entry = self._replay.annotate(entry, array)
                suspect = self._live is not None and self._live.differs(self._step, entry, array)
                keep = "all" if suspect else self._options.keep(self._step)
                keep = "nothing" if kind == "recomputed" else keep
                if deferred is None:
                    self._background.add(self._step, entry, array, keep)
                else:
                    self._background.add_from_device(self._step, entry, leaf, deferred.nbytes, keep)
                if suspect and self._live is not None:
                    self._write_setup()
                    self._background.end_step(self._step, [], finished=False)
                    self._live.confirm(self._step)

    def wants_operations(self) -> bool:
        steps = self._options.steps
        return bool(self.is_open or self.open_later) and (steps is None or self._step in steps)

    def operation(self, operation: Operation) -> None:
        with self._lock:
            if self._operations.add(replace(operation, position=self._numbers.taken)):
                if self._background is None:
                    self._operations.drop()
                else:
                    self._background.write(self._operations.part(self._step))

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        with self._lock:  # another thread's values may change
            if (background := self._background) is None or background.borrowing:
                yield
                return
            background.borrowing = True
            try:
                yield
            finally:
                background.borrowing = False
                background.settle()

    def reserve(self) -> int:
        return self._numbers.next_position()

    def unobserved(self, model: str, name: str, reason: Any) -> None:
        self._unobserved[Unobserved(model, storable(name), reason)] = None

    def root_called(self) -> None:
        if self._step_due and not self.steps_itself:
            self.end_step(finished=True)
        if self.stops:
            self._stop()
        self._root_calls += self.is_open and not self._steps_run
        if (most := self._options.most_calls) and self._root_calls > most:
            self._stop(
                f"it was stopped after {most:,} calls of its models without ending a step. "
                "An optimizer's step or samerun.step() ends one"
            )

    def optimizer_stepped(self, optimizer: object) -> None:
        self._drafts_end.set()
        self._step_due = self.automatic

    def first_call(self, name: str, model: object, arguments: dict[str, Any]) -> None:
        self.model_names.add(name)
        if any(True for _ in getattr(model, "parameters", lambda: [model])()):
            self.begin()
        if self.is_open:
            self.setup.add_model(name, model, arguments)

    def newer_model(self, name: str) -> None:
        self._cover(newer_models=(*self._coverage.newer_models, name))

    def not_torch(self, name: str) -> None:
        self._cover(not_torch=(*self._coverage.not_torch, name))

    def notice(self, role: str, obj: object) -> bool:
        return self._background is not None and self.setup.notice(role, obj)

    def fault(self, error: Exception) -> None:
        if self._live is not None and error is self._live.mismatch:
            raise error
        reason = f"{type(error).__name__}: {error}"
        if not self._faulted:
            self._faulted = True
            warn(
                f"part of step {self._step} could not be recorded, and will be unchecked: {reason}"
            )
        self.add("value", LOGGED, HOLE, Gap(reason))

    def _start_step(self) -> None:
        self._numbers, self._operations = Numbering(), OperationLog()
        self._unobserved: dict[Unobserved, None] = {}
        self._used = self._step_due = self.logged_in_graph = False

    def end_step(self, *, finished: bool, checked: bool = True) -> None:
        if self.logged_in_graph:
            self.add("value", LOGGED, HOLE, Gap("logged under fullgraph=True; use --eager"))
        for watcher in self._watchers.values():
            watcher.end_step()
        with self._lock:
            if self._background is not None:
                # Less and less often, since a program may build something new in every step.
                if self.setup.changed and self._step >= 2 * self._setup_step:
                    self._write_setup()
                self._background.write(self._operations.part(self._step))
                self._background.end_step(self._step, list(self._unobserved), finished=finished)
                self._last_step = self._step, self._numbers
                self._step += 1
                self._start_step()
                if checked and self._live is not None:
                    self._live.end_step(self._step - 1)
                self._steps_run += checked
        if checked and (self._steps_run == self._options.stop_after or self._is_spoiled()):
            self._stop()

    def _is_spoiled(self) -> bool:
        """A rank that stopped by itself would leave the others waiting for it."""
        most, background = self._options.stop_spoiled, self._background
        spoiled = bool(most and background and background.spoiled_steps >= most)
        return spoiled and current_job().world_size == 1

    def _write_setup(self) -> None:
        assert self._background is not None
        self._setup_step = self._step
        try:
            self._background.write_setup(self.setup.setup())
        except Exception as error:
            warn(f"the setup of {self.path} could not be described: {error!r}")
