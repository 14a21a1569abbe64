"""`samerun show`."""

import click

from samerun.cli.terminal import echo


@click.command()
@click.argument("run")
@click.option("--steps", metavar="A:B", help="List these steps, however long they are.")
@click.option("--include", multiple=True, metavar="GLOB", help="List only these entries.")
def show(run: str, steps: str | None, include: tuple[str, ...]) -> None:
    """List what a run holds."""
    from samerun.core.globs import Globs
    from samerun.recording.options import parse_steps
    from samerun.report.run.listing import render_listing
    from samerun.storage.opening import open_run

    echo(render_listing(open_run(run), parse_steps(steps), Globs(include)))
