"""What samerun raises and warns with."""

import importlib
import sys
import warnings
from typing import Any


class SamerunError(Exception):
    """Something the user can put right. The message is one line and names the cause.

    Example:
        >>> try:
        ...     samerun.load("nowhere")
        ... except samerun.SamerunError as error:
        ...     print(error)
        nowhere does not exist
    """


class UsageError(SamerunError, ValueError):
    """An argument that makes no sense."""


class MissingError(SamerunError, FileNotFoundError):
    """A run, file or script that is not there."""


class OccupiedError(SamerunError, FileExistsError):
    """A folder that samerun will not write into."""


class FormatError(SamerunError, ValueError):
    """A file that is foreign, damaged, or newer than this samerun."""


class StateError(SamerunError, RuntimeError):
    """A call that is not possible at this moment."""


class CommandError(SamerunError, RuntimeError):
    """A user's command that gave no run. The last lines of its `output` follow the message."""

    def __init__(self, message: str, output: str = "", status: int = 0) -> None:
        super().__init__(message, output, status)
        self.message, self.output, self.status = message, output, status

    def __str__(self) -> str:
        quoted = "".join(f"\n  | {line}" for line in self.output.splitlines())
        return f"{self.message}. Its last output:{quoted}" if quoted else self.message


class MissingExtraError(SamerunError, ImportError):
    """An optional dependency that is not installed."""


class SamerunWarning(UserWarning):
    """Something went wrong inside samerun, and the user's program goes on.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=samerun.SamerunWarning):
        ...     samerun.log("loss", 0.25)
    """


def warn(message: str) -> None:
    """Warn without raising, even where warnings are errors: the user's run must go on."""
    try:
        warnings.warn(message, SamerunWarning, stacklevel=2)
    except SamerunWarning:
        print(f"samerun: {message}", file=sys.stderr)


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{error}. Install it with: pip install "samerun[{extra}]"'
        ) from error
