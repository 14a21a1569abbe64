"""`samerun show`."""

import click

from samerun.cli.terminal import echo


@click.command()
@click.argument("run")
@click.option("--steps", metavar="A:B", help="List these steps, however long they are.")
@click.option("--include", multiple=True, metavar="GLOB", help="List only these entries.")
@click.option("--verify", is_flag=True, help="Check every stored tensor against its hash.")
def show(run: str, steps: str | None, include: tuple[str, ...], verify: bool) -> None:
    """List what a run holds."""
    from samerun.core.globs import Globs
    from samerun.recording.options import parse_steps
    from samerun.report.run.listing import render_listing
    from samerun.storage.opening import open_run
    from samerun.storage.verifying import verify_run

    opened = open_run(run)
    checked = verify_run(opened) if verify else None
    echo(render_listing(opened, parse_steps(steps), Globs(include)))
    if checked is not None:
        echo([f"{checked:,} stored tensors match their hashes."])
