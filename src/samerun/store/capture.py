"""What an entry holds for each kind of leaf."""

from __future__ import annotations

import enum
import os
from typing import TYPE_CHECKING, Any

from samerun.frameworks import values
from samerun.frameworks.precision import coarser
from samerun.store.entry import Entry, Shard

if TYPE_CHECKING:
    from samerun.store.dtypes import Array


def storable(text: str) -> str:
    """Escape lone surrogates, as in an undecodable file name, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def own_part(leaf: Any) -> tuple[Any, Shard | None]:
    """Return what this rank holds of a leaf and, for a DTensor, where that lies."""
    if not values.is_distributed(leaf):
        return leaf, None
    from samerun.frameworks.torch.sharding import local_part
    from samerun.frameworks.torch.tensors import unnoticed

    try:
        with unnoticed():
            local, placement = local_part(leaf)
    except Exception as error:
        return values.Gap(f"{type(error).__name__}: {error}"), None
    return local, Shard(**placement)


def fill(entry: Entry, leaf: Any, precision: str | None = None) -> Array | None:
    """Make `entry` a constant, a gap or a tensor. Return a tensor's array, not yet copied."""
    from samerun.store import dtypes

    if isinstance(leaf, enum.Enum):
        leaf = f"{type(leaf).__name__}.{leaf.name}"
    elif isinstance(leaf, os.PathLike):
        leaf = os.fsdecode(leaf)
    try:
        if leaf is None:
            entry.constant = ("none", "")
        elif isinstance(leaf, str):
            entry.constant = ("str", storable(str(leaf)))
        elif isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
            entry.constant = ("int", hex(leaf))
        elif isinstance(leaf, values.Gap):
            entry.gap = storable(leaf.reason)
        elif not values.is_torch_tensor(leaf) and values.children(leaf) == []:
            entry.constant = ("empty", "")
        else:
            array = values.to_array(leaf)
            dtype = dtypes.name_of(array.dtype)
            dtypes.by_name(dtype)
            entry.dtype, entry.shape = dtype, array.shape
            if coarser(dtype, None) and coarser(dtype, precision) != dtype:
                entry.precision = precision
            return array
    except Exception as error:
        entry.gap = storable(f"{type(error).__name__}: {error}".splitlines()[0][:200])
    return None
