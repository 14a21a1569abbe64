"""The seams where a new array library or framework plugs in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from samerun.core.dtypes import Array
    from samerun.core.entry import Shard
    from samerun.core.operation import Operation


class ArrayAdapter:
    """Reads the arrays of one library. The defaults serve anything that has `__array__`.

    To add a library, write `adapters/<its import name>.py` with a subclass, and list an instance
    in that file's `ADAPTERS`. The file is imported once the user has imported the library.
    """

    library = "numpy"
    is_array = True
    """False for a container, which only has `parts`."""
    is_tensor = False
    """Whether it has `shape` and `dtype` and can be sliced, so that setups and checkpoints can
    hold it."""

    def recognises(self, cls: type) -> bool:
        """Whether this adapter reads instances of `cls`."""
        return hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")

    def parts(self, value: Any, /) -> list[tuple[Any, Any]] | None:
        """Split a value that no single array can hold into keys and items. None keeps it whole."""
        return None

    def labels(self, value: Any) -> list[tuple[str, Any]]:
        """Return what else tells two such values apart, such as a table's index."""
        return []

    def to_numpy(self, value: Any, /) -> Array:
        """Return the values on the host, in their own dtype. The result may share memory."""
        import numpy as np

        return np.asarray(value)

    def from_numpy(self, array: Array, device: str) -> Any:
        """Return one of this library's arrays with the given values."""
        return array

    def device(self, value: Any) -> str:
        """Name the device that holds the value."""
        return "cpu"

    def local_part(self, value: Any) -> tuple[Any, Shard | None]:
        """Return what this process holds of the value and, if that is a shard, where it lies."""
        return value, None

    def lowest_precision(self, value: Any, /) -> str | None:
        """Return the lowest float precision that went into the value, if the library can tell."""
        return None

    def is_independent(self, value: Any) -> bool:
        """Whether the library can tell that no model went into the value."""
        return False

    def device_outline(self, value: Any) -> Array | None:
        """For a value that can be copied from its device later, return an array of its dtype and
        shape that holds no data."""
        return None

    def when_known(self, value: Any, receive: Callable[[Any], None]) -> None:
        """Call `receive` with the value: now or, in a traced function, each time that runs."""
        receive(value)

    def start_recording(self) -> None:
        """Prepare the library for a recording that is about to begin."""

    def finish_pending(self) -> None:
        """Wait until every call of `when_known` so far has delivered its value."""

    def stop_recording(self) -> None:
        """Undo what `when_known` has done to the library: the recording has ended."""


class Site(NamedTuple):
    """Where in a model an entry arises. The default is a logged value, outside any model."""

    model: str | None = None
    module: str | None = None
    module_type: str | None = None
    caller: str | None = None
    buffer: bool = False
    facts: Mapping[str, Any] | None = None
    """Further fields of the entry, such as `tied` or `random`."""

    def with_facts(self, **facts: Any) -> Site:
        """Return this site with more facts."""
        return Site(*self[:5], {**(self.facts or {}), **facts})


class Sink(Protocol):
    """Takes what a watcher sees."""

    model_names: set[str]
    """The names that the recording's watchers have given to models."""

    def wants(self, name: str) -> bool:
        """Whether entries of this name are recorded."""

    def add(
        self,
        kind: Any,
        site: Site,
        name: str,
        leaf: object,
        precision: str | None = None,
        call: int = 0,
        position: int | None = None,
    ) -> None:
        """Copy a leaf into the current step, as call `call` or the next free one after it."""

    def wants_operations(self) -> bool:
        """Whether the operations of the current step are recorded."""

    def operation(self, operation: Operation) -> None:
        """Add an operation to the current step."""

    def unchanging(self) -> AbstractContextManager[None]:
        """The values added within this block do not change before it ends, which spares a copy."""

    def reserve(self) -> int:
        """Return a position in the execution order, for an entry whose value comes later."""

    def unobserved(self, model: str, name: str, reason: Any) -> None:
        """Note something that leaves no entry."""

    def root_called(self) -> None:
        """An outermost call is about to be recorded."""

    def begin(self, *, training: bool = False) -> None:
        """Real work is about to be added. A child process starts its recording only now."""

    def not_covered(self, sentence: str, *, training: bool = False) -> None:
        """Note work that could not be seen. With `training`, no diff of the run can pass."""

    def optimizer_stepped(self, optimizer: object) -> None:
        """An optimizer has finished a step."""

    def first_call(self, name: str, model: object, arguments: dict[str, Any]) -> None:
        """A watched model, or a part of it, is about to be called for the first time."""

    def newer_model(self, name: str) -> None:
        """This model is of a library that samerun's first release could not watch."""

    def not_torch(self, name: str) -> None:
        """Replay, dither, ops and widen do nothing for this model."""

    def notice(self, role: str, obj: object) -> bool:
        """The program uses this optimizer, scheduler or loader. Return whether that is news."""

    def fault(self, error: Exception) -> None:
        """The watcher failed, so the step may have a hole that a diff must not pass over."""


class ReplaySource(Protocol):
    """The reference run whose tensors a replay writes over the model's own."""

    def tensor(self, kind: str, model: str, name: str, call: int) -> Array | None:
        """Return the reference's array for this entry of the current step, if it has one."""

    def check_weights(self, model: str, shapes: dict[str, tuple[int, ...]]) -> None:
        """Raise if the reference's model of this name has a weight of another shape."""

    def trial(self) -> AbstractContextManager[None]:
        """Within this, entries are only remembered, to be compared with the real ones."""


class WatchOptions(NamedTuple):
    """The arguments of `record` that change what a watcher does."""

    eager: bool = False
    replay: ReplaySource | None = None
    dither: int | None = None
    ops: tuple[str, ...] = ()
    widen: bool = False
    compile_inside: str | None = None
    depth: int | None = None
    """The sink drops deeper calls in any case. A watcher can spare itself the work."""


class Watcher:
    """Turns the model calls of one framework into entries, from its creation until `close`.

    To add a framework, write `watchers/<its import name>.py` with a subclass, and name that class
    `WATCHER` in the file. The file is imported once the user has imported the framework.
    """

    finds_models = False
    """Whether it has `watch_everything`, which `samerun record` then calls."""

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        self.sink, self.options = sink, options

    @staticmethod
    def recognises(model: object) -> bool:
        """Whether `model` is one of this framework's."""
        raise NotImplementedError

    def watch(self, model: Any, name: str | None) -> None:
        """Record the calls of `model`, under `name` or one of the watcher's choice."""
        raise NotImplementedError

    def watch_everything(self) -> None:
        """Record every model that the program calls from now on."""
        raise NotImplementedError

    def never_called(self) -> dict[str, object]:
        """Return the watched models that have not run, by name. One that is gone is None."""
        return {}

    def watched(self) -> dict[str, object]:
        """Return the models that were given to `watch`, by name, for a forked child to watch."""
        return {}

    def finish(self) -> None:
        """Add what is left to add: the program has ended."""

    def end_step(self) -> None:
        """Report what the step did not see, and start the next."""

    def close(self) -> None:
        """Leave the framework and the models as they were found."""

    def disown(self) -> None:
        """Stop in a forked child. Take no lock: another thread may have left it held."""
