"""Running one function in two environments."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from samerun.components.component import Component


def record_in_each(
    component: Component, arguments: dict[str, Any], environments: Sequence[str], folder: Path,
    announce: Callable[[str], None],
) -> list[Path]:  # fmt: skip
    """Record a component with each of two lists of requirements, and return the runs."""
    runs = [folder / "first", folder / "second"]
    both = [
        component.using(packages=shlex.split(text), record=run, output_to_stderr=True)
        for text, run in zip(environments, runs, strict=True)
    ]
    for text, one in zip(environments, both, strict=True):
        announce(f"Running with {text}")
        one.run(**arguments)
    return runs
