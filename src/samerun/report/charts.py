"""Curves as SVG. They hold none of the user's text, which the page sets beside them."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from samerun.core.dtypes import Array

# Okabe and Ito's hues. A page swaps each for the CSS variable of its name, so dark mode reaches in.
COLOURS = {
    "ink": "#1f2328",
    "muted": "#59636e",
    "line": "#d8dee4",
    "blue": "#0072b2",
    "red": "#c44e00",
    "green": "#00795a",
    "yellow": "#8a6500",
    "purple": "#a8487d",
}
_SERIES = (("blue", "o"), ("purple", "D"), ("green", "s"), ("yellow", "v"))
MOST_LINES = len(_SERIES)
_POINTS = 1000
_LARGEST = 1e300
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "samerun",
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "grid.linewidth": 0.5,
    **dict.fromkeys(("grid.color", "axes.edgecolor"), COLOURS["line"]),
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), COLOURS["muted"]
    ),
}

Line = tuple[Array, Array]


def curve(lines: Mapping[str, Line], along: str) -> str:
    """Draw a number along a run. A cross at the top marks a value that is not finite."""
    several = len(lines) > 1
    with _axes(340, 170, top=20 if several else 12) as axes:
        finite = {
            name: (x, np.where(np.isfinite(y), y.clip(-_LARGEST, _LARGEST), np.nan))
            for name, (x, y) in lines.items()
        }
        _plot(axes, finite, along, several)
        lost = np.unique(np.concatenate([x[~np.isfinite(y)] for x, y in lines.values()]))
        lost = lost[:: len(lost) // 100 + 1]
        top = axes.get_xaxis_transform()
        axes.plot(lost, [0.96] * len(lost), "x", color=COLOURS["red"], transform=top)
        return _svg(axes)


def themed(svg: str) -> str:
    """Let a page's style sheet choose the colours and the font."""

    def restyled(tag: re.Match[str]) -> str:
        text = re.sub(r'font-family: [^;"]*;?', "", tag[0])
        for name, colour in COLOURS.items():
            text = text.replace(colour, f"var(--{name})")
        return text

    return re.sub(r"<[^>]*>", restyled, svg)


def _plot(axes: Axes, lines: Mapping[str, Line], along: str, legend: bool) -> None:
    for (name, (x, y)), (colour, marker) in zip(lines.items(), _SERIES, strict=False):
        x, y = _thinned(x, y)
        every = len(x) // 40 + 1
        marks = marker if every == 1 or legend else None
        axes.plot(x, y, color=COLOURS[colour], marker=marks, markevery=every, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel(along)
    if legend and lines:
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=4,
            borderaxespad=0,
            handlelength=1.4,
            columnspacing=1,
        )


def _thinned(x: Array, y: Array) -> Line:
    """Keep the lowest and highest point of each stretch, so that no spike is lost."""
    if len(x) <= 2 * _POINTS:
        return x, y
    known = np.where(np.isnan(y), np.nanmedian(y) if np.isfinite(y).any() else 0, y)
    stretches = np.array_split(np.arange(len(x)), _POINTS)
    kept = np.unique([at[pick(known[at])] for at in stretches for pick in (np.argmin, np.argmax)])
    return x[kept], y[kept]


@contextmanager
def _axes(width: int, height: int, top: int = 8) -> Iterator[Axes]:
    """The user's own matplotlib settings neither reach the chart nor change."""
    defaults: Any = {
        key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"
    }
    with matplotlib.rc_context({**defaults, **_STYLE}):
        figure = Figure((width / 72, height / 72), dpi=72)
        yield figure.add_axes((52 / width, 34 / height, 1 - 66 / width, 1 - (34 + top) / height))


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    # Numbered ids would repeat between the charts of one page.
    return re.sub(r' id="[\w.]+_\d+"|(?<=>)\s+(?=<)', "", svg[svg.index("<svg") :])
