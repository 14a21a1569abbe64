"""Values inside JAX's and TensorFlow's graphs, which exist only when the graph runs."""

import sys
from collections.abc import Callable
from typing import Any

from samerun.frameworks.objects import ancestry
from samerun.frameworks.values import Gap


def when_known(leaf: Any, receive: Callable[[Any], None]) -> None:
    """Call `receive` with a leaf's value: now or, in a traced function, each time that runs."""
    names = ancestry(type(leaf))
    if "jax.Tracer" in names:
        sys.modules["jax"].debug.callback(receive, leaf, ordered=True)
        return
    tf = (
        sys.modules.get("tensorflow")
        if names & {"tensorflow.Tensor", "tensorflow.Variable"}
        else None
    )
    if tf is None or "tensorflow.EagerTensor" in names or tf.executing_eagerly():
        finish_pending()  # so that it takes its place after what earlier graphs logged
        receive(leaf)
    elif tf.__internal__.get_enclosing_xla_context() is not None:
        receive(Gap("it is inside a tf.function with jit_compile=True"))
    else:
        tf.numpy_function(receive, [leaf], [])


def finish_pending() -> None:
    """Wait until the JAX functions that have been called have delivered their values."""
    if barrier := getattr(sys.modules.get("jax"), "effects_barrier", None):
        barrier()


def retrace() -> None:
    """Make JAX trace its functions again: one that was traced outside a recording logs nothing."""
    if clear := getattr(sys.modules.get("jax"), "clear_caches", None):
        clear()
