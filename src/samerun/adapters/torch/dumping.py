"""What TensorDumper needs from torch: gradients on request, and nested tensors."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from samerun.adapters.torch import compat
from samerun.adapters.torch.views import View
from samerun.core.errors import UsageError


class GradientRequest:
    """A tensor's place in the graph as it is now, which later in-place operations do not move."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.enable_grad():
            self.edge, self.view = get_gradient_edge(tensor), View.of(tensor)
            base = compat.view_base(tensor) if self.view else None
            self.base_edge = None if base is None else get_gradient_edge(base)
        self.tensor = weakref.ref(tensor)


def gradients(values: Any, requests: Sequence[GradientRequest]) -> list[torch.Tensor | None]:
    """Return the gradients of the sum of `values`, leaving `.grad` and the graph as they were."""
    values = [values] if isinstance(values, torch.Tensor) else list(values)
    if not all(isinstance(value, torch.Tensor) and value.numel() == 1 for value in values):
        raise UsageError("set_gradients takes a scalar tensor, or a list of them")
    values = [value for value in values if value.requires_grad]
    if not values or not requests:
        return [None] * len(requests)
    views = [r.view if r.view and r.view.overwritten() else None for r in requests]
    edges: Any = [r.base_edge if view else r.edge for r, view in zip(requests, views, strict=True)]
    # Any backward pass fills the .grad of a tensor that retains one.
    retaining = [t for r in requests if (t := r.tensor()) is not None and t.retains_grad]
    before = [None if t.grad is None else t.grad.clone() for t in retaining]
    found = torch.autograd.grad(values, edges, retain_graph=True, allow_unused=True)
    for tensor, gradient in zip(retaining, before, strict=True):
        tensor.grad = gradient
    return [
        view.select(g) if view and g is not None else g
        for g, view in zip(found, views, strict=True)
    ]


def padded(nested: torch.Tensor) -> dict[str, Any]:
    """Return a nested tensor as the fields of a ragged batch."""
    shapes = [sample.shape for sample in nested.unbind()]
    axis = next(
        (n for n, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1), 0
    )
    return {
        "data": nested.to_padded_tensor(0.0),
        "sample_sizes": torch.tensor([shape[axis] for shape in shapes]),
        "non_uniform_dim": axis + 1,
        "num_batch_dims": 1,
    }
