"""Being called from code that torch.compile is tracing."""

from collections.abc import Callable

import torch

from samerun.adapters.torch import compat


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def forbids_graph_breaks() -> bool:
    """Whether the code is compiled with `fullgraph=True`. The compiler runs this, untraced."""
    return compat.graph_breaks_are_errors()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def between_graphs(function: Callable[..., object], *arguments: object) -> object:
    """Break the graph and call `function`, keeping the compiler out of all that it calls."""
    return function(*arguments)
