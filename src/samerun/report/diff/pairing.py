"""What an aligned comparison has paired, in words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from samerun.comparison.correspondence import Paired
from samerun.comparison.result import Comparison
from samerun.core.text import count, plain

_SHOWN = 8


def pairing(comparison: Comparison) -> Iterator[str]:
    """Yield how the rows, the weights and the tensors of the two runs were paired."""
    if (aligned := comparison.alignment) is None:
        return
    yield from aligned.rows
    for what, pairs in (("weight", aligned.weights), ("tensor", aligned.tensors)):
        if pairs:
            renamed = sum((paired.reference,) != paired.candidate for paired in pairs)
            yield (
                f"{count(len(pairs), what)} paired"
                + f", {renamed:,} under another name" * bool(renamed)
                + "."
            )
            yield from _rearranged(pairs)


def _rearranged(pairs: Sequence[Paired]) -> Iterator[str]:
    """Give one line to each kind of layer, however often it is repeated."""
    groups: dict[tuple[str, str], list[Paired]] = defaultdict(list)
    for paired in pairs:
        if paired.how and not paired.how.startswith("cast"):
            groups[re.sub(r"\d+", "*", paired.reference), paired.how].append(paired)
    # Another order of rows is what a reader least expects.
    ranked = sorted(groups.values(), key=lambda group: "permuted" not in group[0].how)
    for first, *others in ranked[:_SHOWN]:
        names = ", ".join(plain(name, 70) for name in first.candidate[:3])
        more = f" ({len(others):,} more like it)" * bool(others)
        yield f"  {plain(first.reference, 70)} is {names}: {first.how}{more}"
    if len(groups) > _SHOWN:
        yield f"  and {count(len(groups) - _SHOWN, 'more kind')}; --save-alignment lists all"


def module_trees(comparison: Comparison, most: int = 3000) -> list[tuple[int, str, int, str]]:
    """Return both runs' modules as lines of two trees: each side's depth and path. A module that
    has no counterpart stands alone, with a depth of -1 on the other side."""
    if (aligned := comparison.alignment) is None:
        return []
    order = {name: at for at, name in enumerate(aligned.candidate_modules)}
    paired = set(aligned.modules.values())
    lone = [name for name in reversed(aligned.candidate_modules) if name not in paired]
    lines: list[tuple[str | None, str | None]] = []
    for ours, theirs in aligned.modules.items():
        while lone and theirs in order and order[lone[-1]] < order[theirs or ""]:
            lines.append((None, lone.pop()))
        lines.append((ours, theirs))
    lines += [(None, name) for name in reversed(lone)]
    return [(*_branch(ours), *_branch(theirs)) for ours, theirs in lines[:most]]


def _branch(path: str | None) -> tuple[int, str]:
    if path is None:
        return -1, ""
    return min(path.count(".") + bool(path), 12), plain(path, 120) or "(the model)"
