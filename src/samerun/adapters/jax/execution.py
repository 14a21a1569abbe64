"""What surrounds a compiled function that holds taps, from the first tap to the recording's end.

Its call waits for its values, so an error that they cause is raised in the caller's own thread.
Now and then it also runs without its taps, to see whether they change its results.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from samerun.adapters.jax import compat
from samerun.adapters.jax.compat import jax


class _TapEffect(compat.core.Effect):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "samerun"


EFFECT = _TapEffect()
for _kinds in compat.EFFECT_SETS:
    _kinds.add_type(_TapEffect)

PRIMITIVES: set[Any] = set()
after_each_call: list[Callable[[], None]] = []
reporters: list[Callable[[str], None]] = []
"""Each is told, in a sentence, when taps have changed a function's results or may have."""


@dataclass
class _Function:
    untapped: Any
    calls: int = 0
    settled: bool = False


class _Thread(threading.local):
    executing = False


_functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
_errors: list[BaseException] = []
_undo: list[ExitStack] = []
_thread = _Thread()


def install() -> None:
    """Wrap JAX's functions, unless that has been done."""
    if _undo:
        return
    _undo.append(undo := ExitStack())
    for owner, key, wrapper in (
        (vars(compat.dispatch), compat.EXECUTE, _execute),
        (vars(compat.dispatch), compat.LOWER, _lower),
        (compat.ad.primitive_transposes, compat.while_p, _transpose_while),
    ):
        undo.callback(owner.__setitem__, key, owner[key])
        owner[key] = partial(wrapper, owner[key])


def uninstall() -> None:
    """Leave JAX as it was found. Functions that hold taps are traced again when next called."""
    if _undo:
        _undo.pop().close()
        _functions.clear()
        jax.clear_caches()


def guarded(deliver: Callable[[], None], *, even_after_error: bool = False) -> tuple[()]:
    """Deliver values from compiled code, where an error would end up as XLA's own."""
    if even_after_error or not _errors:
        try:
            deliver()
        except BaseException as error:
            _errors.append(error)
    return ()


def wait() -> None:
    """Wait for the compiled functions that have been called, and raise what their values did."""
    jax.effects_barrier()
    for action in after_each_call:
        action()
    if _errors:
        error = _errors[0]
        _errors.clear()
        raise error


def _execute(plain: Callable[..., Any], *arguments: Any, jaxpr: Any, **params: Any) -> Any:
    if EFFECT not in jaxpr.effects:
        return plain(*arguments, jaxpr=jaxpr, **params)
    was, _thread.executing = _thread.executing, True
    try:
        expected = _untapped_results(plain, arguments, jaxpr, params) if reporters else None
        result = plain(*arguments, jaxpr=jaxpr, **params)
    finally:
        _thread.executing = was
    wait()
    if expected is not None and not all(map(_same_bits, expected, result[0])):
        _functions[jaxpr].settled = True
        _report(
            f"Watching changed some bits of the results of {params['name']}, by stopping "
            "fusion. The run holds the changed values, and the program went on with them."
        )
    return result


def _untapped_results(
    plain: Callable[..., Any], arguments: Any, jaxpr: Any, params: dict[str, Any]
) -> Any:
    """Run a function without its taps at its first, second, fourth, eighth... call."""
    if jaxpr not in _functions:
        _functions[jaxpr] = _Function(_without_taps(jaxpr))
    function = _functions[jaxpr]
    function.calls += 1
    if function.settled or function.calls.bit_count() != 1 or not jaxpr.out_avals:
        return None
    if function.untapped.effects:
        function.settled = True
        _unchecked(params["name"], "it has side effects, so it cannot run twice")
        return None
    kept = {**params, "donated_invars": (False,) * len(params["donated_invars"])}
    try:
        return jax.block_until_ready(plain(*arguments, jaxpr=function.untapped, **kept)[0])
    except jax.errors.JaxRuntimeError as error:  # such as too little memory for two results
        function.settled = True
        _unchecked(params["name"], f"a second run failed ({str(error).splitlines()[0]})")
        return None


def _same_bits(one: Any, other: Any) -> bool:
    if not isinstance(one, jax.Array):
        return True
    if jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    pairs = zip(one.addressable_shards, other.addressable_shards, strict=True)
    if one.is_fully_addressable:  # the two may be laid out differently
        return bool(jax.device_get(one).tobytes() == jax.device_get(other).tobytes())
    return all(a.data.tobytes() == b.data.tobytes() for a, b in pairs)


def _lower(plain: Callable[..., Any], arguments: Any, jaxpr: Any, **params: Any) -> Any:
    if EFFECT in jaxpr.effects and params["lowering_parameters"].for_export:
        jaxpr = _without_taps(jaxpr)  # an export outlives the process, and cannot call back
    elif EFFECT in jaxpr.effects and not _thread.executing:
        _unchecked(params["name"], "it was compiled ahead of time")
    return plain(arguments, jaxpr=jaxpr, **params)


def _transpose_while(plain: Callable[..., Any], gradients: Any, *values: Any, **params: Any) -> Any:
    """JAX cannot differentiate a `while_loop` in reverse, but drops one that gets no gradient. A
    mark keeps it from being dropped."""
    if all(type(gradient) is compat.ad.Zero for gradient in gradients):
        return [None] * len(values)
    return plain(gradients, *values, **params)


def _without_taps(value: Any) -> Any:
    """Return a jaxpr, or an operation's parameter that holds some, with every tap taken out."""
    if type(value) is tuple:
        return tuple(map(_without_taps, value))
    if not isinstance(value, compat.core.ClosedJaxpr | compat.core.Jaxpr):
        return value
    if EFFECT not in value.effects:
        return value
    if isinstance(value, compat.core.ClosedJaxpr):
        return value.replace(jaxpr=_without_taps(value.jaxpr))
    equations = [
        equation.replace(
            params={key: _without_taps(item) for key, item in equation.params.items()},
            effects=equation.effects - {EFFECT},
        )
        if EFFECT in equation.effects
        else equation
        for equation in value.eqns
        if equation.primitive not in PRIMITIVES
    ]
    return value.replace(eqns=equations, effects=value.effects - {EFFECT})


def _unchecked(name: str, reason: str) -> None:
    _report(
        f"Watching may have changed some bits of the results of {name}, by stopping fusion. "
        f"That was not checked: {reason}."
    )


def _report(sentence: str) -> None:
    for reporter in reporters:
        reporter(sentence)
