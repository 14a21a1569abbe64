"""How the Python processes that a script starts come to record, and to finish their recordings."""

import atexit
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from samerun.adapters.ranks import Job, current_job, job_of_process_group
from samerun.core.errors import OccupiedError, SamerunError, warn
from samerun.recording.options import Options
from samerun.storage.new_run import claim

VARIABLE = "SAMERUN_CHILDREN"
"""Holds the folder for child processes, and their options. `startup/sitecustomize.py` reads it."""
STARTUP = str(Path(__file__).with_name("startup"))
_HOLD_LOCKS = {"samerun.recording.collector", "samerun.recording.recording"}


def environment_for_children(
    folder: Path, options: Options, environment: Mapping[str, str], replay: Path | None = None
) -> dict[str, str]:
    """Return the variables that make every Python started with them record into `folder`."""
    paths = [STARTUP, *filter(None, [environment.get("PYTHONPATH")])]
    settings = {"folder": str(folder), **options.as_arguments()}
    if replay is not None:
        settings["replay"] = str(replay.absolute())
    return {VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}


def claim_for_child(folder: Path, finish: Callable[[BaseException | None], object]) -> Path | None:
    """Make this process's folder, and see that `finish` is called however the process ends.
    Return None in a DataLoader's worker, whose batches the parent records."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        return None
    try:
        home = _claim(folder)
    except (SamerunError, OSError) as error:
        warn(f"this child process is not recorded: {error}")
        return None
    owner, plain_exit = os.getpid(), os._exit

    def end(error: BaseException | None = None) -> None:
        if os.getpid() == owner:
            finish(error)

    def exit_now(status: int) -> Any:  # multiprocessing's way out, which runs no exit handler
        try:
            end(SystemExit(status))
        finally:
            plain_exit(status)

    def terminated(number: int, frame: FrameType | None) -> None:  # how a Pool ends its workers
        modules = {running.f_globals.get("__name__") for running, _ in traceback.walk_stack(frame)}
        if modules & _HOLD_LOCKS:  # finishing now would wait for this very thread
            again = threading.Timer(0.01, os.kill, (owner, number))
            again.daemon = True
            again.start()
            return
        end()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    atexit.register(lambda: end(getattr(sys, "last_value", None)))
    os._exit = exit_now
    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, terminated)
    return home


def _claim(folder: Path) -> Path:
    """The ranks of a job share one run. Other processes get a name that sorts by their start."""
    job = current_job() if current_job().world_size > 1 else job_of_process_group()
    if job.world_size > 1:
        with suppress(OccupiedError):
            return claim(folder / f"{process_name(os.getppid())}-job", False, job)
    return claim(folder / process_name(os.getpid()), False, Job())


def process_name(process: int) -> str:
    """Return a name for a process that sorts by its start."""
    ticks = 0
    with suppress(OSError):  # process numbers wrap around; where there is no /proc they must do
        ticks = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return f"{ticks:014d}-{process:010d}"
