"""How building and running a component fail."""

from typing import Any

from samerun.core.errors import SamerunError, UsageError


class BuildError(UsageError):
    """A function cannot become a component. The message says why and, for code, on which line.

    Typical causes are an undefined name, or a global that cannot go to another process, such as a
    lock or an open file. Code is checked when it is captured: at `build`, `run`, `map` or `save`.

    Example:
        >>> @samerun.component
        ... def scale(x: int) -> int:
        ...     return FACTOR * x  # FACTOR is defined nowhere
        >>> try:
        ...     scale.build()
        ... except samerun.BuildError as error:
        ...     print(error)
        <...>:3: FACTOR is not defined
    """


class ArgumentError(UsageError, TypeError):
    """An argument is missing, unknown or of the wrong type. The message names the port."""


class ComponentError(SamerunError, RuntimeError):
    """A component's `run` or `map` raised, crashed or timed out. The message holds the traceback.

    Attributes:
        results: Only after a `map`: every task's outputs in order, with a `ComponentError` in
            place of each that failed.

    Example:
        >>> @samerun.component
        ... def invert(x: float) -> float:
        ...     return 1 / x
        >>> try:
        ...     invert.map(x=[2.0, 0.0])
        ... except samerun.ComponentError as error:
        ...     result, failure = error.results
        >>> result, "ZeroDivisionError" in str(failure)
        (0.5, True)
    """

    results: list[Any]
