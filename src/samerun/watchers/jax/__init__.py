"""Watching the libraries that are built on JAX: Flax Linen, Flax NNX and Equinox, with optax."""
