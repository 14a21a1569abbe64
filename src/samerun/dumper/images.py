"""Tensors as pictures, scaled from their own range to 0..255."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from samerun.comparison.measure.errors import exact_floats
from samerun.core.dtypes import Array, family, name_of
from samerun.core.errors import UsageError
from samerun.dumper.tree import DumpType

FORMATS = {DumpType.IMAGE_RGB: "RGB", DumpType.IMAGE_BGR: "BGR", DumpType.IMAGE_I: "Intensity"}


class Picture(NamedTuple):
    """One image. `levels` are its values on the pixels' scale, before any rounding."""

    pixels: Array
    levels: Array
    extent: Array
    nonfinite: str | None
    """A count and a hash of its NaNs and infinities, which pixels cannot show."""


def leading_shape(array: Array, dump_type: DumpType, path: str) -> tuple[int, ...]:
    """Return the axes that give one image each, or raise if the tensor is no image."""
    axes = 2 if dump_type is DumpType.IMAGE_I else 3
    if array.ndim < axes or (axes == 3 and array.shape[-1] != 3) or 0 in array.shape[-axes:]:
        needed = "(..., height, width, 3)" if axes == 3 else "(..., height, width)"
        raise UsageError(f"{path} has shape {array.shape}, and {dump_type.name} needs {needed}")
    if family(name_of(array.dtype)) not in ("float", "integer"):
        raise UsageError(f"{path} is {array.dtype}, which cannot be an image")
    return array.shape[:-axes]


def _pixels(image: Array, low: Any, high: Any, dtype: np.dtype[Any]) -> Array | None:
    """Return `(x - min) * (255 / range)`, rounded as torch rounds it for ACCV-Lab. Any other order
    or precision moves some pixels by one. Return None where that overflows."""
    kind: Any = dtype.type if dtype in (np.float16, np.float64) else np.float32
    with np.errstate(all="ignore"):
        extent = kind(high - low)
        # torch divides a number by a tensor by multiplying with its reciprocal.
        scale = kind(1) / extent * kind(255) if extent else kind(1)
        levels = (image - low).astype(kind) * scale
    usable = np.isfinite(levels).all() and (extent or high == low)
    return levels.astype(np.uint8) if usable else None


def pictures(
    array: Array, dump_type: DumpType, path: str
) -> Iterator[tuple[tuple[int, ...], Picture]]:
    """Yield each image of a tensor, with its index."""
    for index in np.ndindex(leading_shape(array, dump_type, path)):
        image = array[index] if array.dtype == np.float32 else exact_floats(array[index])
        finite, nonfinite = np.isfinite(image), None
        low, high = (image[finite].min(), image[finite].max()) if finite.any() else (0.0, 0.0)
        if not finite.all():
            kinds = np.nan_to_num(np.where(finite, 0, image), nan=1, posinf=2, neginf=3).astype(
                np.uint8
            )
            nonfinite = f"{(~finite).sum()} at {xxhash.xxh3_64_hexdigest(kinds.tobytes())}"
            image = np.nan_to_num(image, nan=low, posinf=high, neginf=low)
        # Halved, so that the widest range does not overflow.
        levels = (image / 2 - low / 2) / ((high / 2 - low / 2) or 1) * 255
        pixels = _pixels(image, low, high, array.dtype)
        pixels = levels.astype(np.uint8) if pixels is None else pixels
        yield index, Picture(pixels, levels, np.array([low, high], np.float64), nonfinite)
