"""Running a half-precision program in float32.

Weights are widened before they are made or cast, since a weight that was rounded on one side only
would differ. Autocast is switched off, and every request for a half-precision dtype gets float32.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samerun.adapters.nests import leaves
from samerun.adapters.torch import compat
from samerun.watchers.torch.calls import Call, Listener
from samerun.watchers.torch.patching import replaced

_HALF = (torch.float16, torch.bfloat16)
_HALF_TYPES = ("HalfTensor", "BFloat16Tensor")
_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16)
_READ_BITS = (torch.Tensor.view, torch.frombuffer, torch.from_file, torch.Tensor.set_)
"""Their dtype says how bytes are to be read. What they return is widened when it is next used."""


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads_bits = func in _READ_BITS and (
            func is not torch.Tensor.view
            or any(isinstance(item, torch.dtype) for item in (*args, *kwargs.values()))
        )
        if reads_bits or sys._getframe(1).f_globals.get("__name__") in compat.TENSOR_LOADERS:
            return func(*args, **kwargs)
        if func is torch.Tensor.type and len(args) == 2:
            name = getattr(args[1], "__name__", args[1])
            func, args = (torch.Tensor.float, args[:1]) if _is_half_type(name) else (func, args)
        func = torch.Tensor.float if func in _CASTS else func
        return func(*map(_wide, args), **{name: _wide(item) for name, item in kwargs.items()})


def _is_half_type(name: object) -> bool:
    return isinstance(name, str) and name.endswith(_HALF_TYPES)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALF else value
    if isinstance(value, torch.Tensor):
        with compat.unnoticed():
            if value.dtype in _HALF and value.grad_fn is not None:
                return value.float()
            if value.dtype in _HALF:  # in place, so that a weight stays its optimizer's
                value.data = value.data.float()
    elif type(value) in (list, tuple) and any(isinstance(v, torch.Tensor) for v in value[:1]):
        return type(value)(map(_wide, value))
    return value


class Widen(Listener):
    """Widens the program until `undo` is closed. It must be the first listener."""

    def __init__(self, undo: ExitStack) -> None:
        self._mode, self._open = _Mode(), True
        undo.callback(setattr, self, "_open", False)
        start, set_default = torch.autocast.__init__, torch.set_default_dtype
        engine = getattr(torch.autograd, compat.RUN_BACKWARD)

        @wraps(start)
        def without_autocast(
            context: Any, device_type: str, dtype: Any = None, enabled: bool = True,
            cache_enabled: bool | None = None,
        ) -> None:  # fmt: skip
            start(context, device_type, dtype, enabled and not self._open, cache_enabled)

        def set_default_dtype(d: torch.dtype, /) -> None:
            set_default(_wide(d) if self._open else d)

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with self._widening():  # a mode is left while it handles `backward` itself
                return engine(*args, **kwargs)

        undo.enter_context(replaced(torch.autocast, "__init__", without_autocast))
        undo.enter_context(replaced(torch, "set_default_dtype", set_default_dtype))
        undo.enter_context(replaced(torch.autograd, compat.RUN_BACKWARD, run_backward))
        undo.enter_context(self._widening())

    @contextmanager
    def _widening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._open and self._mode not in compat.function_modes():
                stack.enter_context(self._mode)
            yield

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        if call.outermost:  # what a file held, before it is recorded
            for _, tensor in (*call.model.tensors(), *leaves("", dict(arguments))):
                _wide(tensor)

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not call.outermost:
            return proceed(*args, **kwargs)
        with self._widening():  # modes belong to a thread
            return proceed(*args, **kwargs)
