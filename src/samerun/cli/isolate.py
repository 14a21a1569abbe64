"""`samerun isolate`."""

import click


@click.command()
@click.argument("run")
@click.argument("module")
@click.option("-o", "--output", required=True, metavar="DIR", help="An empty folder for the case.")
@click.option("--step", type=int, help="The default is the first that holds the module in full.")
@click.option("--call", type=int, default=0, help="Which call of the module within the step.")
@click.option("--model", default="model", help="The watched model that holds the module.")
@click.option("--rank", type=int, help="The default is the lowest that holds the module in full.")
def isolate(
    run: str, module: str, output: str, step: int | None, call: int, model: str, rank: int | None
) -> None:
    """Write a module's inputs, weights and expected output, with a script that runs it."""
    from pathlib import Path

    from samerun.core.text import plain
    from samerun.report.run.isolate import write_case
    from samerun.report.wording import size
    from samerun.storage.opening import open_run

    write_case(open_run(run), model, module, step, call, Path(output), rank)
    total = sum(path.stat().st_size for path in Path(output).iterdir())
    click.echo(plain(f"Wrote {size(total)}. Run it with: python {Path(output, 'run.py')}"))
