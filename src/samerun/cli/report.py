"""`samerun report`."""

import click

from samerun.cli.terminal import warnings_as_lines


@click.command()
@click.argument("run")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .html or a .pdf file.")
def report(run: str, output: str) -> None:
    """Write a page or a PDF of what a run logged and built."""
    from samerun.report.saving import save_report
    from samerun.storage.opening import open_run

    with warnings_as_lines():
        save_report(open_run(run), output)
