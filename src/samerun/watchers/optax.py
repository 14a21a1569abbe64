"""optax's updates. One watcher serves every library that is built on JAX."""

from samerun.watchers.jax.watcher import JaxWatcher

WATCHER = JaxWatcher
