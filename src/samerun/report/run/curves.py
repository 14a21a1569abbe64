"""A number along a run, as a chart with its caption."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from samerun.core.text import plain
from samerun.report import charts

Point = tuple[int, float, float]
"""A step, the share of it that had passed, and the value."""


@dataclass(frozen=True)
class Curve:
    """A number that was seen once, or comes past the limit, has no chart."""

    name: str
    caption: str
    svg: str | None
    anchor: str | None = None


def curve(name: str, lines: Mapping[str, list[Point]], drawn: bool = True) -> Curve:
    """Draw the first few lines. Their labels go into the chart, so they hold no user's text."""
    every = [point for points in lines.values() for point in points]
    if len(every) == 1:
        return Curve(plain(name), f"{every[0][2]:.8g}", None)
    finite = [value for _, _, value in every if math.isfinite(value)]
    parts = [f"last {next(iter(lines.values()))[-1][2]:.5g}"]
    parts += [f"lowest {min(finite):.5g}", f"highest {max(finite):.5g}"] if finite else []
    parts += [f"{len(every) - len(finite):,} not finite (crosses)"] * (len(finite) < len(every))
    by_step = len({step for step, _, _ in every}) > 1
    tables = {label: np.array(lines[label]) for label in list(lines)[: charts.MOST_LINES]}
    placed = {
        label: (t[:, 0] + t[:, 1] if by_step else np.arange(len(t)), t[:, 2])
        for label, t in tables.items()
    }
    svg = charts.curve(placed, "step" if by_step else "call") if drawn else None
    return Curve(plain(name), ", ".join(parts), svg)
