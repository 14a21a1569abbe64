"""`samerun across`."""

import tempfile
from pathlib import Path
from typing import Any

import click

from samerun.cli.component import arguments_of, component_of
from samerun.cli.diff import print_comparison, tolerance_options
from samerun.cli.terminal import aside


@click.command()
@click.argument("target", metavar="FILE.py:FUNCTION")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "--env", "environments", multiple=True, metavar="ENV",
    help="Requirements, or the path of an existing environment. Give it twice.",
)  # fmt: skip
@click.option("-o", "--output", metavar="DIR", help="Keep the runs, as DIR/first and DIR/second.")
@tolerance_options
@click.option("--json", "as_json", is_flag=True, help="Print every finding, as JSON.")
def across(
    target: str,
    words: tuple[str, ...],
    environments: tuple[str, ...],
    output: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Run one function in two environments, and compare what it computes."""
    from samerun.comparison.compare import compare
    from samerun.comparison.policy.limits import Tolerance
    from samerun.components.errors import ComponentError
    from samerun.workflows.across import record_in_each

    if len(environments) != 2:
        raise click.UsageError('give --env twice, as in --env "numpy==1.26.4" --env "numpy==2.4.6"')
    Tolerance(options["exact"], options["rtol"], options["atol"])
    made = component_of(target)
    arguments = arguments_of(made, words)
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        try:
            runs = record_in_each(made, arguments, environments, Path(output or scratch), aside)
        except ComponentError as error:
            click.echo(error, err=True)
            return 2
        return print_comparison(compare(*runs, **options), as_json)
