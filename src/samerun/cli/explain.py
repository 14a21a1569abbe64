"""`samerun explain`."""

from pathlib import Path
from typing import Any

import click

from samerun.cli.diff import print_comparison
from samerun.cli.terminal import aside, warnings_as_lines


@click.command()
@click.argument("commands", nargs=-1, metavar='"REFERENCE COMMAND" ["CANDIDATE COMMAND"]')
@click.option("--rev", metavar="REV", help="Take the reference from this git revision.")
@click.option("--bisect", is_flag=True, help="Also find the first commit that differs.")
@click.option(
    "--stop-after", type=click.IntRange(1), default=10, metavar="N", help="Steps to compare [10]."
)
@click.option("-o", "--output", metavar="DIR", help="Keep the runs in this folder.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Leave out these entries.")
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="For each run."
)
@click.option("--json", "as_json", is_flag=True, help="Print every finding, as JSON.")
@click.option("--markdown", is_flag=True, help="Print a comment for a pull request.")
@click.option("--html", "page", metavar="FILE", help="Also write a page that works offline.")
def explain(
    commands: tuple[str, ...], as_json: bool, markdown: bool, page: str | None, **options: Any
) -> int:
    """Run two commands, and name the line where they part. Each runs several times, side effects
    included. Exit with 0 if the same, 1 if not, 2 if it cannot tell."""
    from samerun.report.diff.markdown import render_markdown
    from samerun.report.saving import check_target, write_report
    from samerun.workflows import explain as workflow

    if as_json and markdown:
        raise click.UsageError("--json and --markdown both print the result; give one of them")
    if len(commands) not in (1, 2):
        raise click.UsageError('put each command in quotes: "python old.py" "python new.py"')
    if page is not None:
        check_target(Path(page))
    with warnings_as_lines():
        comparison = workflow.explain(*commands, progress=aside, **options)
    if page is not None:
        write_report(comparison, Path(page), ".html")
    if not markdown:
        return print_comparison(comparison, as_json)
    click.echo(render_markdown(comparison).encode(), nl=False)
    return comparison.exit_status
