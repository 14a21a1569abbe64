"""`samerun diff`."""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from samerun.cli.terminal import echo, warnings_as_lines
from samerun.report.progress import progress_bar

if TYPE_CHECKING:
    from samerun.comparison.result import Comparison

F = TypeVar("F", bound=Callable[..., Any])
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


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
            click.option(
                "--noise", multiple=True, metavar="RUN", help="A dithered rerun of the reference."
            ),
            click.option(
                "--rename", metavar="FILE", help="Map the candidate's names to the reference's."
            ),
        ]
    ):
        command = option(command)
    return command


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Nearly all that a diff builds lives until the process ends, so looking for cycles in it,
    meanwhile and at exit, is wasted time."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _load_numpy_without_threads() -> None:
    """OpenBLAS starts a thread for each core, and they spin for a while. A plain diff multiplies
    no large matrices, and wants those cores for its own threads."""
    if _BLAS_THREADS not in os.environ:
        os.environ[_BLAS_THREADS] = "1"
        import numpy  # noqa: F401

        del os.environ[_BLAS_THREADS]


@click.command()
@click.argument("reference")
@click.argument("candidate", required=False)
@tolerance_options
@click.option("--align", is_flag=True, help="Pair by value, where names or batches differ.")
@click.option("--save-alignment", "saved", metavar="FILE", help="Align, and write what was paired.")
@click.option("--verify", is_flag=True, help="Check every stored tensor against its hash first.")
@click.option("--first", is_flag=True, help="Stop at the first difference.")
@click.option("--across-ranks", is_flag=True, help="Compare the weights of one run's replicas.")
@click.option("--gather", is_flag=True, help="Compare each run's ranks as one process.")
@click.option(
    "--runner", type=click.Choice(["local", "ray"]), default="local", help="Where tensors are read."
)
@click.option("--address", help="A Ray cluster. Without it or RAY_ADDRESS, a local one is started.")
@click.option("--json", "as_json", is_flag=True, help="Print every finding, as JSON.")
@click.option("--markdown", is_flag=True, help="Print a comment for a pull request.")
@click.option("--html", "page", metavar="FILE", help="Also write a page that works offline.")
@_rare_garbage_collection()
def diff(
    reference: str,
    candidate: str | None,
    across_ranks: bool,
    as_json: bool,
    markdown: bool,
    page: str | None,
    saved: str | None,
    **options: Any,
) -> int:
    """Compare two runs or files. Exit with 0 if the same, 1 if not, 2 if it cannot tell."""
    options["align"] |= saved is not None
    if not options["align"]:
        _load_numpy_without_threads()
    from samerun.comparison.compare import compare, compare_ranks
    from samerun.comparison.policy.limits import Tolerance
    from samerun.storage.opening import open_run
    from samerun.storage.verifying import verify_run
    from samerun.workflows.shared_faults import with_shared_faults

    if as_json and markdown:
        raise click.UsageError("--json and --markdown both print the result; give one of them")
    if across_ranks == (candidate is not None):
        raise click.UsageError("name two runs to compare, or one with --across-ranks")
    for_two = ("rename", "gather", "noise", "align")
    if across_ranks and any(options[name] for name in for_two):
        raise click.UsageError(
            "--align, --rename, --gather and --noise are for two runs, not for --across-ranks"
        )
    Tolerance(options["exact"], options["rtol"], options["atol"])
    if page is not None or saved is not None:
        from samerun.report.saving import check_target, write_report

        for target in filter(None, (page, saved)):
            check_target(Path(target))
    with progress_bar("Comparing") as progress, warnings_as_lines():
        if candidate is not None:
            comparison = compare(reference, candidate, progress=progress, **options)
            comparison = with_shared_faults(comparison)
        else:
            options = {k: v for k, v in options.items() if k not in ("exact", *for_two)}
            if options.pop("verify"):
                verify_run(open_run(reference))
            comparison = compare_ranks(reference, progress=progress, **options)
    if saved is not None and comparison.alignment is not None:
        from samerun.comparison.align.content.saved import write_alignment

        write_alignment(comparison.alignment, Path(saved))
    if page is not None:  # first, since the reader of a pipe may stop early
        write_report(comparison, Path(page), ".html")
    if markdown:
        from samerun.report.diff.markdown import render_markdown

        click.echo(render_markdown(comparison).encode(), nl=False)
    else:
        print_comparison(comparison, as_json)
    return comparison.exit_status


def print_comparison(comparison: "Comparison", as_json: bool) -> int:
    """Print the report or the JSON, and return the exit status."""
    if as_json:
        click.echo(comparison.to_json().encode())
    else:
        echo(str(comparison).splitlines())
    return comparison.exit_status
