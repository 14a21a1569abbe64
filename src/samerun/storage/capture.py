"""What an entry holds for each kind of leaf."""

from __future__ import annotations

import enum
import os
from typing import TYPE_CHECKING, Any

from samerun.adapters import nests
from samerun.adapters.registry import adapter_of
from samerun.core.entry import Shard
from samerun.core.precision import coarser

if TYPE_CHECKING:
    from samerun.core.dtypes import Array


def storable(text: str) -> str:
    """Escape lone surrogates, as in an undecodable file name, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def own_part(leaf: Any) -> tuple[Any, Shard | None]:
    """Return what this rank holds of a leaf and, for a DTensor, where that lies."""
    try:
        return adapter_of(leaf).local_part(leaf)
    except Exception as error:
        return nests.Gap(f"{type(error).__name__}: {error}"), None


def capture(leaf: Any, precision: str | None = None) -> tuple[dict[str, Any], Array | None]:
    """Return the fields that make an entry a constant, a gap or a tensor, and a tensor's array,
    which is not yet copied."""
    from samerun.core import dtypes

    if isinstance(leaf, enum.Enum):
        leaf = f"{type(leaf).__name__}.{leaf.name}"
    elif isinstance(leaf, os.PathLike):
        leaf = os.fsdecode(leaf)
    try:
        if leaf is None:
            return {"constant": ("none", "")}, None
        if isinstance(leaf, str):
            return {"constant": ("str", storable(str(leaf)))}, None
        if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
            return {"constant": ("int", hex(leaf))}, None
        if isinstance(leaf, nests.Gap):
            return {"gap": storable(leaf.reason)}, None
        if not nests.is_torch_tensor(leaf) and nests.children(leaf) == []:
            return {"constant": ("empty", "")}, None
        array = nests.to_array(leaf)
        dtypes.by_name(dtype := dtypes.name_of(array.dtype))
    except Exception as error:
        return {"gap": storable(f"{type(error).__name__}: {error}".splitlines()[0][:200])}, None
    lower = coarser(dtype, None) and coarser(dtype, precision) != dtype
    return {"dtype": dtype, "shape": array.shape, "precision": precision if lower else None}, array
