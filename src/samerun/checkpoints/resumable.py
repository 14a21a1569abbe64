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

    Each `for` loop over it goes on where the last one stopped, or starts the next epoch. Neither
    the order nor a random augmentation depends on the number of workers.

    Args:
        loader: The DataLoader. Its own sampler, batching and collation are used.
        seed: With the epoch, it decides the order and the seed under which each sample is loaded.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> loader = samerun.resumable(DataLoader(range(6), batch_size=2))
        >>> next(iter(loader))
        tensor([0, 1])
        >>> samerun.Checkpoint("ckpt", loader=loader).save(1)
        >>> fresh = samerun.resumable(DataLoader(range(6), batch_size=2))  # as after a restart
        >>> samerun.Checkpoint("ckpt", loader=fresh).restore()
        1
        >>> list(fresh)
        [tensor([2, 3]), tensor([4, 5])]
    """
    if "torch.DataLoader" not in ancestry(type(loader)):
        raise UsageError(f"resumable takes a torch DataLoader, not a {type(loader).__name__}")
    from samerun.adapters.torch.loaders import ResumableLoader

    return ResumableLoader(loader, operator.index(seed))
