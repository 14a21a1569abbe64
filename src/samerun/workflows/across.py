"""Running one function in two environments."""

import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from samerun.components.component import Component
from samerun.core.errors import MissingError
from samerun.recording.children import STARTUP


def record_in_each(
    component: Component, arguments: dict[str, Any], environments: Sequence[str], folder: Path,
    announce: Callable[[str], None],
) -> list[Path]:  # fmt: skip
    """Record a component in two environments, and return the runs. Each is the path of one
    that exists, or a list of requirements."""
    runs = [folder / "first", folder / "second"]
    both = [
        component.using(**_settings(text), record=run, output_to_stderr=True)
        for text, run in zip(environments, runs, strict=True)
    ]
    for text, one in zip(environments, both, strict=True):
        announce(f"Running with {text}")
        one.run(**arguments)
    return runs


def _settings(text: str) -> dict[str, Any]:
    """A folder without a Python in it is a requirement: pip installs folders too."""
    path = Path(text).expanduser()
    found = (
        p for p in (path, path / "bin" / "python") if os.path.isfile(p) and os.access(p, os.X_OK)
    )
    python = next((str(p.absolute()) for p in found if p.name.startswith(("python", "pypy"))), None)
    if python is None:
        return {"packages": shlex.split(text)}
    check = "import runpy, sys; print(runpy.run_path(sys.argv[1])['what_is_lacking']())"
    command = [python, "-E", "-c", check, os.path.join(STARTUP, "sitecustomize.py")]
    if lacking := subprocess.run(command, capture_output=True, text=True).stdout.strip():
        raise MissingError(f"{text} cannot be recorded: {lacking}")
    return {"python": python}
