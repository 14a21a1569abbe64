"""`samerun record`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from samerun.cli.diff import tolerance_options
from samerun.core.errors import CommandError

if TYPE_CHECKING:
    from samerun.recording.launcher import Program


class ProgramCommand(click.Command):
    """A command whose own options end at the script, or at `-m MODULE`, as Python's do."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in ("-m", "--"):
            at += 2 if args[at] in valued else 1
        if args[at : at + 1] == ["-m"] and len(args) > at + 1:
            args = [*args[: at + 2], "--", *args[at + 2 :]]
        return super().parse_args(ctx, args)


def program_of(module: str | None, words: tuple[str, ...]) -> "Program":
    """Return the program that the command line names, checked to exist."""
    from samerun.recording.launcher import Program

    if module is None and not words:
        raise click.UsageError("name a script to run, or a module with -m")
    program = Program(module, words, True) if module is not None else Program(words[0], words[1:])
    program.check()
    return program


@click.command(cls=ProgramCommand)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder for the run.")
@click.option("--overwrite", is_flag=True, help="Replace a run that is already there.")
@click.option(
    "--level",
    type=click.Choice(["auto", "full", "digest"]),
    default="auto",
    help="Keep tensors until the budget is spent (default), always, or never.",
)
@click.option("--budget", default="2GB", metavar="SIZE", help="Tensor data kept under auto [2GB].")
@click.option("--steps", metavar="A:B", help="Keep these steps in full, the others as digests.")
@click.option(
    "--flight-recorder", is_flag=True, help="Keep digests, and in full the call that makes a NaN."
)
@click.option("--include", multiple=True, metavar="GLOB", help="Record only these entries.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Do not record these entries.")
@click.option(
    "--depth", type=click.IntRange(0), metavar="N", help="Record modules down to N; the root is 0."
)
@click.option("--eager", is_flag=True, help="Run compiled code eagerly, to see inside it.")
@click.option(
    "--dither", is_flag=True, help="Add one rounding of noise at each module, for --noise."
)
@click.option(
    "--dither-seed", type=click.IntRange(1), metavar="N", help="--dither with another seed."
)
@click.option(
    "--ops", multiple=True, metavar="GLOB", help="Record each operation inside these modules."
)
@click.option("--widen", is_flag=True, help="Run half-precision code in float32.")
@click.option(
    "--stop-after", type=click.IntRange(1), metavar="N", help="End the program after N steps."
)
@click.option("--exec", metavar="COMMAND", help="Record the Python processes of this command.")
@click.option("--replay", metavar="DIR", help="Judge each module on this run's inputs.")
@click.option(
    "--against",
    metavar="DIR",
    help="Stop at the first difference from this run, as the tolerance options define it.",
)
@click.option(
    "--alone", is_flag=True, help="Record as one process, whatever RANK and WORLD_SIZE say."
)
@tolerance_options
@click.option("-m", "module", metavar="MODULE", help="Run a module, as python -m does.")
@click.argument("words", nargs=-1, metavar="SCRIPT [ARGS]...")
def record(
    output: str, module: str | None, words: tuple[str, ...], alone: bool, **options: Any
) -> Callable[[], None] | int:
    """Run a script unchanged, and record what its models compute."""
    from samerun.recording import recording
    from samerun.recording.launcher import launch

    options["dither"] = options.pop("dither_seed") or options["dither"]
    # By identity, since a tolerance of 0 is one that was given.
    given = {k: v for k, v in options.items() if v is not None and v is not False and v != ()}
    if "exec" in given:
        if module is not None or words:
            raise click.UsageError('--exec takes the whole command in quotes: --exec "python a.py"')
        return _execute(output, given)
    program = program_of(module, words)
    started = recording.record(output, per_rank=not alone, **given).__enter__()

    def run() -> None:
        launch(program, started)
        if started.comparison is not None:
            click.echo(started.comparison, err=True)
            sys.exit(started.comparison.exit_status)

    return run


def _execute(output: str, options: dict[str, Any]) -> int:
    """Return the command's own exit status, as a shell would give it."""
    from samerun.recording import recording

    try:
        recording.record(output, **options)
    except CommandError as error:
        click.echo(f"samerun: {error}", err=True)
        return 128 - error.status if error.status < 0 else error.status or 2
    return 0
