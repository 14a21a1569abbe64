"""The entry point: dispatch, and errors as one line with status 2."""

import importlib
import os
import sys
from collections import UserDict
from typing import Any

import click

from samerun import __version__
from samerun.core.errors import CommandError, SamerunError

_NAMES = "across check component diff explain health isolate precision record report show"


class _Commands(UserDict[str, Any]):
    """The subcommands by name. Each one's file is imported when it is asked for."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name] or getattr(importlib.import_module(f"samerun.cli.{name}"), name)


@click.group(
    commands=_Commands.fromkeys(_NAMES.split()),
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
)
@click.version_option(__version__, prog_name="samerun")
@click.pass_context
def samerun(context: click.Context) -> int:
    """Is this the same run? If not, where does it first differ, and why?"""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
    return 2


def main() -> None:
    """Run the command. It returns an exit status, or the user's program to run in its place."""
    try:
        outcome = samerun.main(prog_name="samerun", standalone_mode=False)
    except click.Abort as abort:
        for note in getattr(abort.__cause__, "__notes__", ()):
            click.echo(f"samerun: {note}", err=True)
        outcome = 130
    except SystemExit:  # click's answer to a closed pipe is 1, which here means "different"
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        outcome = 2
    except Exception as error:
        if os.environ.get("SAMERUN_DEBUG", "0") not in ("", "0"):
            sys.excepthook(type(error), error, error.__traceback__)
        message = error if isinstance(error, CommandError) else _one_line(error)
        click.echo(f"samerun: {message}", err=True)
        outcome = 2
    if callable(outcome):
        outcome()
    else:
        sys.exit(outcome or 0)


def _one_line(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        message = error.format_message()
    elif isinstance(error, SamerunError | OSError):
        message = str(error)
    else:
        message = f"unexpected {type(error).__name__}: {error} (SAMERUN_DEBUG=1 shows where)"
    return "".join(c if c.isprintable() else " " for c in message)
