"""A progress bar, where there is a terminal to show it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.7


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None] | None]:
    """Yield a function that takes the share done. The bar appears only once work gets long."""
    if not sys.stderr.isatty():
        yield None
        return
    bars: list[Progress] = []
    done = 0.0

    def show() -> None:
        # rich takes as long to load as a short diff takes.
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True)
        bar.add_task(escape(label), total=1, completed=done)  # type: ignore[arg-type]
        bar.start()
        bars.append(bar)

    def advance(share: float) -> None:
        nonlocal done
        done = share
        for bar in bars:
            bar.update(bar.task_ids[0], completed=share)

    timer = threading.Timer(_QUIET_SECONDS, show)
    timer.start()
    try:
        yield advance
    finally:
        timer.cancel()
        timer.join()
        for bar in bars:
            bar.stop()
