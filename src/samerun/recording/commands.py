"""Recording the Python processes of any command, from outside them."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from samerun.adapters.ranks import Job
from samerun.recording.children import environment_for_children
from samerun.recording.options import Options
from samerun.recording.processes import Command, Exit, run_process
from samerun.storage import layout
from samerun.storage.capture import storable
from samerun.storage.children import UNRECORDED
from samerun.storage.documents import write_document
from samerun.storage.new_run import claim

_NOTHING = (
    "called no model and logged nothing. Its Python must see the PYTHONPATH that it is given: "
    "add to that variable rather than replace it, and do not pass -I, -E or -S"
)


def record_processes(
    command: Command, path: Path, options: Options, *, overwrite: bool = False,
    replay: Path | None = None, quiet: bool = False, variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Exit:  # fmt: skip
    """Run a command. Its Pythons record as the children of a run that is otherwise empty."""
    home = claim(path.absolute(), overwrite, Job())
    write_document(home / layout.COVERAGE, options.coverage())
    environment = {**os.environ, **command.variables, **(variables or {})}
    environment |= environment_for_children(home / layout.CHILDREN, options, environment, replay)
    cut_short: str | None = "its command did not finish"
    try:
        ended = run_process(command, environment, quiet=quiet, timeout=timeout)
        cut_short = f"its command {ended}" if ended.status else None
        return ended
    finally:
        words = ["--exec", storable(shlex.join(command.masked))]
        ending = layout.Ending(0, cut_short, command=words, has_coverage=True)
        write_document(home / layout.ENDING, ending)


def why_empty(path: Path, ended: Exit) -> str | None:
    """Say why a command left nothing in its run, to follow the command in a sentence. Return None
    if it left something."""
    children = path / "rank-0" / layout.CHILDREN
    if any(children.glob("*/rank-*/steps/[0-9]*")):
        return None
    for reason in sorted(children.glob(f"*{UNRECORDED}")):
        return f"could not be recorded: {reason.read_text(errors='replace')}"
    return str(ended) if ended.status else _NOTHING
