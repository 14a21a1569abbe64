"""A comparison as one page that needs nothing from outside."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlencode

from samerun.comparison.inspection import Inspection
from samerun.comparison.measure import detail
from samerun.comparison.result import Comparison, Finding
from samerun.core.text import count, plain
from samerun.report.diff.details import REASONS, Details, choose_details
from samerun.report.diff.lines import lines_at_fault
from samerun.report.diff.pairing import module_trees
from samerun.report.diff.rows import View, choose_views, marked_findings
from samerun.report.diff.steps import step_chart
from samerun.report.diff.summary import ShownChange, Summary, summarise
from samerun.report.diff.text import fault_line, faults_title, quantised, worst_first
from samerun.report.heat import palette
from samerun.report.templating import render
from samerun.report.wording import command_line
from samerun.setup.changes import ABSENT

_ROWS = 200


class ShownFault(NamedTuple):
    """A module that differs on its own, and the address of its entry in the page."""

    text: str
    address: str


def render_diff_page(comparison: Comparison) -> str:
    """Return the page. It reads the runs again for the tensors, if they are still there."""
    inspection = Inspection(comparison)
    views = choose_views(comparison, inspection)
    details = choose_details(comparison, views)
    views.sort(key=lambda view: (view.step, view.rank))
    faults = worst_first(comparison) if len(comparison.faults) > 1 else []
    summary = summarise(comparison, _ROWS, 2000)
    return render(
        "diff.html",
        summary=summary,
        leading_changes=_leading_changes(comparison, summary),
        comparison=comparison,
        sides=_sides(comparison),
        lines=lines_at_fault(comparison),
        quantised=list(quantised(comparison)),
        faults_title=faults_title(comparison),
        faults=[ShownFault(fault_line(f), _address(f.finding)) for f in faults[:_ROWS]],
        close_is_relative=_close_is_relative(comparison),
        trees=module_trees(comparison),
        left_out=list(_left_out(comparison, inspection, views, details)),
        data=_data(comparison, inspection, views, details),
    )


def _data(
    comparison: Comparison, inspection: Inspection, views: list[View], details: Details
) -> dict[str, Any]:
    """Return what the page's script works from."""
    lead = next(iter(marked_findings(comparison)), None)
    places = ((v, place, pair) for v, view in enumerate(views) for place, pair, _ in view.rows)
    return {
        "views": [
            {
                "step": view.step,
                "rank": view.rank,
                "entries": view.entries,
                "rows": [encoded for _, _, encoded in view.rows],
                "details": {at: details.of_pair[id(p)] for at, p, _ in view.rows if p.finding},
            }
            for view in views
        ],
        "lead": next(([v, at] for v, at, pair in places if lead and pair.finding is lead), None),
        "blamed": comparison.first is not None,
        # With an `atol`, no relative error marks where a difference begins.
        "rtol": None if comparison.atol else comparison.rtol,
        "steps": step_chart(comparison, inspection.steps, inspection.findings),
        "details": details.shown,
        "reasons": {key: REASONS[key] for key in details.of_pair.values() if isinstance(key, str)},
        "bins": [detail.LOWEST_DECADE, detail.HIGHEST_DECADE, detail.BINS_PER_DECADE],
        "palette": palette(),
    }


def _sides(comparison: Comparison) -> list[str]:
    """Name the reference and the candidate. The folders of `explain` say nothing, and are
    usually gone."""
    paths = {"reference": comparison.reference, "candidate": comparison.candidate}
    if comparison.inquiry is None:
        return [plain(path) for path in paths.values()]
    names = []
    for side, name in zip(paths, comparison.inquiry.names, strict=True):
        command = command_line(comparison.commands.get(side, ())) or plain(paths[side])
        names.append(command + f" ({plain(name, 40)})" * (name != side))
    return names


def _leading_changes(comparison: Comparison, summary: Summary) -> list[tuple[int, ShownChange]]:
    """Return the setup changes for the top of the page, each with its number in the table.

    Where runs were paired by value, a module that one setup lacks has often only another name.
    """
    ported = comparison.alignment is not None and comparison.alignment.by_content
    numbered = enumerate(zip(summary.changes, comparison.setup, strict=False), 1)
    return [
        (number, shown)
        for number, (shown, change) in numbered
        if not (ported and ABSENT in (change.reference, change.candidate))
    ][:3]


def _address(found: Finding) -> str:
    """The same fields as `addressOf` in address.js gives."""
    fields = {
        "step": found.step,
        "rank": found.rank,
        "model": plain(found.model or ""),
        "module": plain(found.module or ""),
        "entry": plain(found.name),
        "kind": found.kind,
        "call": found.call,
    }
    return f"#{urlencode(fields)}"


def _close_is_relative(comparison: Comparison) -> bool:
    """Whether entries after the culprit are called close under limits that its error widened."""
    given = comparison.exact or comparison.rtol is not None or comparison.atol is not None
    later = comparison.counts["close"] > comparison.before.get("close", 0)
    return bool(comparison.culprit and later and not given and not comparison.replayed)


def _left_out(
    comparison: Comparison, inspection: Inspection, views: list[View], details: Details
) -> Iterator[str]:
    listed, total = len(details.of_pair), len(comparison.findings)
    if listed < total:
        yield (
            f"This page lists {listed:,} of {total:,} findings; {total - listed:,} are left out. "
            "It keeps the culprit's step first, and samerun diff --json has them all."
        )
    if (steps := len({view.step for view in views})) < len(inspection.steps) and views:
        yield f"The entries of {steps:,} of {len(inspection.steps):,} steps can be opened."
    if without := sum(place in ("large", "full") for place in details.of_pair.values()):
        yield (
            "For lack of room, histograms and heat maps are left out for "
            f"{count(without, 'listed entry', 'listed entries')}."
        )
    if not inspection.intact:
        yield "The runs could not be read again, so identical entries and heat maps are left out."
