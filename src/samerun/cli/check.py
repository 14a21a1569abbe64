"""`samerun check`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from samerun.cli.record import ProgramCommand, program_of
from samerun.cli.terminal import aside, echo
from samerun.report.progress import progress_bar

if TYPE_CHECKING:
    from samerun.comparison.result import Comparison


@click.command(cls=ProgramCommand)
@click.option("-o", "--output", metavar="DIR", help="Keep the runs, as DIR/first and DIR/second.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Leave out these entries.")
@click.option("--eager", is_flag=True, help="Run compiled code eagerly, to see inside it.")
@click.option("--twice", is_flag=True, help="Run only twice: do not test the usual causes.")
@click.option("--json", "as_json", is_flag=True, help="Print every finding, as JSON.")
@click.option("-m", "module", metavar="MODULE", help="Run a module, as python -m does.")
@click.argument("words", nargs=-1, metavar="SCRIPT [ARGS]...")
def check(
    output: str | None,
    ignore: tuple[str, ...],
    eager: bool,
    twice: bool,
    as_json: bool,
    module: str | None,
    words: tuple[str, ...],
) -> int:
    """Run a script twice, and say whether it is deterministic or where it stops being so."""
    from samerun.comparison.compare import compare
    from samerun.workflows.check import (
        CAUSES,
        NO_CAUSE,
        confirmed_causes,
        record_twice,
        script_recorder,
    )

    program_of(module, words)
    program = ["-m", module, *words] if module is not None else ["--", *words]
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        recorder = script_recorder([*["--eager"] * eager, *program])
        runs = record_twice(recorder, Path(output or scratch))
        with progress_bar("Comparing") as progress:
            comparison = compare(*runs, exact=True, ignore=ignore, progress=progress)
        if not as_json:
            echo(_report(comparison, runs[0]))
        if comparison.verdict == "different" and not twice:
            causes = confirmed_causes(recorder, ignore, aside)
            comparison = replace(comparison, causes=tuple(CAUSES[name] for name in causes or ()))
            if not as_json:
                echo(
                    [f"Confirmed: {cause}." for cause in comparison.causes]
                    or [NO_CAUSE[causes is None]]
                )
        if as_json:
            click.echo(comparison.to_json().encode())
    return comparison.exit_status


def _report(comparison: "Comparison", run: Path) -> Iterator[str]:
    from samerun.core.description import ENVIRONMENT
    from samerun.storage.run_folder import RunFolder

    if comparison.verdict == "identical":
        yield "DETERMINISTIC: two runs gave the same bits"
    elif comparison.verdict == "different":
        yield "NOT DETERMINISTIC: two runs of the same command differ"
    yield from str(comparison).splitlines()
    environments = [
        table.arguments for table in RunFolder(run).setup.tables if table.id == ENVIRONMENT
    ]
    if comparison.first and any(e.get("torch", {}).get("seed") == "unseeded" for e in environments):
        yield "torch was not seeded when the model was first called: see torch.manual_seed."
