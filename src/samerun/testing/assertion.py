"""Asserting that two things are the same."""

import os
from typing import Any

from samerun.comparison.compare import compare
from samerun.comparison.result import Comparison, Mismatch
from samerun.core.run import Run
from samerun.storage.in_memory import nest_run


def assert_same(reference: Any, candidate: Any, **options: Any) -> Comparison:
    """Raise `Mismatch` unless the two are `identical` or `close`; return their comparison.

    Each is a tensor or a nest of them, a `Run`, or the path of a run or file. The options are
    those of `compare`.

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
    if comparison.exit_status:
        raise Mismatch(comparison)
    return comparison
