"""Writing to the terminal: colour and progress, only where there is one."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import click

_COLOURS = {
    "IDENTICAL": "green",
    "CLOSE": "green",
    "DIFFERENT": "red",
    "INCONCLUSIVE": "yellow",
    "DETERMINISTIC": "green",
    "NOT DETERMINISTIC": "red",
}
_QUIET_SECONDS = 0.7


def echo(lines: Iterable[str]) -> None:
    """Print lines, with a leading verdict in colour. What the terminal cannot show is escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    for number, line in enumerate(lines):
        verdict = next((word for word in _COLOURS if line.startswith(word)), None)
        if number == 0 and verdict:
            line = click.style(verdict, fg=_COLOURS[verdict], bold=True) + line[len(verdict) :]
        click.echo(line.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None] | None]:
    """Yield a function that takes the share done. The bar appears only once work gets long."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(label, total=1)
    timer = threading.Timer(_QUIET_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda share: bar.update(task, completed=share)
    finally:
        timer.cancel()
        timer.join()
        bar.stop()
