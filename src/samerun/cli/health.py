"""`samerun health`."""

from pathlib import Path

import click

from samerun.cli.terminal import echo, warnings_as_lines
from samerun.report.progress import progress_bar


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print every symptom, as JSON.")
@click.option("--html", "page", metavar="FILE", help="Also write a page that works offline.")
def health(run: str, as_json: bool, page: str | None) -> int:
    """Say what is wrong with one run. Exit with 1 for a fault, 2 if nothing could be checked."""
    from samerun.report.saving import check_target, write_report
    from samerun.workflows.health import health

    if page is not None:
        check_target(Path(page))
    with progress_bar("Reading") as progress, warnings_as_lines():
        result = health(run, progress=progress)
    if page is not None:  # first, since the reader of a pipe may stop early
        write_report(result, Path(page), ".html")
    if as_json:
        click.echo(result.to_json().encode())
    else:
        echo(str(result).splitlines())
    return result.exit_status
