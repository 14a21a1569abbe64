"""Choosing the steps and entries that fit on a page, and putting them in the page's terms."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from samerun.comparison.inspection import Inspection
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import DIFFERENCES, Comparison, Finding, Side
from samerun.core.entry import Entry
from samerun.core.text import plain
from samerun.report.templating import script_json
from samerun.report.wording import difference, holds, lead_of

MOST_STEPS = 40
MOST_ROWS = 20_000
_MOST_BYTES = 10 * 2**20


class View(NamedTuple):
    """What the page shows of one rank's step: the place, pair and encoded row of each entry."""

    step: int
    rank: int
    entries: int
    rows: list[tuple[int, Outcome, msgspec.Raw]]


def plotted(found: Finding) -> float:
    """Return the error to draw against the limit: infinite where there is no number."""
    if found.rel_l2 is None or math.isnan(found.rel_l2):
        return math.inf
    by_element = found.status == "different" and found.rel_l2 <= (found.limit or 0)
    return max(found.rel_l2, found.rel_max or 0) if by_element else found.rel_l2


def choose_views(comparison: Comparison, inspection: Inspection) -> list[View]:
    """Return as much as fits, starting with the step and rank of the culprit."""
    lead = lead_of(comparison) or comparison.first_inexact
    views: list[View] = []
    rows, room = MOST_ROWS, _MOST_BYTES
    for step in _steps_by_interest(comparison, inspection.steps, lead):
        ranks = defaultdict(list)
        for pair in inspection.pairs(step):
            ranks[pair.entry.rank].append(pair)
        for rank in sorted(ranks, key=lambda rank: lead is None or rank != lead.rank):
            if views and (len(ranks[rank]) > rows or room <= 0):
                return views
            views.append(View(step, rank, len(ranks[rank]), []))
            for place, pair in _by_interest(ranks[rank], lead)[:rows]:
                if room > 0:
                    encoded = script_json(_row(place, pair))
                    views[-1].rows.append((place, pair, msgspec.Raw(encoded)))
                    rows, room = rows - 1, room - len(encoded)
            views[-1].rows.sort(key=lambda row: row[0])
    return views


def _steps_by_interest(comparison: Comparison, steps: list[int], lead: Finding | None) -> list[int]:
    at = steps.index(lead.step) if lead else 0
    marked = [f.step for f in (comparison.first, comparison.first_inexact) if f]
    near = steps[at : at + 1] + steps[max(at - 1, 0) : at + 3]
    spread = [steps[n * len(steps) // MOST_STEPS] for n in range(MOST_STEPS if steps else 0)]
    return list(dict.fromkeys([*near, *marked, *steps[-1:], *spread]))[:MOST_STEPS]


def _by_interest(pairs: list[Outcome], lead: Finding | None) -> list[tuple[int, Outcome]]:
    """Order a step: the lead and its surroundings, the largest errors, then the earliest."""
    if len(pairs) <= MOST_ROWS // 20:
        return sorted(enumerate(pairs), key=lambda item: item[1].finding is not lead)
    at = next((n for n, pair in enumerate(pairs) if lead and pair.finding is lead), 0)
    errors = {n: plotted(pair.finding) for n, pair in enumerate(pairs) if pair.finding}
    order = [
        at,
        *range(max(at - 200, 0), min(at + 200, len(pairs))),
        *sorted(errors, key=lambda n: -errors[n])[: MOST_ROWS // 20],
        *range(0, len(pairs), len(pairs) // (MOST_ROWS // 20)),
        *(n for n in errors if pairs[n].status in DIFFERENCES),
        *errors,
        *range(len(pairs)),
    ]
    return [(n, pairs[n]) for n in dict.fromkeys(order)]


def _row(place: int, pair: Outcome) -> dict[str, Any]:
    entry, found = pair.entry, pair.finding
    row: dict[str, Any] = {
        "at": place,
        "kind": entry.kind,
        "name": plain(entry.name),
        "call": entry.call or None,
        "model": entry.model and plain(entry.model),
        "module": entry.module and plain(entry.module),
        "type": entry.module_type and plain(entry.module_type, 60),
        "status": pair.status,
        "r": _side(pair.reference, found.reference if found else None),
        "c": _side(pair.candidate, found.candidate) if found else None,
    }
    if found is not None:
        figures = (found.rel_l2, found.rel_max, found.max_abs, found.cosine, found.limit)
        row |= {
            "how": difference(found),
            "noise": found.reason == "noise" or None,
            "estimated": found.estimated or None,
            "y": number(plotted(found)),
            "figures": [*map(number, figures), found.mismatches],
            "index": found.index,
        }
        if found.index is not None:
            row["values"] = [value_text(s and s.value) for s in (found.reference, found.candidate)]
    return {key: value for key, value in row.items() if value is not None}


def _side(entry: Entry | None, side: Side | None) -> list[Any]:
    if entry is None or entry.dtype is None:
        constant = entry and entry.constant
        return [plain(constant[1] or constant[0]) if constant and not side else holds(side)]
    label, digest = plain(f"{entry.dtype}{list(entry.shape)}"), entry.digest
    if digest is None:
        return [label]
    return [label, *map(number, (digest.low, digest.high, digest.norm)), digest.nonfinite]


def value_text(value: object) -> str:
    """Give an element in full. JavaScript's numbers would round a large integer."""
    return (
        plain(str(value), 60)
        if not isinstance(value, float) or not _is_single(value)
        else f"{value:.9g}"
    )


def _is_single(value: float) -> bool:
    return math.frexp(value)[0] * 2**24 % 1 == 0 if math.isfinite(value) else False


def number(value: float | None) -> float | str | None:
    """Round a figure for the page. JSON has no infinity, so that goes as text."""
    if value is None:
        return None
    return rounded if math.isfinite(rounded := float(f"{value:.7g}")) else str(value)
