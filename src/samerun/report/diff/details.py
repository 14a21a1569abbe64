"""Choosing the entries that get a histogram and a heat map, and saying why the others do not."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from samerun.comparison.measure.detail import has_detail, measure_detail
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import DIFFERENCES, Comparison
from samerun.core.dtypes import family
from samerun.core.errors import SamerunError
from samerun.report.diff.images import image_pair
from samerun.report.diff.rows import View, marked_findings, number, value_text
from samerun.report.heat import encode_cells
from samerun.report.templating import script_json

MOST_DETAILS = 250
MOST_ELEMENTS = 60_000_000
_MOST_BYTES = 3 * 2**20

REASONS = {
    "alone": "only one run has this entry.",
    "unread": "the runs could not be read again when the page was made.",
    "no_tensor": "this is not a tensor of numbers in both runs.",
    "shape": "the shapes differ, so no element has a counterpart.",
    "single": "this is a single number.",
    "digest": "only digests were kept, so there are no elements to show. "
    "To see them, record this step in full with --steps.",
    "equal": "no element has another value.",
    "unmeasured": "its elements were not compared.",
    "large": f"a page reads at most {MOST_ELEMENTS // 10**6} million elements for heat maps, "
    "and this tensor did not fit. The culprit's step goes first.",
    "full": f"a page holds at most {MOST_DETAILS} of them, or {_MOST_BYTES // 2**20} MB. "
    "The culprit's step goes first.",
}
"""What follows "No heat map:" in the panel."""


class Details(NamedTuple):
    """The details that were made and, by each pair's id, its place in them or a key of REASONS."""

    shown: list[dict[str, Any]]
    of_pair: dict[int, int | str]


def choose_details(comparison: Comparison, views: list[View]) -> Details:
    """Look closely at as many pairs as time and room allow. Repeats of a pair share one look."""
    urgent = {id(found): n for n, found in enumerate(reversed(marked_findings(comparison)), 1)}
    ranked = [
        ((-urgent.get(id(pair.finding), 0), n > 0, pair.status not in DIFFERENCES), pair)
        for n, view in enumerate(views)
        for _, pair, _ in view.rows
        if pair.finding
    ]
    details = Details([], {})
    repeats: dict[object, list[Outcome]] = {}
    elements = 0
    for _, pair in sorted(ranked, key=lambda item: item[0]):
        hashes = [s.digest.hash for s in (pair.reference, pair.candidate) if s and s.digest]
        key = (pair.entry.shape, *hashes) if len(hashes) == 2 else id(pair)
        if not has_detail(pair.reference, pair.candidate, pair.finding):
            details.of_pair[id(pair)] = _why_none(pair)
        elif key in repeats:
            repeats[key].append(pair)
        elif len(repeats) >= MOST_DETAILS:
            details.of_pair[id(pair)] = "full"
        # A few huge tensors must not take the time of all that follow them.
        elif repeats and 3 * pair.entry.size > MOST_ELEMENTS - elements:
            details.of_pair[id(pair)] = "large"
        else:
            repeats[key], elements = [pair], elements + pair.entry.size
    room = _MOST_BYTES
    with ThreadPoolExecutor(4) as pool:
        for pairs, one in zip(repeats.values(), pool.map(_look, repeats.values()), strict=True):
            place: int | str = "unread" if one is None else "full"
            if one is not None and (room := room - len(script_json(one))) > 0:
                place = len(details.shown)
                details.shown.append(one)
            details.of_pair.update({id(pair): place for pair in pairs})
    return details


def _why_none(pair: Outcome) -> str:
    r, c, found = pair.reference, pair.candidate, pair.finding
    assert found is not None
    if found.reference is None or found.candidate is None:
        return "alone"
    if any(not s.dtype or family(s.dtype) == "opaque" for s in (found.reference, found.candidate)):
        return "no_tensor"
    if found.reference.shape != found.candidate.shape:
        return "shape"
    if r is None or c is None:
        return "unread"
    if r.size == 1:
        return "single"
    if not (r.full and c.full):
        return "digest"
    return "equal" if found.max_abs == 0 else "unmeasured"


def _look(pairs: list[Outcome]) -> dict[str, Any] | None:
    pair = pairs[0]
    try:
        found = measure_detail(pair.reference, pair.candidate, pair.finding)
    except (SamerunError, OSError):  # the run has changed since it was compared
        return None
    if found is None:
        return None
    return {
        "worst": [[list(i), value_text(r), value_text(c), number(e)] for i, r, c, e in found.worst],
        "equal": found.equal,
        "nonfinite": found.nonfinite,
        "histogram": found.histogram,
        "heat": {**encode_cells(found.heat), "shape": found.tensors[0].shape, "cell": found.cell},
        "images": image_pair(*found.tensors, found.worst[0][0], pair.entry.kind)
        if found.worst
        else None,
    }
