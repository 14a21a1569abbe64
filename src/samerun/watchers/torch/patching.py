"""Wrapping torch's functions for as long as a recording lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling

from samerun.adapters.torch import compat


@contextmanager
def replaced(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Put `wrapper` in the place of an attribute. If someone has wrapped it in turn meanwhile, it
    stays, and must then only pass calls on."""
    plain = getattr(owner, name)
    compat.never_compile(wrapper)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, plain)


def outside_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call samerun's own code from a place that torch.compile may be tracing or running. Use it
    only where the compiler ends its graph anyway, as at `backward` and an optimizer's step."""
    if is_dynamo_compiling():
        from samerun.adapters.torch.compiling import between_graphs, forbids_graph_breaks

        return None if forbids_graph_breaks() else between_graphs(function, *arguments)
    callback = compat.set_compiler_callback(None)
    try:
        return function(*arguments)
    finally:
        compat.set_compiler_callback(callback)


compat.never_compile(outside_graphs)
