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


def sparse_parts(tensor: torch.Tensor) -> dict[str, Any]:
    """Return all that a sparse tensor holds. Which zeros it stores matters to training."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        indices = [tensor.indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    layout, shape = str(tensor.layout).removeprefix("torch."), tuple(tensor.shape)
    return {"layout": layout, "shape": shape, "indices": indices, "values": tensor.values()}


def sparse_from_parts(parts: dict[str, Any]) -> torch.Tensor:
    """Undo `sparse_parts`. Indices from a file are checked, since bad ones would crash torch."""
    arguments, layout = (*parts["indices"], parts["values"], parts["shape"]), parts["layout"]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*arguments, check_invariants=True, is_coalesced=True)
    layout = getattr(torch, layout)
    return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)


def overwrite_sparse(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Copy where either tensor is sparse. `live` keeps its layout, and may store more or fewer
    elements afterwards. A detached sparse tensor shares nothing that this changes."""
    saved = saved.to(live.device)
    if saved.layout != live.layout:
        saved = saved.to_dense()
        if live.is_sparse:
            saved = saved.to_sparse(live.sparse_dim())
        elif live.layout != torch.strided:
            blocked = live.layout in (torch.sparse_bsr, torch.sparse_bsc)
            block = live.detach().values().shape[-2:] if blocked else None
            saved = saved.to_sparse(layout=live.layout, blocksize=block)
    with torch.no_grad():
        if live.layout not in (torch.strided, torch.sparse_coo):
            trainable = live.requires_grad  # torch resizes no tensor that is
            live.requires_grad_(False).resize_as_sparse_(saved).copy_(saved)
            live.requires_grad_(trainable)
        else:
            live.copy_(saved)
