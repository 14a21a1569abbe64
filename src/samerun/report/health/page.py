"""The page of `health`: curves and heat maps over one axis of steps, with the symptoms marked.

The template draws the SVG from these coordinates, so that it escapes the modules' names. Places
across are percentages, so the charts fit any window and their text keeps its size.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from samerun.core.dtypes import Array
from samerun.core.text import plain, short
from samerun.report.health.text import Block, blocks, headline, remarks, totals
from samerun.report.heat import encode_cells, palette
from samerun.report.templating import render
from samerun.symptoms.history import row_name
from samerun.symptoms.result import TOTAL, Health, History

CURVE_HEIGHT, ROW_HEIGHT = 110, 15
_MOST_ROWS, _MOST_BLOCKS = 300, 100
_DECADES = 10
"""A log scale shows at most this many, so that one explosion does not flatten the rest."""


class Mark(NamedTuple):
    """A symptom's place in the charts. `number` is that of its block."""

    number: int
    severity: str
    x: float
    title: str
    y: float = 0.0


class Curve(NamedTuple):
    """One figure for each column of steps."""

    title: str
    path: str
    ticks: list[tuple[float, str]]
    crosses: list[float]
    """Where the figure is not finite."""
    figures: list[str]


class HeatMap(NamedTuple):
    """One figure for each module and column of steps."""

    title: str
    rows: list[tuple[str, str, str]]
    """Each module's short and whole name, and the severity of its symptom."""
    cells: dict[str, Any]
    scale: tuple[str, str]
    marks: list[Mark]
    left_out: int


def render_health_page(result: Health) -> str:
    """Return a page that works offline."""
    history, found = result.history, blocks(result)[:_MOST_BLOCKS]
    curves = [
        _curve("Loss", history.loss),
        _curve("Gradient norm", history.gradient_norms.get(TOTAL, ())),
        _curve("Update over weight", history.update_sizes.get(TOTAL, ())),
    ]
    maps = [
        _heat_map("Gradient norm by module", history.gradient_norms, history, found),
        _heat_map("Update over weight by module", history.update_sizes, history, found),
    ]
    marks = [
        Mark(number, block.symptoms[0].severity, _x(history, block.symptoms[0].step), block.title)
        for number, block in enumerate(found if history.steps else (), 1)
    ]
    merged = len(history.steps) < result.steps
    return render(
        "health.html", headline=headline(result), blocks=found, remarks=list(remarks(result)),
        totals=totals(result), status=("healthy", "fault", "note")[result.exit_status],
        subject=plain(result.run or " ".join(result.command), 300), marks=_stacked(marks),
        curves=[c for c in curves if c], maps=[m for m in maps if m], ticks=_step_ticks(history),
        rank=history.rank if result.world_size > 1 or result.children else None,
        merged=merged, data={"steps": history.steps, "merged": merged, "palette": palette()},
        more=len(result.symptoms) - sum(len(block.symptoms) for block in found),
        height=CURVE_HEIGHT, row_height=ROW_HEIGHT,
    )  # fmt: skip


def _x(history: History, step: int) -> float:
    return _middle(max(bisect_right(history.steps, step) - 1, 0), len(history.steps))


def _middle(column: int, columns: int) -> float:
    return round((column + 0.5) * 100 / columns, 2)


def _stacked(marks: list[Mark]) -> list[Mark]:
    """Give badges that would cover each other a level each, as `y`."""
    placed: list[Mark] = []
    for mark in marks:
        taken = {other.y for other in placed if abs(other.x - mark.x) < 4}
        placed.append(mark._replace(y=next(n for n in range(len(marks)) if n not in taken)))
    return placed


def _step_ticks(history: History) -> list[tuple[float, str]]:
    if not history.steps:
        return []
    first, last = history.steps[0], history.steps[-1]
    steps = MaxNLocator(10, integer=True, steps=[1, 2, 5, 10]).tick_values(
        first, max(last, first + 1)
    )
    return [(_x(history, int(n)), f"{int(n):,}") for n in steps if first <= n <= last]


def _numbers(row: Sequence[float | None]) -> Array:
    """NaN stands for no figure here, and infinity for one that is not finite."""
    return np.array([math.nan if v is None else v if math.isfinite(v) else math.inf for v in row])


def _log_range(values: Array) -> tuple[float, float]:
    decades = np.log10(values[np.isfinite(values) & (values > 0)])
    if not decades.size:
        return 0.0, 1.0
    middle = float(np.median(decades))
    low = max(math.floor(decades.min()), math.floor(middle - _DECADES / 2))
    return low, max(min(math.ceil(decades.max()), low + _DECADES, 308), low + 1)


def _curve(title: str, row: Sequence[float | None]) -> Curve | None:
    values = _numbers(row)
    if np.isnan(values).all():
        return None
    finite = values[np.isfinite(values)].clip(-1e300, 1e300)
    positive = finite[finite > 0]
    if positive.size and finite.min() >= 0 and positive.max() / 30 > positive.min():
        low, high = _log_range(values)
        with np.errstate(divide="ignore"):
            heights = np.log10(values)
        decades = range(int(low), int(high) + 1, math.ceil((high - low) / 4))
        ticks = [(float(n), short(10.0**n)) for n in decades]
    else:
        least, most = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        levels = MaxNLocator(3).tick_values(
            least, most if most > least else least + (abs(least) or 1)
        )
        low, high, heights = levels[0], levels[-1], values
        ticks = [(level, f"{level:.6g}") for level in levels]

    def y(height: float) -> float:
        return round(CURVE_HEIGHT * (1 - (min(max(height, low), high) - low) / (high - low)), 1)

    # The line passes over steps with no figure, as under gradient accumulation.
    path, joined = [], False
    for at in np.flatnonzero(~np.isnan(values)).tolist():
        if np.isfinite(values[at]):
            path.append(f"{'L' if joined else 'M'}{_middle(at, len(values))} {y(heights[at])}h0")
        joined = np.isfinite(values[at])
    crosses = [_middle(at, len(values)) for at in np.flatnonzero(np.isinf(values)).tolist()]
    return Curve(
        title, "".join(path), [(y(level), text) for level, text in ticks],
        crosses[:: len(crosses) // 60 + 1], [*map(_figure, values.tolist())],
    )  # fmt: skip


def _heat_map(
    title: str, table: dict[str, list[float | None]], history: History, found: list[Block]
) -> HeatMap | None:
    if TOTAL not in table:
        return None
    marked = [
        (row_name(s.model, s.module), Mark(number, s.severity, _x(history, s.step), block.title))
        for number, block in enumerate(found, 1)
        for s in block.symptoms
        if s.model is not None and s.reason not in ("data", "loss")
    ]
    severities = {name: mark.severity for name, mark in reversed(marked)}
    every = [name for name in {**history.gradient_norms, **table} if name != TOTAL]
    kept = set(sorted(every, key=lambda name: name not in severities)[:_MOST_ROWS])
    names = [name for name in every if name in kept]
    if not names:
        return None
    values = np.array([_numbers(table.get(name, [None] * len(history.steps))) for name in names])
    low, high = _log_range(values)
    rows = [(plain(name, 44), plain(name, 300), severities.get(name, "")) for name in names]
    tops = {name: (at + 0.5) * ROW_HEIGHT for at, name in enumerate(names)}
    marks = [mark._replace(y=tops[name]) for name, mark in marked if name in tops]
    scale = short(10.0**low), short(10.0**high)
    cells = {**encode_cells(values), "range": (10.0**low, 10.0**high)}
    return HeatMap(title, rows, cells, scale, marks, len(every) - len(names))


def _figure(value: float) -> str:
    return (
        "none" if math.isnan(value) else "NaN or infinity" if math.isinf(value) else f"{value:.4g}"
    )
