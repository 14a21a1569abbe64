"""`samerun health`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from samerun.cli.terminal import aside, echo, warnings_as_lines
from samerun.report.progress import progress_bar

if TYPE_CHECKING:
    from samerun.symptoms.result import Health


def announce(sentence: str) -> None:
    """Say what is being run, away from the answer."""
    aside(f"samerun: {sentence}")


@click.command()
@click.argument("run", metavar='(RUN | "COMMAND")')
@click.option("--json", "as_json", is_flag=True, help="Print every symptom, as JSON.")
@click.option("--html", "page", metavar="FILE", help="Also write a page that works offline.")
@click.option(
    "--stop-after", type=click.IntRange(1), metavar="N", help="End the command after N steps."
)
@click.option("-o", "--output", metavar="DIR", help="Keep the command's run in this folder.")
def health(run: str, as_json: bool, page: str | None, **options: Any) -> int:
    """Say what is wrong with one run. Exit with 1 for a fault, 2 if nothing could be checked."""
    from samerun.report.saving import check_target, write_report
    from samerun.workflows.health import health

    def show(result: "Health") -> None:
        if page is not None:  # first, since the reader of a pipe may stop early
            write_report(result, Path(page), ".html")
        if as_json:
            click.echo(result.to_json().encode())
        else:
            echo(str(result).splitlines())

    if page is not None:
        check_target(Path(page))
    with progress_bar("Checking") as progress, warnings_as_lines():
        result = health(run, announce=announce, progress=progress, interrupted=show, **options)
    show(result)
    return result.exit_status
