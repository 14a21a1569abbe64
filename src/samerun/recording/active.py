"""The one active recording, and the functions that reach it from anywhere."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samerun.recording.recording import Recording

current: Recording | None = None


def log(name: str, value: object) -> None:
    """Record `value` under `name`. Outside a recording, do nothing.

    `value` is a tensor of any framework, a number, a string, None, or a nest of them. Its leaves
    are named `name.key.0`, and are copied before this returns.
    """
    if current is not None:
        current.log(name, value)


# TensorFlow's autograph leaves alone a function that has this attribute.
log.autograph_info__ = None  # type: ignore[attr-defined]


def step() -> None:
    """End the current step, which is on disk once this returns. Outside a recording, do nothing."""
    if current is not None:
        current.step()


def _leave_to_parent() -> None:
    global current
    inherited, current = current, None
    if inherited is not None:
        inherited.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
