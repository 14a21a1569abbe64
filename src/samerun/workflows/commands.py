"""Running a user's command under a recording, for the jobs that need its run."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samerun.core.errors import CommandError
from samerun.core.run import Run
from samerun.recording.commands import record_processes, why_empty
from samerun.recording.options import parse_options
from samerun.recording.processes import Command, Exit
from samerun.storage.opening import open_run

CALLS_WITHOUT_STEP = 1000
"""A program that is to stop after some steps is stopped too once it has called its models this
often without ending the first. It may be a server, which never would."""


@dataclass(frozen=True)
class Recorded:
    """A command's run, how the command ended, and how long it took."""

    run: Run
    exit: Exit
    seconds: float


def record_command(
    command: str | Sequence[str] | Command,
    path: Path,
    *,
    may_fail: bool = False,
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
    replay: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Recorded:
    """Run a command, without a shell, input or output, and record its Python processes.

    Raise `CommandError`, with the command's last output, if it fails or records nothing. On Ctrl-C
    its processes are ended, and the `KeyboardInterrupt` has that output as a note.

    Args:
        command: Text, which is split as a shell would, or words.
        path: The folder for the run.
        may_fail: Return the run of a command that fails, if it recorded something before.
        variables: More environment variables. They leave no mark in the run's command.
        timeout: Give up after this many seconds.
        replay, overwrite, options: As in `samerun.record`, such as `stop_after`, `ops` or `widen`.
    """
    command, began = Command.parse(command), time.monotonic()
    chosen = parse_options(**options)
    ended = record_processes(
        command, path, replace(chosen, most_calls=chosen.stop_after and CALLS_WITHOUT_STEP),
        overwrite=overwrite, replay=None if replay is None else Path(replay), quiet=True,
        variables=variables, timeout=timeout,
    )  # fmt: skip
    if (problem := why_empty(path, ended)) or (ended.status and not may_fail):
        raise CommandError(f"`{command}` {problem or ended}", ended.output, ended.status)
    return Recorded(open_run(path), ended, time.monotonic() - began)
