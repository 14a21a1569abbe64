"""Comparing two runs, or the ranks of one, step by step."""

from __future__ import annotations

from collections.abc import Container, Generator, Iterable
from contextlib import closing
from typing import Literal

from samerun.comparison.comparer import Comparer, Progress
from samerun.comparison.judging import Judged
from samerun.comparison.lineup import Lineup, Replicas
from samerun.comparison.pairing import Match
from samerun.comparison.renaming import Renames
from samerun.comparison.result import Comparison
from samerun.comparison.tolerance import Rule
from samerun.errors import UsageError
from samerun.store.globs import Globs
from samerun.store.opening import RunLike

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
) -> Comparison:
    """Say whether two runs are the same and, if not, where they first differ.

    Each is a run folder, a TensorDumper folder, or a safetensors, NumPy or torch file.

    Args:
        exact: Accept only entries that match bit for bit.
        rtol, atol: Use NumPy's rule, `|c - r| <= atol + rtol * |r|`, in place of the default
            tolerance. A missing one is 0.
        ignore: Globs on the names of entries to leave out.
        rename: A dict, or a YAML or JSON file, that maps the candidate's name prefixes to the
            reference's. `*` stands for one part.
        progress: Called from time to time with the share of the work that is done.
        first: Stop at the first difference.
        gather: Compare each run's ranks as one process. Sharded runs of unequal world sizes
            always are.
        runner: With `ray`, a cluster reads the tensors: the one at `address` or `RAY_ADDRESS`,
            or else a local one.
    """
    rule, ignored = Rule(exact, rtol, atol), Globs(ignore)
    lineup = Lineup(reference, candidate, rename, gather)
    return compare_lineup(lineup, rule, ignored, progress, None, first, runner, address)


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
    """
    rule = Rule(rtol is None and atol is None, rtol, atol)
    return compare_lineup(
        Replicas(run), rule, Globs(ignore), progress, None, first, runner, address
    )


def compare_lineup(
    lineup: Lineup,
    rule: Rule,
    ignored: Globs,
    progress: Progress | None = None,
    steps: Container[int] | None = None,
    first: bool = False,
    runner: Runner = "local",
    address: str | None = None,
) -> Comparison:
    """Do what `compare` does, for all steps or only for `steps`."""
    if runner not in ("local", "ray") or (address is not None and runner != "ray"):
        raise UsageError(f"runner must be 'local' or, as an address needs, 'ray'; not {runner!r}")
    chosen = [step for step in lineup.steps if steps is None or step in steps]
    with Comparer(lineup, rule, ignored, first) as comparer:
        read = (
            (done, matches)
            for done, step in enumerate(chosen)
            for matches in lineup.stretches(step)
        )
        work: Generator[tuple[int, list[Match], Judged], None, None]
        work = ((done, matches, {}) for done, matches in read)
        if runner == "ray":
            from samerun.comparison.on_ray import judged_on_ray

            work = judged_on_ray(read, rule, ignored, lambda: comparer.same_gradients, address)
        with closing(work):
            for done, matches, judged in work:

                def advance(share: float, done: int = done) -> None:
                    if progress is not None:
                        progress((done + share) / len(chosen))

                comparer.add(chosen[done], matches, judged, advance)
                if comparer.stopped:
                    break
        return comparer.conclude()
