"""Noticing the optimizers, schedulers and loaders that a program uses."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from samerun.adapters.torch import compat


def schedulers_of(optimizer: object) -> list[LRScheduler]:
    """Return an optimizer's outermost schedulers. It has no link to them, so they are searched
    for."""
    kinds, pending = set(), [LRScheduler]
    while pending:
        kinds.add(kind := pending.pop())
        pending += kind.__subclasses__()
    found = [
        o for o in gc.get_objects() if type(o) in kinds and vars(o).get("optimizer") is optimizer
    ]
    inner = {id(child) for scheduler in found for child in compat.inner_schedulers(scheduler)}
    return sorted((s for s in found if id(s) not in inner), key=lambda s: type(s).__name__)


@contextmanager
def noticing_loaders(notice: Callable[[object], object]) -> Iterator[None]:
    """Call `notice` with each DataLoader that starts a pass."""
    plain = compat.LoaderIterator.__init__

    @functools.wraps(plain)
    def __init__(self: Any, loader: Any) -> None:
        notice(loader.stands_for() if "stands_for" in vars(loader) else loader)
        plain(self, loader)

    compat.LoaderIterator.__init__ = __init__
    try:
        yield
    finally:
        compat.LoaderIterator.__init__ = plain
