"""Tensors as pictures, scaled from their own range to 0..255."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from samerun.comparison.measure.errors import exact_floats
from samerun.core.dtypes import Array, family, name_of
from samerun.core.errors import UsageError
from samerun.dumper.tree import DumpType

FORMATS = {DumpType.IMAGE_RGB: "RGB", DumpType.IMAGE_BGR: "BGR", DumpType.IMAGE_I: "Intensity"}


class Picture(NamedTuple):
    """One image. `levels` are its pixels before they are cut to whole numbers."""

    levels: Array
    extent: Array
    nonfinite: str | None
    """A count and a hash of its NaNs and infinities, which pixels cannot show."""

    @property
    def pixels(self) -> Array:
        return self.levels.astype(np.uint8)


def leading_shape(array: Array, dump_type: DumpType, path: str) -> tuple[int, ...]:
    """Return the axes that give one image each, or raise if the tensor is no image."""
    axes = 2 if dump_type is DumpType.IMAGE_I else 3
    if array.ndim < axes or (axes == 3 and array.shape[-1] != 3) or 0 in array.shape[-axes:]:
        needed = "(..., height, width, 3)" if axes == 3 else "(..., height, width)"
        raise UsageError(f"{path} has shape {array.shape}, and {dump_type.name} needs {needed}")
    if family(name_of(array.dtype)) not in ("float", "integer"):
        raise UsageError(f"{path} is {array.dtype}, which cannot be an image")
    return array.shape[:-axes]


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
        yield index, Picture(levels, np.array([low, high], np.float64), nonfinite)
