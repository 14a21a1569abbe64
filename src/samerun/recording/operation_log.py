"""A step's operations, on their way to the run folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from samerun.core.operation import Operation
from samerun.storage.operations import PART_OPERATIONS, write_operations


class OperationLog:
    """Holds operations until they fill a part, or their step ends."""

    def __init__(self) -> None:
        self._waiting: list[Operation] = []
        self._index = 0

    def add(self, operation: Operation) -> bool:
        """Take an operation, and return whether the part is full."""
        self._waiting.append(operation)
        return len(self._waiting) >= PART_OPERATIONS

    def part(self, step: int, *, final: bool = True) -> Callable[[Path], None] | None:
        """Return a function that writes what is waiting into a rank's folder. Unless it is
        `final`, the next one replaces it."""
        if not self._waiting:
            return None
        write = partial(write_operations, step=step, index=self._index, operations=self._waiting[:])
        if final:
            self._waiting, self._index = [], self._index + 1
        return write

    def drop(self) -> None:
        """Forget what is waiting, as there is no folder for it yet."""
        self._waiting = []
