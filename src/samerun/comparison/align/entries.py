"""Pairing the entries of one step by their names."""

from __future__ import annotations

from collections import defaultdict

from msgspec import structs

from samerun.comparison.align.alignment import Alignment, Match, Pair
from samerun.core.entry import Entry
from samerun.core.globs import Globs

Identity = tuple[str, str | None, str, int]


def identity(entry: Entry) -> Identity:
    """Return what identifies an entry within one rank's step."""
    return entry.kind, entry.model, entry.name, entry.call


def align_by_name(match: Match, ignore: Globs) -> Alignment:
    """Pair entries of the same kind, model, name and call.

    An entry of the candidate alone follows the entry that came before it in the candidate.
    """
    ours = [entry for entry in match.reference.entries if entry.name not in ignore]
    theirs = {identity(e): e for e in match.candidate.entries if e.name not in ignore}
    in_order = list(theirs.values())
    pairs = [
        Pair(entry, theirs.pop(identity(entry), None), entry, entry.position) for entry in ours
    ]
    if theirs:
        _pair_renamed_arguments(pairs, theirs)
        position_of = {id(pair.candidate): pair.position for pair in pairs}
        position = -1
        for entry in in_order:
            position = position_of.get(id(entry), position)
            if identity(entry) in theirs:
                pairs.append(Pair(None, entry, entry, position))
        pairs.sort(key=lambda pair: pair.position)
    return Alignment(*match, pairs)


def _pair_renamed_arguments(pairs: list[Pair], left: dict[Identity, Entry]) -> None:
    """Pair `act.input.x` with `act.input.input`: a swapped module may name its arguments anew."""

    def site(entry: Entry) -> tuple[object, ...]:
        return entry.kind, entry.model, entry.module, entry.call

    ours, theirs = defaultdict(list), defaultdict(list)
    for at, pair in enumerate(pairs):
        if pair.candidate is None and pair.entry.kind in ("input", "input_gradient"):
            ours[site(pair.entry)].append(at)
    for entry in left.values():
        theirs[site(entry)].append(entry)
    for key, lonely in ours.items():
        if len(lonely) == len(theirs[key]):
            for at, entry in zip(lonely, theirs[key], strict=True):
                if pairs[at].entry.shape == entry.shape:
                    pairs[at] = structs.replace(pairs[at], candidate=left.pop(identity(entry)))
