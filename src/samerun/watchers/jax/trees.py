"""Naming the leaves of JAX's pytrees."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samerun.adapters.jax.compat import jax
from samerun.watchers._shared import join


def key_name(key: Any) -> str:
    """Return one key of a pytree path as text."""
    return str(jax.tree_util.keystr((key,), simple=True))


def named_leaves(
    name: str, tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield `(name.key.0, leaf)` for each leaf, None included. A dict keeps its own order."""
    if type(tree) is dict:
        for key, item in tree.items():
            yield from named_leaves(join(name, str(key)), item, is_leaf)
        return
    found, _ = jax.tree_util.tree_flatten_with_path(tree, lambda x: x is None or is_leaf(x))
    for path, leaf in found:
        yield join(name, *map(key_name, path)), leaf


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is an array that JAX can compute with."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16"
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.float0


def is_inexact(array: Any) -> bool:
    """Whether an array can have a gradient."""
    return bool(jax.dtypes.issubdtype(array.dtype, jax.numpy.inexact))
