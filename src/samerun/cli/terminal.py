"""Writing to the terminal, with colour only where there is one."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

_COLOURS = {
    "IDENTICAL": "green",
    "CLOSE": "green",
    "DIFFERENT": "red",
    "INCONCLUSIVE": "yellow",
    "FAULT": "red",
    "NO FAULT": "green",
    "DETERMINISTIC": "green",
    "NOT DETERMINISTIC": "red",
}


def echo(lines: Iterable[str]) -> None:
    """Print lines, with a leading verdict in colour. What the terminal cannot show is escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    for number, line in enumerate(lines):
        verdict = next((word for word in _COLOURS if line.startswith(word)), None)
        if number == 0 and verdict:
            line = click.style(verdict, fg=_COLOURS[verdict], bold=True) + line[len(verdict) :]
        click.echo(line.encode(encoding, "backslashreplace").decode(encoding))


def aside(line: str) -> None:
    """Print a line of progress to stderr. If its reader has gone, as `2>&1 | head` does, the work
    goes on, so that the command still writes its files."""
    try:
        click.echo(line, err=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Show each warning as one line, without the place in samerun that raised it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: aside(f"samerun: {message}")
        yield
