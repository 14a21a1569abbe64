"""A comparison as one page that needs nothing from outside."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from samerun.comparison.inspection import Inspection
from samerun.comparison.measure import detail
from samerun.comparison.measure.detail import Detail, has_detail, measure_detail
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import DIFFERENCES, Comparison
from samerun.core.entry import GRADIENT_KINDS, WEIGHT_VALUE_KINDS
from samerun.core.errors import SamerunError
from samerun.core.text import count
from samerun.report import charts
from samerun.report.diff import pictures
from samerun.report.diff.pairing import module_trees
from samerun.report.diff.rows import View, choose_views, number, plotted, value_text
from samerun.report.diff.summary import summarise
from samerun.report.templating import render, script_json
from samerun.report.wording import lead_of

_MOST_DETAILS = 250
_MOST_ELEMENTS = 60_000_000
_CLOSE_UP_BYTES = 3 * 2**20
_GROUPS = ("activations", "gradients", "weights", "logged")


def render_diff_page(comparison: Comparison) -> str:
    """Return the page. It reads the runs again for the tensors, if they are still there."""
    inspection = Inspection(comparison)
    views = choose_views(comparison, inspection)
    details, looked_at = _details(comparison, views)
    by_step, limits = _error_by_step(comparison, inspection.steps)
    findings = [pair.finding for view in views for _, pair, _ in view.rows if pair.finding]
    sizes = [plotted(found) for found in findings] + [found.limit or 0 for found in findings]
    sizes += [*limits, *(error for _, errors in by_step.values() for error in errors.tolist())]
    scale = charts.ErrorScale.around(sizes)
    drawn = {
        "order": charts.order_frame(scale, max((view.entries for view in views), default=1)),
        "steps": charts.error_by_step(scale, by_step, limits),
        "histogram": charts.histogram_frame(max((max(c["histogram"]) for c in details), default=1)),
    }
    lead = lead_of(comparison) or comparison.first_inexact
    views.sort(key=lambda view: (view.step, view.rank))
    places = ((v, place, pair) for v, view in enumerate(views) for place, pair, _ in view.rows)
    data = {
        "views": [
            {
                "step": view.step,
                "rank": view.rank,
                "rows": [encoded for _, _, encoded in view.rows],
                "closeUps": {at: looked_at[id(p)] for at, p, _ in view.rows if id(p) in looked_at},
            }
            for view in views
        ],
        "lead": next(
            ([v, place] for v, place, pair in places if lead and pair.finding is lead), None
        ),
        "blamed": comparison.first is not None,
        "rtol": _given_limit(comparison),
        "closeUps": details,
        "axes": {name: {"x": chart.x, "y": chart.y} for name, chart in drawn.items()},
        "scale": [scale.low, scale.high, scale.gap],
        "bins": [detail.LOWEST_DECADE, detail.BINS_PER_DECADE],
        "heat": {"bar": pictures.colour_bar(), "decades": pictures.DECADES},
    }
    return render(
        "diff.html",
        summary=summarise(comparison, 200, 2000),
        limited=bool(limits),
        trees=module_trees(comparison),
        blamed=comparison.culprit,
        culprit=comparison.culprit is not None,
        charts={name: charts.themed(chart.svg) for name, chart in drawn.items()},
        left_out=list(_left_out(comparison, inspection, views, looked_at)),
        data=data,
    )


def _given_limit(comparison: Comparison) -> float | None:
    """With an `atol`, no relative error marks where a difference begins."""
    return None if comparison.atol else comparison.rtol


def _error_by_step(
    comparison: Comparison, steps: list[int]
) -> tuple[dict[str, charts.Line], list[float]]:
    """Return each group's largest error in each step, and its median limit."""
    place = {step: number for number, step in enumerate(steps)}
    largest: dict[str, list[float]] = {}
    limits: dict[str, list[float]] = {group: [] for group in _GROUPS}
    for found in comparison.findings:
        if found.reason != "noise" and found.kind not in ("settings", "optimizer_state", "skipped"):
            group = "logged" if found.kind in ("value", "loss") else "activations"
            group = "weights" if found.kind in WEIGHT_VALUE_KINDS else group
            group = "gradients" if found.kind in GRADIENT_KINDS else group
            errors = largest.get(group) or largest.setdefault(group, [0.0] * len(steps))
            errors[place[found.step]] = max(errors[place[found.step]], plotted(found))
            limits[group] += filter(None, [found.limit or _given_limit(comparison)])
    largest = {g: largest[g] for g in _GROUPS if g in largest} or {"all": [0.0] * len(steps)}
    usual = {statistics.median_low(seen) for seen in limits.values() if seen}
    lines = {group: (np.array(steps), np.array(errors)) for group, errors in largest.items()}
    return lines, sorted(usual)


def _details(
    comparison: Comparison, views: list[View]
) -> tuple[list[dict[str, Any]], dict[int, int]]:
    """Look closely at as many pairs as time and room allow. Return the results, and by each
    pair's id the one that it shares with its repeats."""
    marked = [lead_of(comparison), comparison.first, *(f.finding for f in comparison.faults)]
    urgent = {
        id(found): -len(marked) + n for n, found in reversed(list(enumerate(marked))) if found
    }
    repeats: dict[object, list[Outcome]] = {}
    ranked = sorted(
        (urgent.get(id(pair.finding), 0), number > 0, pair.status not in DIFFERENCES, number, place)
        for number, view in enumerate(views)
        for place, (_, pair, _) in enumerate(view.rows)
        if has_detail(pair.reference, pair.candidate, pair.finding)
    )
    elements = 0
    for *_, number_, place in ranked:
        pair = views[number_].rows[place][1]
        hashes = [s.digest.hash for s in (pair.reference, pair.candidate) if s and s.digest]
        key = (pair.entry.shape, *hashes) if len(hashes) == 2 else id(pair)
        # A few huge tensors must not take the time of all that follow them.
        fits = 3 * pair.entry.size <= _MOST_ELEMENTS - elements and len(repeats) < _MOST_DETAILS
        if key in repeats or fits or not repeats:
            elements += 0 if key in repeats else pair.entry.size
            repeats.setdefault(key, []).append(pair)
    shown: list[dict[str, Any]] = []
    looked_at: dict[int, int] = {}
    room = _CLOSE_UP_BYTES
    with ThreadPoolExecutor(4) as pool:
        for pairs, one in zip(repeats.values(), pool.map(_look, repeats.values()), strict=True):
            if one is not None and (room := room - len(script_json(one))) > 0:
                looked_at |= {id(pair): len(shown) for pair in pairs}
                shown.append(one)
    return shown, looked_at


def _look(pairs: list[Outcome]) -> dict[str, Any] | None:
    try:
        found = measure_detail(pairs[0].reference, pairs[0].candidate, pairs[0].finding)
    except (SamerunError, OSError):  # the run has changed since it was compared
        return None
    return None if found is None else _shown(found, pairs[0].entry.shape)


def _shown(found: Detail, shape: tuple[int, ...]) -> dict[str, Any]:
    heat, largest = pictures.heat_map(found.heat)
    images = found.images and [
        *map(pictures.picture, found.images[:2]),
        pictures.heat_map(found.images[2])[0],
    ]
    return {
        "worst": [[list(i), value_text(r), value_text(c), number(e)] for i, r, c, e in found.worst],
        "equal": found.equal,
        "nonfinite": found.nonfinite,
        "histogram": found.histogram,
        "heat": heat,
        "largest": number(largest),
        "cell": found.cell,
        "cells": found.heat.shape,
        "shape": shape,
        "images": images,
    }


def _left_out(
    comparison: Comparison, inspection: Inspection, views: list[View], looked_at: dict[int, int]
) -> Iterator[str]:
    pairs = [pair for view in views for _, pair, _ in view.rows]
    listed, total = sum(pair.finding is not None for pair in pairs), len(comparison.findings)
    if listed < total:
        yield (
            f"This page lists {listed:,} of {total:,} findings; {total - listed:,} are left out. "
            "It keeps the culprit's step first, and samerun diff --json has them all."
        )
    if (steps := len({view.step for view in views})) < len(inspection.steps) and views:
        yield (
            f"{steps:,} of {len(inspection.steps):,} steps can be opened. "
            "The chart across steps covers all."
        )
    if plain_ones := sum(
        has_detail(pair.reference, pair.candidate, pair.finding) and id(pair) not in looked_at
        for pair in pairs
    ):
        yield (
            "Histograms and heat maps are left out for "
            f"{count(plain_ones, 'listed entry', 'listed entries')}."
        )
    if not inspection.intact:
        yield "The runs could not be read again, so identical entries and heat maps are left out."
