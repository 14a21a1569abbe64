"""Seeing every module call without putting hooks on modules.

Module hooks switch off fused fast paths, follow `deepcopy`, break pickling, and change compiled
code. So `Module.__call__` is wrapped for as long as a recording lasts, and models stay untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from samerun.adapters.torch import compat

Handler = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_handler: Handler | None = None
_plain_call: Callable[..., Any] = torch.nn.Module.__call__
_frame_callback = compat.compiler_callback


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Under torch.compile this is either traced (the first test), or run between two graphs with
    # the compiler ready to take any Python function called from here (the second).
    if is_dynamo_compiling() or _frame_callback() is not None or _handler is None:
        return _plain_call(module, *args, **kwargs)
    return _handler(_plain_call, module, args, kwargs)


compat.never_compile(_call)
compat.never_compile(is_dynamo_compiling)


def intercept(handler: Handler) -> None:
    """Send every eager module call through `handler(call, module, args, kwargs)`."""
    global _handler, _plain_call
    if torch.nn.Module.__call__ is not _call:
        _plain_call = torch.nn.Module.__call__
        torch.nn.Module.__call__ = _call  # type: ignore[method-assign]
    _handler = handler


def release() -> None:
    """Undo `intercept`."""
    global _handler
    _handler = None
    if torch.nn.Module.__call__ is _call:
        torch.nn.Module.__call__ = _plain_call  # type: ignore[method-assign]
