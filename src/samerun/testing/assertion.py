"""Asserting that two things are the same."""

import os
from typing import Any

from samerun.comparison.compare import compare
from samerun.comparison.result import Comparison, Mismatch
from samerun.store.loose import nest_run
from samerun.store.run import Run


def assert_same(reference: Any, candidate: Any, **options: Any) -> Comparison:
    """Raise `Mismatch` unless the two are `identical` or `close`; return their comparison.

    Each is a tensor or a nest of them, a `Run`, or the path of a run or file. The options are
    those of `compare`.
    """
    __tracebackhide__ = True
    one, other = (
        side if isinstance(side, str | os.PathLike | Run) else nest_run(side, label)
        for side, label in ((reference, "reference"), (candidate, "candidate"))
    )
    comparison = compare(one, other, **options)
    if comparison.exit_status:
        raise Mismatch(comparison)
    return comparison
