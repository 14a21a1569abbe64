"""Suggesting `rename` rules to a plain comparison, from entries that are one tensor by value."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from samerun.core.entry import Entry
from samerun.storage.in_memory import with_digest

_SUGGESTED_FROM = 5000
_NEAR = 0.05


def suggest_renames(missing: list[Entry], extra: list[Entry]) -> dict[str, str]:
    """Return prefix rules that pair entries of one side alone. A shape or an order is no evidence:
    a rule needs tensors that are equal, or each other's nearest."""
    votes: Counter[tuple[str, str]] = Counter()
    for reference, candidate in _same_tensors(missing[:_SUGGESTED_FROM], extra[:_SUGGESTED_FROM]):
        # An argument's name is no part of its module's path.
        by_module = reference.kind in ("input", "input_gradient")
        names = [(e.module or "") if by_module else e.name for e in (candidate, reference)]
        source, target = (name.split(".") for name in names)
        while min(len(source), len(target)) > 1 and source[-1] == target[-1]:
            del source[-1], target[-1]
        if source != target and all(names):
            votes[".".join(source), ".".join(target)] += 1
    rules: dict[str, str] = {}
    for (source_name, target_name), _ in votes.most_common():
        if target_name not in rules.values():
            rules.setdefault(source_name, target_name)
    return _with_stars(rules)


def _same_tensors(ours: list[Entry], theirs: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Pair tensors whose sketches are near. One that goes by several names, as a module's output
    and its parent's do, pairs name by name if both runs have as many."""
    groups: dict[object, tuple[dict[str, list[Entry]], ...]] = defaultdict(
        lambda: (defaultdict(list), defaultdict(list))
    )
    for side, entries in enumerate((ours, theirs)):
        for entry in (with_digest(e) for e in entries if e.dtype and e.size > 1):
            if entry.digest and entry.digest.low < entry.digest.high:
                groups[entry.kind, entry.shape][side][entry.digest.hash].append(entry)
    for group in groups.values():
        if not all(group):
            continue
        one, other = ([*side.values()] for side in group)
        r, c = (np.array([_sketch(names[0]) for names in side]) for side in (one, other))
        squares = np.square(r).sum(axis=1)
        distances = squares[:, None] + np.square(c).sum(axis=1) - 2 * r @ c.T
        for row, column in enumerate(distances.argmin(axis=1)):
            near = distances[row, column] <= _NEAR**2 * squares[row]
            mutual = distances[:, column].argmin() == row
            if near and mutual and len(one[row]) == len(other[column]):
                yield from zip(one[row], other[column], strict=True)


def _sketch(entry: Entry) -> list[float]:
    assert entry.digest is not None
    return [*(entry.source.sketch(entry)[:122].astype(np.float64) * min(entry.digest.peak, 1e100))]


def _with_stars(rules: dict[str, str]) -> dict[str, str]:
    """Fold rules that differ only in layer numbers, which are the same on both sides."""
    folded: dict[str, list[tuple[str, str, str]]] = {}
    for source, target in rules.items():
        numbers = [
            [part for part in name.split(".") if part.isdecimal()] for name in (source, target)
        ]
        starred = [
            ".".join("*" if part.isdecimal() else part for part in name.split("."))
            for name in (source, target)
        ]
        folded.setdefault(starred[0], []).append(
            (starred[1] if numbers[0] == numbers[1] else "", source, target)
        )
    result: dict[str, str] = {}
    for pattern, group in folded.items():
        alike = len(group) > 1 and group[0][0] and len({general for general, _, _ in group}) == 1
        result |= (
            {pattern: group[0][0]} if alike else {source: target for _, source, target in group}
        )
    return dict(sorted(result.items()))
