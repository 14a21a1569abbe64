"""Asserting that two things are the same."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from samerun.adapters.nests import is_distributed, leaves
from samerun.comparison.compare import compare
from samerun.comparison.result import Comparison, Mismatch
from samerun.core.run import Run
from samerun.storage.in_memory import nest_run


def assert_same(reference: Any, candidate: Any, **options: Any) -> Comparison:
    """Raise `Mismatch` unless the two are `identical` or `close`; return their comparison.

    Each is a tensor or a nest of them, a `Run`, or the path of a run or file. The options are
    those of `compare`. With sharded DTensors, every rank must make the call.

    Args:
        reference: The values that are taken to be right.
        candidate: The values that are checked against them.
        options: Such as `exact=True` or `rtol=1e-3`.

    Example:
        >>> import numpy as np
        >>> ones = np.ones(3, np.float32)
        >>> samerun.assert_same({"x": ones}, {"x": ones + 1e-7}).verdict
        'close'
    """
    __tracebackhide__ = True
    one, other = (
        side if isinstance(side, str | os.PathLike | Run) else nest_run(side, label)
        for side, label in ((reference, "reference"), (candidate, "candidate"))
    )
    comparison = compare(one, other, **options)
    sharded = [
        leaf
        for side in (reference, candidate)
        for _, leaf in leaves("", side)
        if is_distributed(leaf)
    ]
    if ranks := sorted({r for leaf in sharded for r in _holders(leaf)}):
        comparison = _with_other_ranks(comparison, ranks)
    if comparison.exit_status:
        raise Mismatch(comparison)
    return comparison


def _holders(tensor: Any) -> list[int]:
    """Return the ranks that hold a DTensor's parts, or none if this rank holds all of it."""
    whole = all(placement.is_replicate() for placement in tensor.placements)
    return (
        []
        if whole or tensor.device_mesh.size() == 1
        else tensor.device_mesh.mesh.flatten().tolist()
    )


def _with_other_ranks(comparison: Comparison, ranks: list[int]) -> Comparison:
    """This rank has compared its own shards. The tensors are the same only if all ranks' are."""
    from samerun.adapters.torch.agreeing import answers_of

    caller = sys._getframe(2)
    place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
    answers = answers_of(place, comparison.verdict, ranks)
    order: list[Any] = ["identical", "close", None, "inconclusive", "different"]
    worst = max(answers.values(), key=order.index)
    if order.index(worst) <= order.index(comparison.verdict):
        return comparison
    others = ", ".join(str(rank) for rank, answer in answers.items() if answer == worst)
    outcome = f"are {worst}" if worst else "are unchecked, as assert_same was not called there"
    note = f"The shards of rank {others} {outcome}."
    verdict: Any = worst or "inconclusive"
    return replace(comparison, verdict=verdict, not_covered=[*comparison.not_covered, note])
