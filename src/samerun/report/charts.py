"""Charts as SVG. They hold none of the user's text, which the page sets beside them."""

import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from samerun.comparison.measure import detail
from samerun.core.dtypes import Array
from samerun.core.text import short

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


class Chart(NamedTuple):
    """A drawing, and where its data lie in it: the limits of each axis, and then their places.
    The page's script uses those to put marks on it, and to read clicks. Log axes give decades."""

    svg: str
    x: tuple[float, float, float, float]
    y: tuple[float, float, float, float]


class ErrorScale(NamedTuple):
    """A log axis of errors, with a row below it for none and a row above it for no number."""

    low: int
    high: int

    @classmethod
    def around(cls, errors: Sequence[float]) -> "ErrorScale":
        """Return whole decades that hold the errors, as far as that stays readable."""
        sizes = [error for error in errors if 0 < error < math.inf] or [1e-7, 1.0]
        low = min(max(math.floor(math.log10(min(sizes))), -18), 5)
        return cls(low, max(min(math.ceil(math.log10(max(sizes))), 8), low + 2))

    @property
    def gap(self) -> float:
        """How far the two extra rows lie from the numbers, in decades."""
        return (self.high - self.low) / 8

    def place(self, errors: Array) -> Array:
        """Return the height at which each error is drawn."""
        with np.errstate(divide="ignore"):
            decades = np.log10(errors).clip(self.low, self.high)
        decades[errors == 0], decades[errors == np.inf] = self.low - self.gap, self.high + self.gap
        placed: Array = 10**decades
        return placed

    def draw(self, axes: Axes) -> None:
        """Make it the vertical axis."""
        decades = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 7))
        rows = {self.low - self.gap: "none", self.high + self.gap: "n/a"}
        ticks = rows | {float(decade): short(10.0**decade) for decade in decades}
        _log_ticks(axes, ticks, self.low - 1.5 * self.gap, self.high + 1.5 * self.gap)
        axes.set_ylabel("relative error")


def order_frame(scale: ErrorScale, entries: int) -> Chart:
    """Return empty axes for the errors of a step's entries."""
    with _axes(700, 250) as axes:
        scale.draw(axes)
        axes.set(xlim=(-0.6 - entries / 100, entries * 1.01), xlabel="entry, in execution order")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return _chart(axes)


def error_by_step(scale: ErrorScale, lines: Mapping[str, Line], limits: Sequence[float]) -> Chart:
    """Draw the largest error in each step, as one line for each group of entries."""
    with _axes(400, 250, top=24) as axes:
        scale.draw(axes)
        _plot(axes, {name: (x, scale.place(y)) for name, (x, y) in lines.items()}, "step", True)
        for limit in scale.place(np.array(limits, float)):
            axes.axhline(limit, color=COLOURS["muted"], linestyle="--", linewidth=1)
        return _chart(axes)


def histogram_frame(most: int) -> Chart:
    """Return empty axes for counts of elements by their error."""
    with _axes(320, 160) as axes:
        top = max(math.ceil(math.log10(most or 1)), 1)
        decades = range(0, top + 1, math.ceil(top / 5))
        _log_ticks(axes, {n: f"1e{n}" if n > 3 else f"{10**n:,}" for n in decades}, -0.4, top)
        low, high = detail.LOWEST_DECADE, detail.HIGHEST_DECADE
        axes.set_xticks(range(low, high + 1, 3), [short(10.0**n) for n in range(low, high + 1, 3)])
        axes.set(xlim=(low, high), xlabel="error over the largest magnitude", ylabel="elements")
        return _chart(axes)


def curve(lines: Mapping[str, Line], along: str) -> str:
    """Draw a logged number. A cross at the top marks a value that is not finite."""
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
        return _chart(axes).svg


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


def _log_ticks(axes: Axes, ticks: Mapping[Any, str], low: float, high: float) -> None:
    axes.set_yscale("log")
    axes.set_yticks([10.0**decade for decade in ticks], list(ticks.values()))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(10.0**low, 10.0**high)


@contextmanager
def _axes(width: int, height: int, top: int = 8) -> Iterator[Axes]:
    """The user's own matplotlib settings neither reach the chart nor change."""
    defaults: Any = {
        key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"
    }
    with matplotlib.rc_context({**defaults, **_STYLE}):
        figure = Figure((width / 72, height / 72), dpi=72)
        yield figure.add_axes((52 / width, 34 / height, 1 - 66 / width, 1 - (34 + top) / height))


def _chart(axes: Axes) -> Chart:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    # Numbered ids would repeat between the charts of one page.
    svg = re.sub(r' id="[\w.]+_\d+"|(?<=>)\s+(?=<)', "", svg[svg.index("<svg") :])
    box, height = axes.bbox, figure.bbox.height
    low, high = np.log10(axes.get_ylim()) if axes.get_yscale() == "log" else axes.get_ylim()
    x = (*map(float, axes.get_xlim()), float(box.x0), float(box.x1))
    y = (float(low), float(high), float(height - box.y0), float(height - box.y1))
    return Chart(svg, x, y)  # type: ignore[arg-type]
