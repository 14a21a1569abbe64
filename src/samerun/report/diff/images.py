"""Telling images from other tensors, and showing a pair of them.

A shape is not enough: three sequences, or three heads of attention, have that of a colour image.
So the values must look like pixels too.
"""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from samerun.comparison.measure.detail import absolute_errors
from samerun.core.dtypes import Array, family, name_of, widen
from samerun.report.heat import encode_cells

_SIDE = 224
_SHORTEST, _MOST_ELEMENTS = 8, 2**25
_SMOOTH = 0.6
"""The least correlation of neighbours, down and across. An offset for each row and another for
each column, as tokens and features have, cannot bring both above 0.5."""


def image_pair(r: Array, c: Array, index: tuple[int, ...], kind: str) -> dict[str, Any] | None:
    """Return the image of each side that holds the element `index`, and their errors. Return None
    if the tensors are no images."""
    if kind not in ("value", "input", "output"):
        return None
    ours, theirs = _laid_out(r, index), _laid_out(c, index)
    if ours is None or theirs is None:
        return None
    # One image alone has the shape of a small batch of sequences, which modules often pass on.
    unmistakable = r.ndim == 4 or kind == "value"
    if not any(_holds_pixels(side, unmistakable) for side in (ours, theirs)):
        return None
    stride = -(-max(ours.shape[:2]) // _SIDE)
    errors = absolute_errors(ours, theirs).max(axis=2)
    for axis in (0, 1):
        errors = np.maximum.reduceat(errors, np.arange(0, errors.shape[axis], stride), axis)
    sides = [side[::stride, ::stride, :3] for side in (ours, theirs)]
    return {
        "sources": [*map(_png, sides if r.dtype == c.dtype == np.uint8 else _as_bytes(sides))],
        "sample": index[0] if r.ndim == 4 else None,
        "heat": {**encode_cells(errors), "shape": ours.shape[:2], "cell": (stride, stride)},
    }


def _laid_out(tensor: Array, index: tuple[int, ...]) -> Array | None:
    """Return height, width and channels, if the dtype and the shape allow for an image."""
    is_bytes = tensor.dtype == np.uint8
    if not is_bytes and family(name_of(tensor.dtype)) != "float":
        return None
    if tensor.ndim == 4:
        tensor = tensor[index[0]]
    elif tensor.ndim == 2 and is_bytes:
        tensor = tensor[..., None]
    elif tensor.ndim != 3 or not (is_bytes or 3 in (tensor.shape[0], tensor.shape[2])):
        return None  # one plane of floats is more often a batch of one sequence
    if tensor.shape[2] not in (1, 3, 4) and tensor.shape[0] in (1, 3):
        tensor = np.moveaxis(tensor, 0, -1)
    short, long = sorted(tensor.shape[:2])
    fits = short >= _SHORTEST and long <= 8 * short and tensor.size <= _MOST_ELEMENTS
    return tensor if fits and tensor.shape[2] in (1, 3, 4) else None


def _holds_pixels(image: Array, unmistakable: bool) -> bool:
    """Whether it is colour bytes, lies between 0 and 1, or is smooth in both directions."""
    if image.dtype == np.uint8 and image.shape[2] > 1:
        return True
    with np.errstate(all="ignore"):
        values = widen(image).astype(np.float32)
        values[~np.isfinite(values)] = 0
        low, high = values.min(), values.max()
        is_mask = image.dtype != np.uint8 and ((values == low) | (values == high)).all()
        is_attention = np.allclose(values.sum(axis=1), 1, atol=0.02)
        if is_mask or is_attention:
            return False
        if unmistakable and low >= 0 and 0.5 < high <= 1:
            return True
        values /= max(-low, high)
        values -= values.mean(axis=(0, 1))
        changes = (np.square(np.diff(values, axis=axis)).mean() for axis in (0, 1))
        return all(1 - change / (2 * values.var()) > _SMOOTH for change in changes)


def _as_bytes(sides: list[Array]) -> list[Array]:
    """Put both on one scale of brightness."""
    # Halved, so that the span between the extremes stays in range.
    both = np.stack([widen(side).astype(np.float64) / 2 for side in sides])
    finite = np.isfinite(both)
    low, high = (both[finite].min(), both[finite].max()) if finite.any() else (0, 0)
    return list((np.where(finite, both - low, 0) / (high - low or 1) * 255).astype(np.uint8))


def _png(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
