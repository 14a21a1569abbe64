"""Choosing the steps and entries that fit on a page, and putting them in the page's terms."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from samerun.comparison.inspection import Inspection
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import DIFFERENCES, Comparison, Finding, Side
from samerun.core.entry import Entry
from samerun.core.text import plain
from samerun.report.diff.text import worst_first
from samerun.report.templating import script_json
from samerun.report.wording import difference, error_size, holds, lead_of

MOST_STEPS = 40
MOST_ROWS = 20_000
_MOST_BYTES = 10 * 2**20


class View(NamedTuple):
    """What the page shows of one rank's step: the place, pair and encoded row of each entry."""

    step: int
    rank: int
    entries: int
    rows: list[tuple[int, Outcome, msgspec.Raw]]


def marked_findings(comparison: Comparison) -> list[Finding]:
    """Return the findings that the top of the page names, starting with the one it opens on."""
    horizon = comparison.horizon.finding if comparison.horizon else None
    named = [lead_of(comparison), horizon, comparison.first, comparison.first_inexact]
    return [*filter(None, named), *(fault.finding for fault in worst_first(comparison))]


def is_one_sided(findings: Sequence[Finding]) -> bool:
    """Whether these are the findings of a step that only one run has."""
    return bool(findings) and all(f.reason in ("no_step", "cut_short") for f in findings)


def choose_views(comparison: Comparison, inspection: Inspection) -> list[View]:
    """Return as much as fits, starting with the step and rank of the culprit."""
    marked = marked_findings(comparison)
    lead = next(iter(marked), None)
    views: list[View] = []
    rows, room = MOST_ROWS, _MOST_BYTES
    for step in _steps_by_interest(inspection, marked):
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


def _steps_by_interest(inspection: Inspection, marked: list[Finding]) -> list[int]:
    """Order the steps: the lead's and its neighbours, the marked ones, and then a spread."""
    steps = inspection.steps
    at = steps.index(marked[0].step) if marked else 0
    near = steps[at : at + 1] + steps[max(at - 1, 0) : at + 3]
    shared = [s for s in steps if not is_one_sided(inspection.findings.get(s, ()))] or steps
    # The ends, the middle, the quarters and so on: wherever room runs out, no stretch is bare.
    shares = [1, *(int(f"{n:07b}"[::-1], 2) / 128 for n in range(128))]
    spread = [shared[round(share * (len(shared) - 1))] for share in shares if shared]
    return list(dict.fromkeys([*near, *(found.step for found in marked), *spread]))[:MOST_STEPS]


def _by_interest(pairs: list[Outcome], lead: Finding | None) -> list[tuple[int, Outcome]]:
    """Order a step: the lead and its surroundings, the largest errors, then the earliest."""
    if len(pairs) <= MOST_ROWS // 20:
        return sorted(enumerate(pairs), key=lambda item: item[1].finding is not lead)
    at = next((n for n, pair in enumerate(pairs) if lead and pair.finding is lead), 0)
    errors = {n: error_size(pair.finding) for n, pair in enumerate(pairs) if pair.finding}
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
    entry, found, other = pair.entry, pair.finding, pair.candidate
    row: dict[str, Any] = {
        "at": place,
        "kind": entry.kind,
        "name": plain(entry.name),
        "call": entry.call or None,
        "model": entry.model and plain(entry.model),
        "module": entry.module and plain(entry.module),
        "type": entry.module_type and plain(entry.module_type, 60),
        "alias": plain(other.name) if other and other.name != entry.name else None,
        "status": pair.status,
        "r": _side(pair.reference, found.reference if found else None),
        "c": _side(pair.candidate, found.candidate) if found else None,
    }
    if found is not None:
        figures = (found.rel_l2, found.rel_max, found.max_abs, found.cosine, found.limit)
        row |= {
            "how": difference(found),
            "noise": found.reason == "noise" or None,
            "doubt": found.reason == "near_limit" or None,
            "estimated": found.estimated or None,
            "y": number(error_size(found)),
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
