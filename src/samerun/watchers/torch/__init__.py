"""The PyTorch watcher: one stream of module calls, and the listeners on it."""

import samerun.adapters.torch  # noqa: F401  First of all, since it checks the version of torch.
