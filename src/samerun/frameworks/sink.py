"""What a framework's watcher needs from a recording."""

from typing import Any, NamedTuple, Protocol


class Site(NamedTuple):
    """Where in a model an entry arises. The default is a logged value, outside any model."""

    model: str | None = None
    module: str | None = None
    module_type: str | None = None
    caller: str | None = None
    buffer: bool = False


class Sink(Protocol):
    """Takes what a watcher sees."""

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

    def reserve(self) -> int:
        """Return a position in the execution order, for an entry whose value comes later."""

    def unobserved(self, model: str, name: str, reason: Any) -> None:
        """Note something that leaves no entry."""

    def root_called(self) -> None:
        """An outermost call is about to be recorded."""

    def optimizer_stepped(self, optimizer: object) -> None:
        """An optimizer has finished a step."""

    def first_call(self, name: str, model: object, arguments: dict[str, Any]) -> None:
        """A watched model, or a part of it, is about to be called for the first time."""

    def notice(self, role: str, obj: object) -> bool:
        """The program uses this optimizer, scheduler or loader. Return whether that is news."""

    def fault(self, error: Exception) -> None:
        """The watcher failed, so the step may have a hole that a diff must not pass over."""
