"""Aligning two checkpoint files, which hold weights and nothing that could show them at work."""

from collections import defaultdict

from samerun.comparison.align.alignment import Match, Pair
from samerun.comparison.align.content.rebuild import weight_of
from samerun.comparison.align.content.step import StepAlignment
from samerun.comparison.align.content.streams import is_numeric
from samerun.comparison.align.content.weight_links import key_of, whole_link
from samerun.comparison.align.content.weights import WeightLinks
from samerun.comparison.align.content.wording import some
from samerun.comparison.align.shards import as_gap
from samerun.core.entry import Entry

_NEAR = 0.1
"""Weights this close are one weight, a little further trained or rounded."""


def align_files(match: Match, weights: WeightLinks) -> StepAlignment:
    """Pair tensors by value, and those that equal none by name or with the nearest.

    A tensor that keeps its name and shape would be loaded into the same place, so for it another
    order is a difference.
    """
    found, theirs = StepAlignment(), {key_of(entry): entry for entry in match.candidate.entries}
    weights.settle({})
    for key in weights.reference:
        if key not in weights.links and (named := weights.candidate.get(key)):
            weights.link_nearest(key, [named], float("inf"))
    spare = defaultdict(list)
    for entry in weights.spare():
        spare[entry.size].append(entry)
    for key, entry in weights.reference.items():
        if key not in weights.links and entry.digest:
            norm = entry.digest.norm
            near = [
                e
                for e in spare[entry.size]
                if e.digest and abs(e.digest.norm - norm) < _NEAR * norm
            ]
            weights.link_nearest(key, near, _NEAR)
    lacking = []
    for entry in match.reference.entries:
        key = key_of(entry)
        link, named = weights.links.get(key), theirs.get(key)
        if link is None and named is None:
            lacking += [entry.name] * is_numeric(entry)
            continue
        entry = weights.reference.get(key, entry)
        other: Entry | None = weights.candidate.get(key) or named
        if link and not (other and other.shape == entry.shape and link.parts[0].key == key):
            parts = [weights.candidate[part.key] for part in link.parts]
            if other and other.shape == entry.shape and not other.buffer and key in _read(weights):
                link, parts = whole_link(entry, other), [other]  # two tensors have changed places
            other = weight_of(link, entry, parts) or as_gap(parts[0], "it is a digest")
        found.pairs.append(Pair(entry, other, entry, entry.position))
    if lacking:
        found.doubts.append(
            f"The candidate has nothing like these of the reference: {some(lacking)}."
        )
    if any(not link.as_is for link in weights.links.values()):
        found.left_out.append("Whether the candidate's code expects its weights as they lie.")
    return found


def _read(weights: WeightLinks) -> set[tuple[str | None, str]]:
    return {part.key for link in weights.links.values() for part in link.parts}
