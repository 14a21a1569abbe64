"""The entry point: dispatch, and errors as one line with status 2."""

import os
import sys
import traceback

import click

from samerun import __version__
from samerun.cli.across import across
from samerun.cli.check import check
from samerun.cli.component import component
from samerun.cli.diff import diff
from samerun.cli.explain import explain
from samerun.cli.health import health
from samerun.cli.isolate import isolate
from samerun.cli.precision import precision
from samerun.cli.record import record
from samerun.cli.report import report
from samerun.cli.show import show
from samerun.core.errors import CommandError, SamerunError


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__, prog_name="samerun")
@click.pass_context
def samerun(context: click.Context) -> int:
    """Is this the same run? If not, where does it first differ, and why?"""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
    return 2


for _command in (
    explain,
    record,
    diff,
    health,
    precision,
    report,
    check,
    show,
    isolate,
    component,
    across,
):
    samerun.add_command(_command)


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
            traceback.print_exc()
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
