"""How building and running a component fail."""

from typing import Any

from samerun.core.errors import SamerunError, UsageError


class BuildError(UsageError):
    """A function cannot become a component. The message names the line."""


class ArgumentError(UsageError, TypeError):
    """An argument is missing, unknown or of the wrong type. The message names the port."""


class ComponentError(SamerunError, RuntimeError):
    """A task failed. The message holds its traceback.

    After a `map`, `results` has every task's outputs, with a `ComponentError` for each failure.
    """

    results: list[Any]
