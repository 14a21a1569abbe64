"""Putting taps around module calls, as Python runs or traces them.

Nothing is recorded here: a traced call may run many times, or never. `recorder.py` gets the values.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samerun.adapters.jax import compat
from samerun.adapters.jax.compat import jax
from samerun.adapters.jax.gradients import Boundary
from samerun.adapters.jax.support import reporting_changed_bits
from samerun.adapters.jax.taps import tap, why_unreachable
from samerun.adapters.nests import Gap, is_array, is_data, leaves
from samerun.core.protocols import Sink, WatchOptions
from samerun.watchers._shared import guarded, join, list_ignored_options, named_arguments
from samerun.watchers.jax.models import Model, Models, Outline
from samerun.watchers.jax.optax import OptaxWatcher
from samerun.watchers.jax.recorder import Anchor, Call, Leaves, Recorder
from samerun.watchers.jax.trees import is_numeric, named_leaves


class Reading(NamedTuple):
    """A module that no running one holds: how it is built, and its weights as they are now."""

    outline: Outline
    values: list[Any]
    parts: Any = None
    """What its library needs to find the modules inside it."""
    known: tuple[Model, str] | None = None
    """Its model and path, where the object itself tells."""
    hint: str | None = None
    """The path that it is likely to have."""


class Open(NamedTuple):
    """A call that has begun in Python."""

    module: Any
    call: Call
    reading: Reading


class Library:
    """Hooks into one library's modules until `undo` is closed, and hands their calls to `calls`."""

    def __init__(self, calls: Calls, undo: ExitStack) -> None:
        self.calls, self.undo = calls, undo

    def watch(self, module: Any, name: str | None) -> None:
        """Watch one model."""
        raise NotImplementedError

    def watch_everything(self) -> None:
        """Hook into every module."""

    def locate(self, module: Any, outer: Open) -> str | None:
        """Return a module's path, from the module that `outer.reading` is of, if it lies there."""
        raise NotImplementedError

    def read(self, module: Any, arguments: dict[str, Any]) -> Reading | None:
        """Read a module that no running one holds, or return None to leave it alone."""
        raise NotImplementedError

    def buffers(self, module: Any, reading: Reading) -> dict[str, Any]:
        """Return the module's buffers after a call, by name."""
        return {}

    def describable(self, module: Any) -> object:
        """Return what stands for the module in the run's setup."""
        return module

    def is_passed_down(self, value: object) -> bool:
        """Whether an argument holds the state of the whole model, which every layer is given."""
        return False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Open] = []


class Calls:
    """Taps the calls of watched models until `undo` is closed."""

    def __init__(self, sink: Sink, options: WatchOptions, undo: ExitStack) -> None:
        self.sink, self._options = sink, options
        self.models = Models(sink)
        self.recorder = Recorder(sink, self.models)
        self.optax = OptaxWatcher(sink, self.models, undo)
        self._thread = _Thread()
        self._marked: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._begin_safely, self._end_safely = guarded(sink, self._begin), guarded(sink, self._end)
        undo.enter_context(reporting_changed_bits(sink.not_covered))
        undo.callback(self.recorder.close)

    @property
    def open(self) -> list[Open]:
        """This thread's calls in progress, outermost first."""
        return self._thread.open

    def handle(
        self, library: Library, module: Any, method: str, function: Callable[..., Any],
        args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any],
    ) -> Any:  # fmt: skip
        """Return `proceed()`, which is the call of one of a module's methods. Any but `__call__`
        counts only when the program calls it directly."""
        stack = self.open
        if self.recorder.closed or (stack and method != "__call__"):
            return proceed()
        if stack and stack[-1].module is module and not stack[-1].call.method:  # `super()`
            return proceed()
        method = "" if method == "__call__" else method
        begun = self._begin_safely(library, module, method, function, args, kwargs)
        if begun is None:
            return proceed()
        stack.append(begun)
        try:
            result = proceed()
        except Exception:
            guarded(self.sink, tap)(partial(self.recorder.abandon, begun.call), [])
            raise
        finally:
            stack.pop()
        self._end_safely(library, begun, result)
        return result

    def _begin(
        self, library: Library, module: Any, method: str, function: Callable[..., Any],
        args: tuple[Any, ...], kwargs: dict[str, Any],
    ) -> Open | None:  # fmt: skip
        arguments, kind = named_arguments(function, args, kwargs), type(module).__name__
        weights: list[Any] = []
        for outer in reversed(self.open):
            if (path := library.locate(module, outer)) is not None:
                call = Call(outer.call.anchor, path, kind, method, Boundary())
                reading = outer.reading
                break
        else:
            if (found := library.read(module, arguments)) is None:
                return None
            if (anchor := self._anchor(library, module, found, arguments)) is None:
                return None
            reading, weights = found, found.values
            call = Call(anchor, "", kind, method, Boundary(), is_anchor=True)
        if reason := why_unreachable():
            self.sink.not_covered(f"A call of {kind} was not recorded: {reason}.")
            return None
        items = self._leaves(library, call, "input", arguments)
        call.inputs, inputs = Leaves.split(items)
        tap(partial(self.recorder.enter, call), [*inputs, *weights])
        if call.is_anchor and not self._inside_running(reading.outline):
            fresh = [value if self._is_fresh(value) else None for value in weights]
            call.boundary.weights(fresh, self.recorder.gradients(call, "parameter_gradient"))
        call.boundary.start(inputs, self.recorder.gradients(call, "input_gradient"))
        return Open(module, call, reading)

    def _end(self, library: Library, begun: Open, result: Any) -> None:
        module, call, reading = begun
        call.outputs, outputs = Leaves.split(self._leaves(library, call, "output", result))
        changed = {}
        if call.is_anchor:
            before = dict(
                zip((w.name for w in reading.outline.weights), reading.values, strict=True)
            )
            now = library.buffers(module, reading).items()
            changed = {name: value for name, value in now if before.get(name, value) is not value}
        call.changed = list(changed)
        tap(partial(self.recorder.exit, call), [*outputs, *changed.values()])
        call.boundary.end(outputs, self.recorder.gradients(call, "gradient"))

    def _anchor(
        self, library: Library, module: Any, reading: Reading, arguments: dict[str, Any]
    ) -> Anchor | None:
        """Return what the recorder needs to place a module, or None if it is no watched model's."""
        outline, known = reading.outline, reading.known
        places = [known] if known else self.models.places_for(outline)
        if not places and self.models.automatic and (outline.shapes or not self.open):
            places = [(self.models.add(outline), "")]
        if not places and not self.open:
            return None
        self.optax.install()
        for model, path in places:
            if not model.described and (model.root is not None or not path):
                model.described = True
                described = library.describable(module if model.root is None else model.root)
                self.sink.first_call(model.name, described, arguments)
                list_ignored_options(self.sink, self._options, model.name)
        return Anchor(outline, known, reading.hint, getattr(library, "refresh", None))

    def _inside_running(self, outline: Outline) -> bool:
        """Whether a module is a copy of a part of a running one, whose weights are marked."""
        outers = (outer.reading.outline for outer in self.open)
        return any(path for outer in outers for path in outer.places_for(outline))

    def _is_fresh(self, value: Any) -> bool:
        """Whether a weight has no mark in this trace yet. The first mark gets all its gradient."""
        if not isinstance(value, jax.core.Tracer):
            return False
        key, trace = id(value), compat.trace_state()
        if key in self._marked and self._marked[key][1] == trace:
            return False
        self._marked[key] = weakref.ref(value, lambda _: self._marked.pop(key, None)), trace
        return True

    def _leaves(
        self, library: Library, call: Call, kind: str, value: Any
    ) -> Iterator[tuple[str, Any]]:
        inner = bool(self.open)
        whole = library.is_passed_down if inner else lambda _: False
        for path, item in named_leaves(join(call.method, kind), value, whole):
            for name, leaf in () if whole(item) else leaves(path, item):
                if is_numeric(leaf):
                    yield name, leaf
                elif call.method and (kind == "input" or leaf is None):
                    continue  # a method's other arguments are paths and flags
                elif is_data(leaf):
                    yield name, np.array(leaf) if is_array(leaf) else leaf
                elif kind == "output" and not inner and not call.method:
                    # Nothing else would show what the model's own code did last.
                    yield name, Gap(f"a {type(leaf).__name__} is not a tensor or a nest of them")
                else:
                    yield name, Leaves.NOT_DATA
