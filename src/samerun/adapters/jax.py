"""JAX's arrays, and the tracers that stand for them under `jit`."""

import sys
from collections.abc import Callable
from typing import Any

from samerun.adapters.registry import ancestry
from samerun.core.protocols import ArrayAdapter

jax: Any = sys.modules["jax"]


class JaxArrays(ArrayAdapter):
    library, is_tensor = "jax", True

    def recognises(self, cls: type) -> bool:
        return not ancestry(cls).isdisjoint({"jax.Array", "jaxlib.ArrayImpl", "jax.Tracer"})

    def from_numpy(self, array: Any, device: str) -> Any:
        return jax.numpy.asarray(array)

    def device(self, value: Any) -> str:
        return str(next(iter(value.devices())).platform)

    def when_known(self, value: Any, receive: Callable[[Any], None]) -> None:
        if "jax.Tracer" in ancestry(type(value)):
            jax.debug.callback(receive, value, ordered=True)
        else:
            receive(value)

    def start_recording(self) -> None:
        jax.clear_caches()  # a function that was traced outside a recording logs nothing

    def finish_pending(self) -> None:
        jax.effects_barrier()


ADAPTERS = [JaxArrays()]
