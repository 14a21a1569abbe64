"""`samerun precision`."""

from typing import Any

import click

from samerun.cli.diff import print_comparison
from samerun.cli.health import announce
from samerun.cli.terminal import warnings_as_lines


@click.command()
@click.argument("command", metavar='"COMMAND"')
@click.option("--json", "as_json", is_flag=True, help="Print each module's error, as JSON.")
@click.option(
    "--stop-after", type=click.IntRange(1), default=1, metavar="N", help="Run N steps [1]."
)
@click.option("-o", "--output", metavar="DIR", help="Keep the two runs in this folder.")
def precision(command: str, as_json: bool, **options: Any) -> int:
    """Find where half precision is not enough. Exit with 1 if a module loses too much."""
    from samerun.workflows.precision import precision

    with warnings_as_lines():
        result = precision(command, announce=announce, **options)
    return print_comparison(result, as_json)
