"""Taps: operations that hand values to the host, in program order, under any transformation.

A tap has no result, so no value of the user's program passes through one.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samerun.adapters.jax import compat, execution
from samerun.adapters.jax.compat import jax
from samerun.core.dtypes import Array

Axes = tuple[tuple[int, ...], ...]
"""For each operand, the axis that each `vmap` around it maps, outermost first."""


class Value(NamedTuple):
    """A tapped array. Its first `mapped` axes are those of devices and `vmap`s, outermost first."""

    array: Array
    mapped: int = 0
    per_device: bool = False

    def samples(self) -> list[Array]:
        """Return what each device and each sample of a `vmap` saw."""
        return [self.array[(*at, ...)] for at in np.ndindex(self.array.shape[: self.mapped])]

    def replica(self) -> Array:
        """Return the array, without the axis of devices if all of them hold the same."""
        if self.per_device and len({part.tobytes() for part in self.array}) == 1:
            return self.array[0, ...]
        return self.array


Receiver = Callable[[list[Value]], None]


def tap(receive: Receiver, values: Sequence[Any], axes: Axes | None = None) -> None:
    """Call `receive` with the arrays `values`: now or, in a traced function, each time it runs."""
    execution.install()
    plain = [jax.random.key_data(v) if is_key(v) else v for v in values]
    tap_p.bind(*plain, target=_Target(receive), axes=axes or ((),) * len(plain))


def why_unreachable() -> str | None:
    """Return why no tap can stand at this point of the program, or None if one can."""
    mesh = jax.sharding.get_abstract_mesh()
    if 0 < len(mesh.manual_axes) < len(mesh.axis_names):  # XLA aborts on an ordered callback there
        return "it is inside a shard_map over only some axes of its mesh"
    return None


def is_key(value: Any) -> bool:
    """Whether an array holds typed random keys, which NumPy cannot."""
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def primitive(name: str) -> Any:
    """Make an operation without results, which keeps its place under every transformation."""
    made = compat.core.Primitive(name)
    made.multiple_results = True
    made.def_effectful_abstract_eval(lambda *_, **__: ([], {execution.EFFECT}))
    compat.batching.primitive_batchers[made] = partial(_batch, made)
    compat.partial_eval.partial_eval_jaxpr_custom_rules[made] = _run_once
    execution.PRIMITIVES.add(made)
    return made


def _batch(operation: Any, values: Any, dims: Any, *, axes: Axes, **params: Any) -> Any:
    axes = tuple(old if dim is None else (dim, *old) for dim, old in zip(dims, axes, strict=True))
    return operation.bind(*values, axes=axes, **params), []


def _run_once(_: object, unknown: list[bool], ready: list[bool], equation: Any) -> Any:
    """Under `jax.checkpoint`, run in the first pass and not in the recomputation too."""
    if any(unknown):
        needed = [var for var, there in zip(equation.invars, ready, strict=True) if not there]
        return None, equation, [], [], needed
    return equation, None, [], [], []


class _Target:
    """Where a tap's values go. Inside `shard_map` it waits until each device has sent its own."""

    def __init__(self, receive: Receiver) -> None:
        self._receive = receive
        self._waiting: dict[int, deque[Sequence[Array]]] = defaultdict(deque)

    def __repr__(self) -> str:
        return "samerun"

    def deliver(self, axes: Axes, arrays: Sequence[Array]) -> None:
        self._receive([_in_front(*item) for item in zip(arrays, axes, strict=True)])

    def gather(self, axes: Axes, devices: int, device: int, arrays: Sequence[Array]) -> None:
        with _gathering:
            self._waiting[device].append(arrays)
            _incomplete[self] = axes
            if sum(map(bool, self._waiting.values())) >= devices:
                self.flush(axes)

    def flush(self, axes: Axes) -> None:
        parts = [queue.popleft() for _, queue in sorted(self._waiting.items()) if queue]
        if not any(self._waiting.values()):
            del _incomplete[self]
        stacked = (
            _in_front(np.stack(arrays), (0, *own))._replace(per_device=True)
            for own, *arrays in zip(axes, *parts, strict=True)
        )
        self._receive(list(stacked))


_gathering = threading.RLock()
_incomplete: dict[_Target, Axes] = {}


def _flush_incomplete() -> None:
    """Deliver what only some devices sent, from a branch that the others did not take."""
    with _gathering:
        while _incomplete:
            target, axes = next(iter(_incomplete.items()))
            execution.guarded(partial(target.flush, axes), even_after_error=True)


def _in_front(array: Array, axes: tuple[int, ...]) -> Value:
    for done, axis in enumerate(axes):
        array = np.moveaxis(array, axis + done, done) if axis else array
    return Value(array, len(axes))


def _run_eagerly(*values: Any, target: _Target, axes: Axes) -> list[Any]:
    execution.wait()
    target.deliver(axes, [host_array(value) for value in values])
    return []


def host_array(value: Any) -> Array:
    """Return an array's values, even if NumPy cannot hold its dtype."""
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def _lower(context: Any, *operands: Any, target: _Target, axes: Axes) -> Any:
    place, avals = context.module_context.axis_context, list(context.avals_in)
    if not isinstance(place, compat.mlir.SPMDAxisContext):

        def send(*arrays: Array) -> tuple[()]:
            return execution.guarded(partial(target.deliver, axes, arrays))

    else:
        local = max(place.mesh.size // jax.process_count(), 1)
        operands = (compat.hlo.partition_id(), *operands)
        avals.insert(0, jax.core.ShapedArray((), np.uint32))

        def send(*arrays: Array) -> tuple[()]:
            device = int(arrays[0])
            return execution.guarded(partial(target.gather, axes, local, device, arrays[1:]))

    _, token, _ = compat.mlir.emit_python_callback(
        context.replace(avals_in=avals), send, context.tokens_in.get(execution.EFFECT), operands,
        avals, [], has_side_effect=True, sharding=compat.callback_sharding(place, None, []),
    )  # fmt: skip
    tokens = compat.mlir.TokenSet({execution.EFFECT: token})
    context.set_tokens_out(context.tokens_in.update_tokens(tokens))
    return []


tap_p = primitive("samerun_tap")
tap_p.def_impl(_run_eagerly)
compat.mlir.register_lowering(tap_p, _lower, cacheable=False)
compat.ad.primitive_jvps[tap_p] = lambda values, _, **params: (tap_p.bind(*values, **params), [])
compat.accumulating_transposes[tap_p] = lambda *_, **__: None
execution.after_each_call.append(_flush_incomplete)
