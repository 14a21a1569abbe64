"""What an entry holds for each kind of leaf."""

from __future__ import annotations

import enum
import os
from typing import TYPE_CHECKING, Any

import xxhash

from samerun.frameworks import values
from samerun.frameworks.precision import coarser
from samerun.setup import secrets
from samerun.store.entry import Entry

if TYPE_CHECKING:
    from samerun.store.dtypes import Array


def storable(text: str) -> str:
    """Escape lone surrogates, as in an undecodable file name, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def fill(entry: Entry, leaf: Any, precision: str | None) -> Array | None:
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
            entry.constant = ("str", _masked(entry.name, storable(str(leaf))))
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
        entry.gap = secrets.mask_text(storable(f"{type(error).__name__}: {error}".splitlines()[0]))[
            :200
        ]
    return None


def _masked(name: str, text: str) -> str:
    """Mask secrets, and keep enough of a hash that two texts never pass for the same."""
    masked = secrets.MASK if secrets.is_secret(name, text) else secrets.mask_text(text)
    return text if masked == text else f"{masked} #{xxhash.xxh32_hexdigest(text.encode())}"


def logged_precision(leaf: Any, in_step: str | None) -> str | None:
    """Return the coarsest dtype that fed a logged leaf; `in_step` is that of the step's models.

    An autograd graph settles it. Without one, torch tensors and single numbers are taken to come
    from the models, and other arrays are held to their own dtype.
    """
    if values.is_torch_tensor(leaf):
        from samerun.frameworks.torch.tensors import graph_precision

        return coarser(graph_precision(leaf), in_step if in_step == "tfloat32" else None) or in_step
    number = isinstance(leaf, (float, values.loaded_type("numpy", "floating")))
    return in_step if number else None
