"""Saying what is wrong with one run."""

import os
from collections.abc import Callable

from samerun.core.run import Run
from samerun.storage.opening import open_run
from samerun.symptoms.examine import examine
from samerun.symptoms.result import Health


def health(
    run: str | os.PathLike[str] | Run, *, progress: Callable[[float], None] | None = None
) -> Health:
    """Say what is wrong with one run, with no reference: where a NaN is born, which weights do not
    learn, and where values leave their history.

    Args:
        run: A run's folder. Digests are enough.
        progress: Called from time to time with the share of the run that has been read.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Threshold(2, float("nan")))
        >>> with samerun.record("runs/a", level="digest") as run:
        ...     _ = run.watch(model)(torch.ones(4))
        >>> (symptom,) = samerun.health("runs/a").symptoms
        >>> symptom.kind, symptom.module, symptom.phase
        ('nonfinite', '1', 'forward')
    """
    return examine(open_run(run), progress)
