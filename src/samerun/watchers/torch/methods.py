"""Seeing the calls that bypass `Module.__call__`: `model.forward(x)`, `generate`, `training_step`.

Classes and models stay untouched. When a module is called from such a method, the method's frame
is found on the stack, and a profile function hears it return.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn

from samerun.adapters.torch.modules import named_modules, unwrap

_of_module: dict[CodeType, bool] = {}
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


def enclosing_methods(module: nn.Module, known: FrameType | None) -> list[tuple[FrameType, Any]]:
    """Return the running public methods of modules that hold `module`, each with its `self`. The
    outermost comes first, and the search ends at the frame `known`."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not known:
        code = frame.f_code
        if code not in _of_module:
            # Reading a frame's variables keeps them alive, so that is done once for each function.
            public = code.co_varnames[:1] == ("self",) and code.co_name[0] != "_"
            public = public and not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
            _of_module[code] = public and issubclass(type(frame.f_locals.get("self")), nn.Module)
        owner = frame.f_locals.get("self") if _of_module[code] else None
        plain = isinstance(owner, nn.Module) and unwrap(owner) is owner
        if plain and any(inner is module for _, inner in named_modules(owner)):  # type: ignore[arg-type]
            found.append((frame, owner))
        frame = frame.f_back
    return found[::-1]


def arguments_of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield a running method's arguments as they are now, without those left at their defaults."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    method = getattr(type(values["self"]), frame.f_code.co_name, None)
    known = inspect.signature(method).parameters if inspect.isfunction(method) else {}
    for name in [*names[1:], *filter(None, [rest])]:
        default = known[name].default if name in known else inspect.Parameter.empty
        if name in values and values[name] is not default and (name != rest or values[name]):
            yield name, values[name]
    if keywords and isinstance(values.get(keywords), dict):
        yield from sorted(values[keywords].items())


def hear_returns(returned: Callable[[FrameType, Any, bool], None]) -> Callable[..., None]:
    """Return a profile function that calls `returned(frame, result, raised)` for module methods."""

    def profile(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and _of_module.get(frame.f_code):
            ending = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            returned(frame, result, ending not in _RETURNS)

    return profile
