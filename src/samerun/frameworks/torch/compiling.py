"""Being called from code that torch.compile is tracing."""

from collections.abc import Callable

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def forbids_graph_breaks() -> bool:
    """Whether the code is compiled with `fullgraph=True`. The compiler runs this, untraced."""
    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def between_graphs(function: Callable[..., None], *arguments: object) -> None:
    """Break the graph and call `function`, keeping the compiler out of all that it calls."""
    function(*arguments)
