"""A comparison as a comment on a pull request.

Users' text stands only in code spans and fences, where GitHub makes no link, mention or tag of it.
"""

import re
from collections.abc import Iterator, Sequence

from samerun.comparison.result import Comparison
from samerun.report.diff.summary import Summary, summarise

MAX_CHARACTERS = 60_000
"""GitHub refuses a comment of more than 65,536."""


def render_markdown(comparison: Comparison) -> str:
    """Return a comparison as Markdown that is short enough for a comment on a pull request.

    It gives the verdict, where the runs first differ, the settings that changed, and the first
    values that differ.

    Args:
        comparison: What `compare` or `compare_ranks` returned.

    Example:
        >>> for path, loss in [("runs/a", 0.25), ("runs/b", 0.5)]:
        ...     with samerun.record(path):
        ...         samerun.log("loss", loss)
        >>> print(samerun.render_markdown(samerun.compare("runs/a", "runs/b")))
        ### samerun: different
        <BLANKLINE>
        `runs/b` against `runs/a`: 1 different.
        ...
    """
    for rows in (20, 5, 0):
        text = "\n\n".join(_blocks(summarise(comparison, rows, 4 * rows))) + "\n"
        if len(text) <= MAX_CHARACTERS:
            break
    return text


def _blocks(summary: Summary) -> Iterator[str]:
    yield f"### samerun: {summary.verdict}"
    counts = ", ".join(f"{number:,} {status}" for status, number in summary.counts.items())
    runs = f"{_code(summary.candidate)} against {_code(summary.reference)}"
    runs = f"The ranks of {_code(summary.reference)}" if summary.across_ranks else runs
    yield f"{runs}: {counts or 'no entries'}."
    indented = (f"  {line}" for line in (*summary.lines, *summary.explanation))
    yield _fence([*summary.preface, summary.headline, *indented, *summary.faults])
    if summary.changes:
        yield f"**{summary.why}**"
    if values := [[*map(_code, change[:3])] for change in summary.changes if change.lines is None]:
        yield _table(["Setting", "Reference", "Candidate"], values)
    for change in summary.changes:
        if change.lines is not None:
            yield f"{_code(change.path)} changed:"
            yield _fence(change.lines, "diff")
    if summary.more_changes:
        yield f"{summary.more_changes:,} more setup changes are left out."
    if summary.findings:
        total = len(summary.findings) + summary.more_findings
        yield f"<details><summary>The first {len(summary.findings)} of {total:,}</summary>"
        rows = [[f.where, _code(f.name), f.status, _code(f.difference)] for f in summary.findings]
        yield _table(["Step", "Entry", "Status", "How"], rows)
        yield "</details>"
    if summary.aligned:
        yield "**Aligned**"
        yield _fence(summary.aligned)
    if summary.notes:
        yield _fence(summary.notes)
    if summary.not_covered:
        yield "**Not covered**"
        yield _fence(summary.not_covered)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    padded = f" {text} " if "`" in text or not text.strip() else text
    return f"{_ticks(text, 1)}{padded}{_ticks(text, 1)}"


def _fence(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(lines)
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )
