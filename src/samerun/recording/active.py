"""The one active recording, and the functions that reach it from anywhere."""

from __future__ import annotations

import os
from typing import Any

current: Any = None
"""The `Recording` in progress, or None."""


def log(name: str, value: object) -> None:
    """Record `value` under `name`. Outside a recording, do nothing.

    Args:
        name: The entry's name. The leaves of a nest are named `name.key.0`.
        value: A tensor of any framework, a number, a string, None, or a nest of them. It is
            copied before this returns.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("metrics", {"loss": 0.25, "top": [0.5, 0.9]})
        >>> [entry.name for entry in samerun.load("runs/a").entries]
        ['metrics.loss', 'metrics.top.0', 'metrics.top.1']
    """
    if current is not None:
        current.log(name, value)


# TensorFlow's autograph leaves alone a function that has this attribute.
log.autograph_info__ = None  # type: ignore[attr-defined]


def step() -> None:
    """End the current step, which is on disk once this returns. Outside a recording, do nothing.

    Example:
        >>> with samerun.record("runs/a"):
        ...     for loss in (0.5, 0.25):
        ...         samerun.log("loss", loss)
        ...         samerun.step()
        >>> [entry.step for entry in samerun.load("runs/a").entries]
        [0, 1]
    """
    if current is not None:
        current.step()


def _leave_to_parent() -> None:
    global current
    inherited, current = current, None
    if inherited is not None:
        inherited.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
