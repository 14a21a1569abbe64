"""`samerun diff`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from samerun.cli.terminal import echo, warnings_as_lines
from samerun.progress import progress_bar

if TYPE_CHECKING:
    from samerun.comparison.result import Comparison

F = TypeVar("F", bound=Callable[..., Any])


def tolerance_options(command: F) -> F:
    """Add the options that say what counts as a difference."""
    for option in reversed(
        [
            click.option(
                "--exact", is_flag=True, help="Accept only entries that match bit for bit."
            ),
            click.option(
                "--rtol", type=float, help="Allow |c - r| <= atol + rtol * |r| for each element."
            ),
            click.option("--atol", type=float, help="See --rtol. A missing one is 0."),
            click.option(
                "--ignore", multiple=True, metavar="GLOB", help="Leave out these entries."
            ),
        ]
    ):
        command = option(command)
    return command


@click.command()
@click.argument("reference")
@click.argument("candidate")
@tolerance_options
@click.option("--rename", metavar="FILE", help="Map the candidate's names to the reference's.")
@click.option("--json", "as_json", is_flag=True, help="Print every finding, as JSON.")
@click.option("--markdown", is_flag=True, help="Print a comment for a pull request.")
@click.option("--html", "page", metavar="FILE", help="Also write a page that works offline.")
def diff(
    reference: str, candidate: str, as_json: bool, markdown: bool, page: str | None, **options: Any
) -> int:
    """Compare two runs or files. Exit with 0 if the same, 1 if not, 2 if it cannot tell."""
    from samerun.comparison.compare import compare
    from samerun.report.saving import check_target, write_report

    if as_json and markdown:
        raise click.UsageError("--json and --markdown both print the result; give one of them")
    if page is not None:
        check_target(Path(page))
    with progress_bar("Comparing") as progress, warnings_as_lines():
        comparison = compare(reference, candidate, progress=progress, **options)
    if markdown:
        from samerun.report.markdown import render_markdown

        click.echo(render_markdown(comparison).encode(), nl=False)
    else:
        print_comparison(comparison, as_json)
    if page is not None:
        write_report(comparison, Path(page), ".html")
    return comparison.exit_status


def print_comparison(comparison: "Comparison", as_json: bool) -> int:
    """Print the report or the JSON, and return the exit status."""
    if as_json:
        click.echo(comparison.to_json().encode())
    else:
        echo(str(comparison).splitlines())
    return comparison.exit_status
