"""The PyTorch watcher: one stream of module calls, and the listeners on it."""
