"""A comparison in words, as the page, the notebook and Markdown all show it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from samerun.comparison.coverage import UNOBSERVED
from samerun.comparison.result import DIFFERENCES, Comparison, Finding
from samerun.core.text import plain
from samerun.report.diff.lines import preface, source_lines
from samerun.report.diff.notes import notes
from samerun.report.diff.pairing import pairing
from samerun.report.diff.text import explanation, faults, headline
from samerun.report.setup_text import shown, source_diff
from samerun.report.wording import difference, entry_name, is_ranked


class ShownChange(NamedTuple):
    """A setup change. Text of several lines has `lines`, a diff, in place of the two values."""

    path: str
    reference: str
    candidate: str
    lines: list[str] | None

    @property
    def edits(self) -> list[str]:
        """The first few lines that were removed, and the first few that were added."""
        sides = ([line for line in self.lines or () if line.startswith(sign)] for sign in "-+")
        return [line for side in sides for line in side[:2]]


class ShownFinding(NamedTuple):
    """A finding on one line."""

    where: str
    name: str
    status: str
    difference: str


@dataclass(frozen=True)
class Summary:
    """Each list that has a limit is followed by how many more there are."""

    verdict: str
    headline: str
    reference: str
    candidate: str
    across_ranks: bool
    explanation: list[str]
    faults: list[str]
    notes: list[str]
    not_covered: list[str]
    counts: dict[str, int]
    why: str
    changes: list[ShownChange]
    more_changes: int
    findings: list[ShownFinding]
    """The differences or, without any, the other findings."""
    more_findings: int
    unchecked: list[ShownFinding]
    more_unchecked: int
    unobserved: list[tuple[str, str, str]]
    more_unobserved: int
    preface: list[str]
    lines: list[str]
    aligned: list[str]


def summarise(comparison: Comparison, rows: int, diff_lines: int) -> Summary:
    """Put at most `rows` rows in each list, and `diff_lines` lines in all the source diffs."""
    differences = [found for found in comparison.findings if found.status in DIFFERENCES]
    findings = differences or comparison.findings
    unchecked = [found for found in comparison.findings if found.status == "unchecked"]
    ranked = is_ranked(comparison)
    # The setups of two programs differ everywhere, so their first change is no likely cause.
    ported = comparison.alignment is not None and comparison.alignment.by_content
    unobserved: list[tuple[str, str, str]] = [
        (plain(f"{u.model}: {u.name}" if u.name else u.model), UNOBSERVED[u.reason], u.run)
        for u in comparison.unobserved[:rows]
    ]
    return Summary(
        comparison.verdict,
        headline(comparison),
        plain(comparison.reference),
        plain(comparison.candidate),
        comparison.across_ranks,
        list(explanation(comparison)),
        list(faults(comparison)),
        [
            *notes(comparison),
            *["What follows the first difference was not compared."] * comparison.stopped,
        ],
        comparison.not_covered,
        {status: number for status, number in comparison.counts.items() if number},
        "Why, probably" if comparison.first and not ported else "The setup differs",
        list(_changes(comparison, rows, diff_lines)),
        max(len(comparison.setup) - rows, 0),
        [_finding(found, ranked) for found in findings[:rows]],
        max(len(findings) - rows, 0),
        [_finding(found, ranked) for found in unchecked[:rows]],
        max(len(unchecked) - rows, 0),
        unobserved,
        len(comparison.unobserved) - len(unobserved),
        preface=list(preface(comparison)),
        lines=list(source_lines(comparison)),
        aligned=list(pairing(comparison)),
    )


def _changes(comparison: Comparison, rows: int, room: int) -> Iterator[ShownChange]:
    for change in comparison.setup[:rows]:
        lines = source_diff(change, context=2)
        if lines is not None:
            kept = [plain(line.expandtabs(4), 160) for line in lines[: room // 2]]
            more = [f"... {len(lines) - len(kept):,} more lines"] * (len(lines) > len(kept))
            lines, room = kept + more, room - len(kept)
        values = (plain(shown(side), 160) for side in (change.reference, change.candidate))
        yield ShownChange(
            plain(change.path.removeprefix("model."), 160), next(values), next(values), lines
        )


def _finding(found: Finding, ranked: bool) -> ShownFinding:
    where = f"{found.step}, rank {found.rank}" if ranked else str(found.step)
    return ShownFinding(where, entry_name(found), found.status, difference(found))
