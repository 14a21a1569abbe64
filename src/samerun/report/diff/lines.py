"""The lines at fault, and what `explain` found on its way to them."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from samerun.comparison.result import Comparison
from samerun.core.operation import Divergence
from samerun.core.text import count, plain

_SIDES = ("reference", "candidate")
Row = tuple[str, str, str]


def preface(comparison: Comparison) -> Iterator[str]:
    """Yield what must be known before the verdict: that the reference is not deterministic."""
    if comparison.inquiry and comparison.inquiry.reference_differs_from_itself:
        yield "NOT DETERMINISTIC: the reference differs from itself"
        yield from (f"  Confirmed: {cause}." for cause in comparison.causes)


class LinesAtFault(NamedTuple):
    """A row is a side's name, a file with a line number, and that line's text."""

    before: list[str]
    likeliest: list[Row]
    happens: list[str]
    others: list[Row]


def lines_at_fault(comparison: Comparison) -> LinesAtFault:
    """Return each side's likeliest line, what happens there, and the runners-up."""
    culprit, inquiry = comparison.culprit, comparison.inquiry
    before = list(_origin(comparison))
    if culprit is None or not culprit.lines:
        return LinesAtFault(before, [], [], [])
    names = dict(zip(_SIDES, inquiry.names if inquiry else _SIDES, strict=True))
    rows = [
        (
            plain(names[line.side], 20),
            f"{plain(_short(line.file), 60)}:{line.line}",
            plain(line.text, 120),
        )
        for line in culprit.lines
    ]
    sides = [line.side for line in culprit.lines]
    first = [sides.index(side) for side in _SIDES if side in sides]
    rest = [row for at, row in enumerate(rows) if at not in first]
    shared = Counter(row[1:] for row in rest)
    merged = (("both", *row[1:]) if shared[row[1:]] > 1 else row for row in rest)
    happens = list(_what_happens(culprit.divergence)) if culprit.divergence else []
    return LinesAtFault(before, [rows[at] for at in first], happens, list(dict.fromkeys(merged)))


def source_lines(comparison: Comparison) -> Iterator[str]:
    """Yield the lines at fault as text, in columns."""
    before, likeliest, happens, others = lines_at_fault(comparison)
    widths = [max((len(row[n]) for row in likeliest + others), default=0) for n in (0, 1)]

    def shown(row: Row) -> str:
        return f"{row[0]:{widths[0]}}   {row[1]:{widths[1]}}   {row[2]}".rstrip()

    yield from (*before, *map(shown, likeliest), *happens)
    yield from ["Less likely:", *map(shown, others)] if others else ()


def _origin(comparison: Comparison) -> Iterator[str]:
    culprit, inquiry = comparison.culprit, comparison.inquiry
    if comparison.commit and inquiry:
        yield f"First changed by {comparison.commit[:12]} {plain(inquiry.commit_subject, 72)}"
    if culprit is not None and culprit.optimiser_error:
        yield "The graph optimiser is at fault: the same graph, unoptimised, gives another output."
    elif culprit is not None and culprit.reason == "compiler":
        yield "Compiled, it differs from the same code run eagerly."


def _short(file: str) -> str:
    """A library's file goes by its path within the environment."""
    return file.rpartition("site-packages/")[2].rpartition("dist-packages/")[2]


def _what_happens(found: Divergence) -> Iterator[str]:
    sentences = ["In its backward pass:"] * (found.backward and found.operands_agree)
    sentences += ["Its operands agree."] * found.operands_agree
    if found.arguments is not None and found.factor is None:
        ours, theirs = (side.split(", ") for side in found.arguments)
        reference, candidate = (
            ", ".join(item for item in one if item not in other) or "the default"
            for one, other in ((ours, theirs), (theirs, ours))
        )
        sentences.append(f"It is given {plain(candidate, 60)}, not {plain(reference, 60)}.")
    if found.factor is not None:
        factor = next(
            text
            for digits in range(3, 18)
            if (text := f"{found.factor:.{digits}g}") != "1" or digits == 17
        )
        sentences.append(f"Its result is {factor} times the reference's.")
    if sentences:
        yield " ".join(sentences).replace(": Its", " its")
    if found.harmless_edits:
        edits = count(
            found.harmless_edits, "other edited line changes", "other edited lines change"
        )
        yield f"{edits} at most the rounding."


def inquiry_notes(comparison: Comparison) -> Iterator[str]:
    """Yield what the experiments showed, and what they cost."""
    if (inquiry := comparison.inquiry) is not None:
        yield from (plain(remark, 400) for remark in inquiry.remarks)
        seconds = sum(experiment.seconds for experiment in inquiry.experiments)
        yield f"This took {count(len(inquiry.experiments), 'run')}, {seconds:.0f} s in all."
