"""The listener that gives a widened replay the weights of the half-precision run.

A random initialisation draws other numbers in float32, and training then drifts apart. With the
same inputs and the same weights, what is left of a module's error is its own loss of precision.
"""

from typing import Any

import torch

from samerun.adapters.torch.arrays import from_numpy
from samerun.core.protocols import ReplaySource
from samerun.watchers.torch.calls import Call, Listener


class ReplayedWeights(Listener):
    """It must come after `Widen`, and before the listeners that record weights."""

    def __init__(self, source: ReplaySource) -> None:
        self._source = source

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        model = call.model
        if call.recomputed or (call.outer is not None and call.outer.model is model):
            return
        for weight, tensor in model.tensors():
            if weight.key in model.recorded or type(tensor.data) is not torch.Tensor:
                continue
            array = self._source.tensor("parameter", model.name, weight.key, 0)
            theirs = None if array is None else from_numpy(array, "cpu")
            if theirs is None or theirs.shape != tensor.shape or not theirs.is_floating_point():
                continue
            if not weight.buffer or _only_rounded(tensor, theirs):
                tensor.data.copy_(theirs)


def _only_rounded(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """A buffer that is off by more than a few roundings has lost precision while it was computed,
    as a table of angles may. That loss is to be found."""
    limits = torch.finfo(theirs.dtype)
    return torch.allclose(own.cpu().float(), theirs.float(), 2 * limits.eps, limits.tiny)
