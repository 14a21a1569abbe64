"""Turning what the watchers see into numbered entries and steps."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samerun.errors import warn
from samerun.frameworks import values
from samerun.frameworks.keras import KerasWatcher
from samerun.frameworks.sink import Site
from samerun.frameworks.values import Gap
from samerun.recording.background import Background
from samerun.recording.inventory import Inventory
from samerun.recording.leaves import mask
from samerun.recording.numbering import Numbering
from samerun.recording.options import Options
from samerun.store.capture import fill, own_part, storable
from samerun.store.entry import Entry, Kind, Unobserved

if TYPE_CHECKING:
    from samerun.frameworks.torch.watcher import Watcher
    from samerun.recording.live import LiveCheck
    from samerun.recording.replay import Replay

LOGGED = Site()
_HOLE = "(not recorded)"


class Collector:
    """The `Sink` of a recording. It drops what comes while `_background` is not set."""

    _inventory: Inventory

    def __init__(
        self, path: Path, options: Options, live: LiveCheck | None, replay: Replay | None
    ) -> None:
        self.path = path.absolute()
        self._options, self._live, self._replay = options, live, replay
        self.wants = options.wants
        self._lock = threading.RLock()
        self._background: Background | None = None
        self._watcher: Watcher | None = None
        self._keras: KerasWatcher | None = None
        self._automatic = self._steps_itself = self._step_due = self._faulted = False
        self._step = self._setup_step = 0
        self._start_step()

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
        if not self.wants(name) and name != _HOLE:
            return
        leaf, shard = own_part(leaf)
        entry = Entry(
            kind=kind,
            name=storable(name),
            model=site.model,
            module=site.module,
            module_type=site.module_type,
            caller=site.caller,
            buffer=site.buffer,
            shard=shard,
        )
        # A live check and a replay need the values now.
        deferred = None if self._live or self._replay else values.outline_of_device_tensor(leaf)
        array = fill(entry, leaf if deferred is None else deferred, precision)
        mask(entry)
        if self._replay is not None and self._replay.in_trial:
            entry.call = call
            self._replay.remember(entry, array)
            return
        with self._lock:
            if self._background is not None:
                entry.call = self._numbers.free_call((kind, site.model, entry.name), call)
                entry.position = self.reserve() if position is None else position
                self._used = True
                if self._replay is not None:
                    self._replay.annotate(entry, array)
                suspect = self._live is not None and self._live.differs(self._step, entry, array)
                keep = "all" if suspect else self._options.keep(self._step)
                if deferred is None:
                    self._background.add(self._step, entry, array, keep)
                else:
                    self._background.add_from_device(self._step, entry, leaf, keep)
                if suspect and self._live is not None:
                    self._write_setup()
                    self._background.end_step(self._step, [], finished=False)
                    self._live.confirm(self._step)

    def reserve(self) -> int:
        return self._numbers.next_position()

    def unobserved(self, model: str, name: str, reason: Any) -> None:
        self._unobserved[Unobserved(model, storable(name), reason)] = None

    def root_called(self) -> None:
        if self._step_due and not self._steps_itself:
            self._end_step(finished=True)

    def optimizer_stepped(self, optimizer: object) -> None:
        self._step_due = self._automatic

    def first_call(self, name: str, model: object, arguments: dict[str, Any]) -> None:
        self._inventory.add_model(name, model, arguments)

    def notice(self, role: str, obj: object) -> bool:
        return self._background is not None and self._inventory.notice(role, obj)

    def fault(self, error: Exception) -> None:
        if self._live is not None and error is self._live.mismatch:
            raise error
        reason = f"{type(error).__name__}: {error}"
        if not self._faulted:
            self._faulted = True
            warn(
                f"part of step {self._step} could not be recorded, and will be unchecked: {reason}"
            )
        self.add("value", LOGGED, _HOLE, Gap(reason))

    def _start_step(self) -> None:
        self._numbers = Numbering()
        self._unobserved: dict[Unobserved, None] = {}
        self._used = self._step_due = self._logged_in_graph = False

    def _end_step(self, *, finished: bool, checked: bool = True) -> None:
        if self._logged_in_graph:
            self.add("value", LOGGED, _HOLE, Gap("logged under fullgraph=True; use --eager"))
        for watcher in self._watchers():
            watcher.end_step()
        with self._lock:
            if self._background is not None:
                # Less and less often, since a program may build something new in every step.
                if self._inventory.changed and self._step >= 2 * self._setup_step:
                    self._write_setup()
                self._background.end_step(self._step, list(self._unobserved), finished=finished)
                self._step += 1
                self._start_step()
                if checked and self._live is not None:
                    self._live.end_step(self._step - 1)

    def _write_setup(self) -> None:
        assert self._background is not None
        self._setup_step = self._step
        try:
            self._background.write_setup(self._inventory.setup())
        except Exception as error:
            warn(f"the setup of {self.path} could not be described: {error!r}")

    def _watchers(self) -> list[Watcher | KerasWatcher]:
        return [watcher for watcher in (self._watcher, self._keras) if watcher is not None]
