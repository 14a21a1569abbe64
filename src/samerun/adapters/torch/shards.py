"""DTensors and FSDP2: what this rank holds, and where that lies in the whole. No collective."""

from typing import Any

import torch
from torch import nn

from samerun.adapters.registry import loaded_type
from samerun.adapters.torch import compat
from samerun.core.entry import Shard


def local_part(tensor: Any) -> tuple[torch.Tensor, Shard]:
    """Return a DTensor's data on this rank, and where it lies in the whole."""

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
    names, reduction = tuple(map(repr, placements)), "+".join(sorted(reductions))
    shard = Shard(shape, compat.shard_offset(tensor), names, term, terms, reduction)
    return compat.local_tensor(tensor), shard


def placed_like(pattern: Any, local: torch.Tensor) -> torch.Tensor:
    """Return this rank's data as a DTensor with the placement of `pattern`."""
    placed: torch.Tensor = loaded_type("torch.distributed.tensor", "DTensor").from_local(
        local.to(compat.local_tensor(pattern).device),
        pattern.device_mesh,
        pattern.placements,
        run_check=False,
        shape=pattern.shape,
        stride=pattern.stride(),
    )
    return placed


def sharded_parameters(module: nn.Module) -> dict[tuple[int, str], Any]:
    """Return FSDP2's record of each parameter that `module` shards, by owner's id and name."""
    sharded = isinstance(module, loaded_type("torch.distributed.fsdp", "FSDPModule"))
    return compat.fsdp_parameters(module) if sharded else {}
