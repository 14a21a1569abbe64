"""Heat maps as data, which a page's script colours and reads back under the pointer."""

import base64
from functools import cache
from typing import Any

import matplotlib
import numpy as np

from samerun.core.dtypes import Array

_PER_DECADE = 1000
_ZERO, _NOT_FINITE, _NO_FIGURE = 65535, 65534, 65533
"""The codes of cells that have no logarithm. `cellValues` in chart.js reads the same."""


def encode_cells(values: Array) -> dict[str, Any]:
    """Pack a table of magnitudes, in which NaN is no figure. Each takes two bytes: how far it lies
    below the largest finite one, in thousandths of a decade."""
    largest = float(values.max(where=np.isfinite(values), initial=0))
    with np.errstate(all="ignore"):
        below = (np.log10(largest) - np.log10(values)) * _PER_DECADE
    codes = np.nan_to_num(below).clip(0, _NO_FIGURE - 1).round().astype("<u2")
    codes[values == 0], codes[np.isinf(values)] = _ZERO, _NOT_FINITE
    codes[np.isnan(values)] = _NO_FIGURE
    return {"size": values.shape, "largest": largest, "codes": base64.b64encode(codes).decode()}


@cache
def palette() -> list[list[int]]:
    """Return the colours from low to high. Viridis rises steadily in lightness, so it reads
    without hue."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 1, 64), bytes=True)
    return list(colours[:, :3].tolist())
