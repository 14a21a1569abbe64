"""DTensors and FSDP2: what this rank holds, and where that lies in the whole. No collective."""

from typing import Any

import torch
from torch import nn

from samerun.frameworks.values import loaded_type


def local_part(tensor: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return a DTensor's data on this rank, and the fields of its `Shard`."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements, shape = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        raise TypeError("this rank is outside the DTensor's mesh")
    term, terms, reductions = 0, 1, set()
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            term, terms = term * mesh.size(axis) + coordinate[axis], terms * mesh.size(axis)
            # A subclass, such as that of a norm, combines its terms in a way of its own.
            reductions.add(
                placement.reduce_op if type(placement).__name__ == "Partial" else "other"
            )
    return tensor._local_tensor, {
        "shape": shape,
        "offset": tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1]),
        "placements": tuple(map(repr, placements)),
        "term": term,
        "terms": terms,
        "reduction": "+".join(sorted(reductions)),
    }


def placed_like(pattern: Any, local: torch.Tensor) -> torch.Tensor:
    """Return this rank's data as a DTensor with the placement of `pattern`."""
    placed: torch.Tensor = loaded_type("torch.distributed.tensor", "DTensor").from_local(
        local.to(pattern._local_tensor.device),
        pattern.device_mesh,
        pattern.placements,
        run_check=False,
        shape=pattern.shape,
        stride=pattern.stride(),
    )
    return placed


def sharded_parameters(module: nn.Module) -> dict[tuple[int, str], Any]:
    """Return FSDP2's record of each parameter that `module` shards, by owner's id and name.

    While a module runs, its parameters are gathered copies, whose gradients are this rank's alone
    and are freed. The shard is what lasts, and it gets the reduced gradient.
    """
    if not isinstance(module, loaded_type("torch.distributed.fsdp", "FSDPModule")):
        return {}
    state = module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group])
    return {
        (id(owner), name): parameter
        for group in groups
        for parameter in group.fsdp_params
        for info in [parameter._module_info]
        for owner, name in zip(
            [info.module, *info.shared_modules],
            [info.param_name, *info.shared_param_names],
            strict=True,
        )
    }


def own_class(module: nn.Module) -> type:
    """Return a module's class, and not the subclass that FSDP2 makes of it."""
    kind = type(module)
    made = kind.__module__.startswith("torch.distributed") and len(kind.__bases__) == 2
    fsdp = isinstance(module, loaded_type("torch.distributed.fsdp", "FSDPModule"))
    return kind.__bases__[1] if made and fsdp else kind
