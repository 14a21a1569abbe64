"""Running a user's command without a shell, and leaving none of its processes behind."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from samerun.core.errors import CommandError, MissingError, UsageError
from samerun.core.text import plain
from samerun.setup.secrets import mask_argv, mask_text

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_WORDS = frozenset({"&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1"})
_LAST_LINES = 15
_LAST_BYTES = 16_384
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Command:
    """A program with its arguments, the variables that are set for it, and its working folder."""

    words: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: str | os.PathLike[str] | None = None
    shown: "Command | None" = None
    """The command as the user gave it, where this one is made from that."""

    @classmethod
    def parse(cls, command: "str | Sequence[str] | Command") -> "Command":
        """Split text as a shell would. Leading words such as `SEED=1` set variables."""
        if isinstance(command, Command):
            return command
        try:
            words = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
        except ValueError as error:
            raise UsageError(f"the command cannot be split into words: {error}") from error
        if isinstance(command, str) and (
            found := _SHELL_WORDS.intersection(re.sub(r"\\.|'.*?'|\".*?\"", "_", command).split())
        ):
            raise UsageError(
                f"a command runs without a shell, so {min(found)} means nothing in it. "
                "Wrap it, as in: sh -c '...'"
            )
        if words[:1] == ["env"] and words[1:] and _ASSIGNMENT.match(words[1]):
            del words[0]
        variables = {}
        while words and _ASSIGNMENT.match(words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        if not words:
            raise UsageError('the command is empty; give one such as "python train.py"')
        return cls((os.path.expanduser(words[0]), *words[1:]), variables)

    @property
    def masked(self) -> list[str]:
        """Its words, fit to be stored and shown."""
        if self.shown is not None:
            return self.shown.masked
        return mask_argv([*map("=".join, self.variables.items()), *self.words])

    def __str__(self) -> str:
        return plain(shlex.join(self.masked))


@dataclass(frozen=True)
class Exit:
    """How a command ended. A negative `status` is a signal's number."""

    status: int
    output: str = ""
    """The last lines that it printed, unless they went to the terminal."""

    def __str__(self) -> str:
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"failed with exit status {self.status}" if self.status else "ended"


def run_process(
    command: Command, environment: Mapping[str, str], *, quiet: bool, timeout: float | None = None
) -> Exit:
    """Run a command to its end. With `quiet` it gets no input, and only its last output is kept.

    On Ctrl-C, SIGTERM or after `timeout` seconds, it is ended with all that it has started.
    """
    with tempfile.TemporaryFile() as log, interruptible():
        sink = log if quiet else None
        try:
            process = subprocess.Popen(
                command.words, cwd=command.folder, env=environment, stdout=sink, stderr=sink,
                stdin=subprocess.DEVNULL if quiet else None, start_new_session=quiet,
            )  # fmt: skip
        except OSError as error:
            script = command.words[0].endswith(".py")
            raise MissingError(
                f"{plain(command.words[0])} cannot be run: {error.strerror}"
                + ('. Give the whole command, as in "python train.py"' if script else "")
            ) from error
        try:
            return Exit(process.wait(timeout), _last_output(log))
        except subprocess.TimeoutExpired as error:
            message = f"`{command}` was still running after {timeout:g} seconds"
            raise CommandError(message, _last_output(log)) from error
        except KeyboardInterrupt as interrupt:
            stopped = CommandError(f"interrupted while running `{command}`", _last_output(log))
            interrupt.add_note(str(stopped))
            raise
        finally:
            _end(process, own_group=quiet)


@contextmanager
def interruptible() -> Iterator[None]:
    """Within this, SIGTERM and a closed terminal raise as Ctrl-C does, so that clean-up runs."""
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    on_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in known if on_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _end(process: subprocess.Popen[bytes], own_group: bool) -> None:
    """torchrun's workers have groups of their own, and an orphan has no parent. So both count."""
    import psutil

    family = []
    if process.poll() is None:
        with suppress(psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
    try:
        for member in family:
            with suppress(psutil.Error):
                member.terminate()
        psutil.wait_procs(family, _GRACE_SECONDS)
    finally:
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        if own_group and hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _last_output(log: IO[bytes]) -> str:
    log.seek(max(0, os.fstat(log.fileno()).st_size - _LAST_BYTES))
    text = log.read().decode(errors="replace")
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    return "\n".join(plain(mask_text(line), 400) for line in lines[-_LAST_LINES:])
