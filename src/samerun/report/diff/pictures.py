"""Heat maps and images, as PNG files inside URLs."""

import base64
import io
from functools import cache

import matplotlib
import numpy as np
from PIL import Image

from samerun.core.dtypes import Array

DECADES = 3
"""How far below the largest error the colours reach."""
_LEVELS = 32
_NO_ERROR, _NOT_FINITE = _LEVELS, _LEVELS + 1


def picture(pixels: Array) -> str:
    """Encode bytes of height, width, and one or three channels."""
    return _url(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def heat_map(errors: Array) -> tuple[str, float]:
    """Colour errors on a log scale. Also return the largest finite one, which is the brightest."""
    largest = float(errors.max(where=np.isfinite(errors), initial=0))
    with np.errstate(all="ignore"):
        share = 1 + np.log10(errors / (largest or 1)) / DECADES
    levels = (share.clip(0, 1) * (_LEVELS - 1)).round().astype(np.uint8)
    levels[errors == 0], levels[errors == np.inf] = _NO_ERROR, _NOT_FINITE
    return _coloured(levels), largest


def colour_bar() -> str:
    """Return the colours of `heat_map`, from the smallest error to the largest."""
    return _coloured(np.arange(_LEVELS, dtype=np.uint8)[None])


def _coloured(levels: Array) -> str:
    image = Image.fromarray(levels)
    image.putpalette(_palette())
    return _url(image, transparency=_NO_ERROR)


@cache
def _palette() -> bytes:
    # Viridis rises steadily in lightness, so it reads without hue.
    ramp = matplotlib.colormaps["viridis"](np.linspace(0, 1, _LEVELS), bytes=True)[:, :3]
    return bytes(ramp.tobytes()) + bytes([0, 0, 0, 255, 60, 200])


def _url(image: Image.Image, **options: int) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
