"""Seeing every module call without putting hooks on modules.

Module hooks switch off fused fast paths, follow `deepcopy`, break pickling, and change compiled
code. So `Module.__call__` is wrapped for as long as a recording lasts, and models stay untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

Handler = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_handler: Handler | None = None
_plain_call: Callable[..., Any] = torch.nn.Module.__call__
_frame_callback = eval_frame.get_eval_frame_callback


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Under torch.compile this is either traced (the first test), or run between two graphs with
    # the compiler ready to take any Python function called from here (the second).
    if is_dynamo_compiling() or _frame_callback() is not None or _handler is None:
        return _plain_call(module, *args, **kwargs)
    return _handler(_plain_call, module, args, kwargs)


# Like torch's own __call__, this frame is never compiled for itself, and what it calls may be.
for _code in (_call.__code__, is_dynamo_compiling.__code__):
    eval_frame.set_code_exec_strategy(
        _code,
        eval_frame._FrameExecStrategy(
            eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
        ),
    )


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


def is_tracing() -> bool:
    """Whether modules are being called to build a graph, with no values to be read."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._guards.CompileContext.try_get()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
