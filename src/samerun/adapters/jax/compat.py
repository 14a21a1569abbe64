"""Every private name of JAX that samerun uses. Importing this raises if one is missing.

`jax.debug.callback` is public, but it cannot keep values in order on several devices, unrolls a
`vmap` into one callback for each sample, and sees no gradients.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

jax: Any = import_module("jax")
core: Any = import_module("jax.extend.core")
ad, batching, mlir, partial_eval = (
    import_module(f"jax.interpreters.{name}") for name in ("ad", "batching", "mlir", "partial_eval")
)
_effects, _ad, _callback = (
    import_module(f"jax._src.{name}") for name in ("effects", "interpreters.ad", "callback")
)

EFFECT_SETS = [
    _effects.ordered_effects,
    _effects.shardable_ordered_effects,
    _effects.lowerable_effects,
    _effects.control_flow_allowed_effects,
    _effects.custom_derivatives_allowed_effects,
    _effects.remat_allowed_effects,
    _effects.partial_eval_kept_effects,
]
"""An effect in all of these keeps its order, and is allowed under every transformation."""

accumulating_transposes = _ad.fancy_transposes
"""Rules that get the running sum of each operand's gradient, and so can read it as it grows."""
Accumulator = _ad.ValAccum
"""That sum: `val` holds it, and `accum` adds a term."""

callback_sharding = _callback._callback_op_sharding
"""Places a host callback on one device or, inside `shard_map`, on each."""
hlo: Any = import_module("jax._src.lib.mlir.dialects").hlo
"""For `partition_id`, which tells the devices of a `shard_map` apart."""

dispatch: Any = import_module("jax._src.pjit")
EXECUTE, LOWER = "_pjit_call_impl_python", "_resolve_and_lower"
"""The functions of `dispatch` that run and lower a jitted function. One with an ordered effect
never takes the C++ fast path, so each of its calls passes the first."""

while_p = import_module("jax.extend.core.primitives").while_p
trace_state: Callable[[], Any] = core.get_opaque_trace_state

for _name, _needed in ((EXECUTE, {"donated_invars", "name"}), (LOWER, {"lowering_parameters"})):
    if not {"jaxpr", *_needed} <= inspect.signature(getattr(dispatch, _name)).parameters.keys():
        raise ImportError(f"jax._src.pjit.{_name} takes other arguments")
