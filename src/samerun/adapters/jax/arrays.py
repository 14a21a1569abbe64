"""JAX's arrays, and the tracers that stand for them under `jit`."""

import sys
from collections.abc import Callable
from typing import Any

from samerun.adapters.jax.support import why_unsupported
from samerun.adapters.nests import Gap
from samerun.adapters.registry import ancestry
from samerun.core.protocols import ArrayAdapter

jax: Any = sys.modules["jax"]
_EXECUTION = "samerun.adapters.jax.execution"


class JaxArrays(ArrayAdapter):
    library, is_tensor = "jax", True

    def recognises(self, cls: type) -> bool:
        return not ancestry(cls).isdisjoint({"jax.Array", "jaxlib.ArrayImpl", "jax.Tracer"})

    def from_numpy(self, array: Any, device: str) -> Any:
        return jax.numpy.asarray(array)

    def device(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer):
            return str(jax.default_backend())
        return str(next(iter(value.devices())).platform)

    def when_known(self, value: Any, receive: Callable[[Any], None]) -> None:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if not isinstance(value, jax.core.Tracer):
            receive(value)
        elif why_unsupported():
            jax.debug.callback(receive, value, ordered=True)
        else:
            from samerun.adapters.jax.taps import Value, tap, why_unreachable

            def each_sample(values: list[Value]) -> None:
                for sample in values[0].samples():
                    receive(sample)

            if reason := why_unreachable():
                receive(Gap(reason))
            else:
                tap(each_sample, [value])

    def start_recording(self) -> None:
        jax.clear_caches()  # a function that was traced outside a recording logs nothing

    def finish_pending(self) -> None:
        jax.effects_barrier()
        if _EXECUTION in sys.modules:
            sys.modules[_EXECUTION].wait()

    def stop_recording(self) -> None:
        if _EXECUTION in sys.modules:
            sys.modules[_EXECUTION].uninstall()


class JaxKeys(ArrayAdapter):
    """Typed random keys are logged as their integers."""

    def recognises(self, cls: type) -> bool:
        return "jax.PRNGKeyArray" in ancestry(cls)

    def when_known(self, value: Any, receive: Callable[[Any], None]) -> None:
        JaxArrays().when_known(value, receive)


ADAPTERS = [JaxArrays(), JaxKeys()]
