"""Making a data loader resumable."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from samerun.adapters.registry import ancestry
from samerun.core.errors import UsageError

if TYPE_CHECKING:
    from samerun.adapters.torch.loaders import ResumableLoader


def resumable(loader: Any, seed: int = 0) -> ResumableLoader:
    """Wrap a torch DataLoader so that a `Checkpoint` can resume it in mid-epoch.

    Its order follows from `seed` and the epoch, and each sample is loaded under a seed of its own,
    so neither depends on the number of workers. Each pass goes on where the last one stopped.
    """
    if "torch.DataLoader" not in ancestry(type(loader)):
        raise UsageError(f"resumable takes a torch DataLoader, not a {type(loader).__name__}")
    from samerun.adapters.torch.loaders import ResumableLoader

    return ResumableLoader(loader, operator.index(seed))
