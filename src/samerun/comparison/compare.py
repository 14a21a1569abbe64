"""Comparing two runs, or the ranks of one, step by step."""

from __future__ import annotations

import os
from collections.abc import Container, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Literal

from samerun.comparison.align.alignment import Alignment
from samerun.comparison.align.choice import pairing_for
from samerun.comparison.align.rename import Renames
from samerun.comparison.align.steps import Replicas, StepPairing
from samerun.comparison.noise_check import noise_flaw
from samerun.comparison.pipeline import Pipeline, Progress, advance_within
from samerun.comparison.policy.limits import Tolerance
from samerun.comparison.result import Comparison
from samerun.comparison.runners.local import Measured
from samerun.core.errors import UsageError
from samerun.core.globs import Globs
from samerun.core.run import Run
from samerun.storage.opening import RunLike, open_run
from samerun.storage.verifying import verify_run

Runner = Literal["local", "ray"]


def compare(
    reference: RunLike,
    candidate: RunLike,
    *,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] | str = (),
    rename: Renames | None = None,
    progress: Progress | None = None,
    first: bool = False,
    gather: bool = False,
    runner: Runner = "local",
    address: str | None = None,
    noise: RunLike | Iterable[RunLike] = (),
    verify: bool = False,
    align: bool = False,
) -> Comparison:
    """Say whether two runs are the same and, if not, where they first differ.

    Each is a run folder, a TensorDumper folder, or a safetensors, NumPy or torch file.

    Args:
        reference: The run that is taken to be right.
        candidate: The run that is checked against it.
        exact: Accept only entries that match bit for bit.
        rtol, atol: Use NumPy's rule, `|c - r| <= atol + rtol * |r|`, in place of the default
            tolerance. A missing one is 0.
        ignore: Globs on the names of entries to leave out.
        rename: A dict, or a YAML or JSON file, that maps the candidate's name prefixes to the
            reference's. `*` stands for one part. Or a file that `--save-alignment` wrote.
        progress: Called from time to time with the share of the work that is done.
        first: Stop at the first difference.
        gather: Compare each run's ranks as one process. Sharded runs of unequal world sizes
            always are.
        runner: With `ray`, a cluster reads the tensors: the one at `address` or `RAY_ADDRESS`,
            or else a local one.
        address: The Ray cluster's address.
        noise: One or more reruns of the reference, recorded with `dither`. An error within a few
            times their distance from the reference counts as rounding.
        verify: First check every stored tensor against its hash.
        align: Pair weights, tensors, samples and steps by their values, for runs whose names,
            layouts or batches differ.

    Example:
        >>> for path, loss in [("runs/a", 0.25), ("runs/b", 0.5)]:
        ...     with samerun.record(path):
        ...         samerun.log("loss", loss)
        >>> samerun.compare("runs/a", "runs/b").verdict
        'different'
        >>> samerun.compare("runs/a", "runs/b", atol=0.3).verdict
        'close'
    """
    rule, ignored = Tolerance(exact, rtol, atol), Globs(ignore)
    pairing = pairing_for(reference, candidate, rename, gather, align)
    for run in pairing.runs if verify else ():
        verify_run(run)
    refuse_dithered(pairing.runs)
    reruns = open_noise_runs(pairing.runs[0], noise, rule, ignored)
    return compare_steps(pairing, rule, ignored, progress, None, first, runner, address, reruns)


def refuse_dithered(runs: Iterable[Run]) -> None:
    """Raise if a run that is to be compared has had noise added."""
    for run in runs:
        if run.coverage and run.coverage.dither is not None:
            raise UsageError(
                f"{run.path} is dithered, so it only measures noise. Give it as --noise."
            )


def open_noise_runs(
    reference: Run, noise: RunLike | Iterable[RunLike], rule: Tolerance, ignored: Globs
) -> list[Run]:
    """Open noise runs, and raise unless each is the reference's own program on its own data."""
    given = [noise] if isinstance(noise, str | os.PathLike | Run) else list(noise or ())
    if given and not rule.default:
        raise UsageError(
            "noise widens the default tolerance; it does not go with exact, rtol or atol"
        )
    runs = [open_run(run) for run in given]
    for run in runs:
        if flaw := noise_flaw(reference, run, partial(_against, reference, run, rule, ignored)):
            raise UsageError(
                f"{run.path} is no noise run of {reference.path}: {flaw}. "
                "Record the reference's own command again, with --dither."
            )
    return runs


def _against(reference: Run, run: Run, rule: Tolerance, ignored: Globs) -> Comparison:
    steps = {step for steps in reference.steps.values() for step in steps}
    return compare_steps(StepPairing(reference, run), rule, ignored, steps=steps)


def compare_ranks(
    run: RunLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] | str = (),
    progress: Progress | None = None,
    first: bool = False,
    runner: Runner = "local",
    address: str | None = None,
) -> Comparison:
    """Say whether the replicas of a distributed run hold the same weights in every step.

    They must match bit for bit, unless `rtol` or `atol` is given. The options are `compare`'s.

    Args:
        run: The folder that the ranks of one job recorded into.
        rtol, atol, ignore, progress, first, runner, address: As in `compare`.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", 0.25)
        >>> samerun.compare_ranks("runs/a").verdict  # one process has no replicas
        'inconclusive'
    """
    rule = Tolerance(rtol is None and atol is None, rtol, atol)
    return compare_steps(Replicas(run), rule, Globs(ignore), progress, None, first, runner, address)


def compare_steps(
    pairing: StepPairing,
    rule: Tolerance,
    ignored: Globs,
    progress: Progress | None = None,
    steps: Container[int] | None = None,
    first: bool = False,
    runner: Runner = "local",
    address: str | None = None,
    noise: Sequence[Run] = (),
) -> Comparison:
    """Do what `compare` does, for all steps or only for `steps`."""
    if runner not in ("local", "ray") or (address is not None and runner != "ray"):
        raise UsageError(f"runner must be 'local' or, as an address needs, 'ray'; not {runner!r}")
    chosen = [step for step in pairing.steps if steps is None or step in steps]
    with Pipeline(pairing, rule, ignored, first, noise) as pipeline:
        read = (
            (done, [pairing.align(match, ignored) for match in matches])
            for done, step in enumerate(chosen)
            for matches in pairing.stretches(step)
        )
        work: Generator[tuple[int, list[Alignment], Measured], None, None]
        work = ((done, aligned, {}) for done, aligned in read)
        if runner == "ray":
            from samerun.comparison.runners.on_ray import measured_on_ray

            work = measured_on_ray(read, rule.bounds, address)
        with closing(work):
            for done, aligned, known in work:
                advance = partial(advance_within, progress, done, len(chosen))
                pipeline.add(chosen[done], aligned, known, advance)
                if pipeline.stopped:
                    break
        return pipeline.conclude()
