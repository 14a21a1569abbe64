"""What restoring needs to know about torch's modules, optimizers and tensors."""

from typing import Any

import torch

from samerun.adapters.nests import is_distributed
from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import join, unwrap


def plain_keys(module: torch.nn.Module, keys: list[str]) -> list[str]:
    """Return state-dict keys as they would be without compile and DDP wrappers."""
    plain = []
    for key in keys:
        holder, path, parts = module, "", key.split(".")
        while len(parts) > 1 and (child := compat.own_children(holder).get(parts[0])) is not None:
            name = parts.pop(0)
            path, holder = (path if unwrap(holder) is not holder else join(path, name)), child
        plain.append(join(path, ".".join(parts)))
    return plain


class _Moments(dict[str, Any]):
    def __init__(self, known: dict[str, Any], parameter: torch.Tensor) -> None:
        super().__init__(known)
        self._parameter = parameter

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._parameter)


def optimizer_pattern(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state`, with each DTensor parameter standing in for the moments that a fresh
    optimizer lacks. They are placed as it is."""
    moments = dict(state.get("state", {}))
    for listed, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        for number, parameter in zip(listed["params"], group["params"], strict=False):
            if is_distributed(parameter):
                moments[number] = _Moments(moments.get(number, {}), parameter)
    return {**state, "state": moments}


def optimizer_mismatch(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> str | None:
    """Say what does not fit. torch itself would load moments of any shape."""
    sizes = [
        [len(group["params"]) for group in groups]
        for groups in (state["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        return f"param_groups was saved with {sizes[0]} parameters, and now has {sizes[1]}"
    for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for number, parameter in zip(saved["params"], live["params"], strict=True):
            for name in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                moment = state["state"].get(number, {}).get(name)
                stock = type(optimizer).__module__.startswith(
                    "torch."
                ) and not torch.nn.parameter.is_lazy(parameter)
                if stock and isinstance(moment, torch.Tensor) and moment.shape != parameter.shape:
                    return (
                        f"state.{number}.{name} was saved with shape {list(moment.shape)}, "
                        f"and its parameter has {list(parameter.shape)}"
                    )
    return None
