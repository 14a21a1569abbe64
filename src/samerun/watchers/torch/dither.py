"""The listener that adds one rounding of seeded noise at each module, to make a noise run."""

from collections.abc import Callable
from typing import Any

import torch

from samerun.adapters.nests import leaves, map_leaves
from samerun.adapters.torch import compat
from samerun.watchers.torch.calls import Call, Listener


class Dither(Listener):
    """Adds noise to the outputs of innermost calls, and to the gradients that reach them. It has
    generators of its own, so the program's random numbers stay as they were."""

    def __init__(self, seed: int) -> None:
        self._seed, self._made = seed, 0

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        if call.outer is not None:
            call.outer.notes[self] = "has inner calls"

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        if self in call.notes:
            return result
        # What the module returns as it came, or changed in place, must stay the same tensor.
        given = {id(leaf) for _, leaf in leaves("", (args, kwargs))}

        def noisy(leaf: Any) -> Any:
            if type(leaf) is not torch.Tensor or id(leaf) in given or not _is_plain_float(leaf):
                return leaf
            output = leaf.clone()
            output.data.copy_(self._rounded(leaf))
            if output.requires_grad:
                output.register_hook(lambda g: self._rounded(g) if g is not None else None)
            return output

        return map_leaves(noisy, result)

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor as another order of operations might have rounded it. Zeros stay."""
        with torch.no_grad(), compat.unnoticed():
            wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
            size = wide.abs()
            if tensor.itemsize > 2 and tensor.ndim:  # a long sum errs by its terms, not its result
                size = torch.hypot(size, size.nanmedian(-1, keepdim=True).values) * (size > 0)
            self._made += 1
            generator = torch.Generator(tensor.device).manual_seed(hash((self._seed, self._made)))
            noise = torch.randn(
                wide.shape, generator=generator, device=wide.device, dtype=wide.dtype
            )
            moved = (wide + noise * size * torch.finfo(tensor.dtype).eps / 2).to(tensor.dtype)
            return torch.where(moved.isfinite(), moved, tensor)


def _is_plain_float(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    usable = dense and tensor.numel() > 0 and not compat.is_transformed(tensor)
    return usable and tensor.is_floating_point() and tensor.itemsize > 1
