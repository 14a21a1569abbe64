"""The gradient of a view that has been written to in place."""

from __future__ import annotations

import torch

from samerun.adapters.torch import compat


class View:
    """How to get a view's gradient from its base's.

    An in-place operation on a view rewires the graph around the view's node, so its gradient
    then reaches the base alone.
    """

    def __init__(self, view: torch.Tensor, base: torch.Tensor) -> None:
        self._base = (base.shape, base.stride())
        self._view = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        self._version = compat.write_count(view)
        # Shares the view's version counter, and none of its memory.
        self._counter = view.detach()
        self._counter.data = self._counter.new_empty(0)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View | None:
        base = compat.view_base(tensor)
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
            return None
        plain = type(tensor) is torch.Tensor and not (tensor.is_nested or base.is_nested)
        return cls(tensor, base) if plain and tensor.layout == torch.strided else None

    def overwritten(self) -> bool:
        return bool(compat.write_count(self._counter) != self._version)

    def select(self, gradient: torch.Tensor) -> torch.Tensor:
        laid_out = gradient.new_empty_strided(*self._base).copy_(gradient.detach())
        return laid_out.as_strided(*self._view)
