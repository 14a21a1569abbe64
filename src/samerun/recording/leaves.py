"""What a recording adds to a captured leaf: masking, and the precision that fed it."""

from __future__ import annotations

from typing import Any

import xxhash

from samerun.frameworks import values
from samerun.frameworks.precision import coarser
from samerun.setup import secrets
from samerun.store.entry import Entry


def mask(entry: Entry) -> None:
    """Mask secrets in an entry's text, keeping enough of a hash that two texts still differ."""
    if entry.gap is not None:
        entry.gap = secrets.mask_text(entry.gap)
    elif entry.constant is not None and entry.constant[0] == "str":
        text = entry.constant[1]
        masked = secrets.MASK if secrets.is_secret(entry.name, text) else secrets.mask_text(text)
        if masked != text:
            entry.constant = ("str", f"{masked} #{xxhash.xxh32_hexdigest(text.encode())}")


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
