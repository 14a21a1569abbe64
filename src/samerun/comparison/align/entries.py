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
    ours = [e for e in match.reference.entries if _is_needed(e, ignore)]
    theirs = {identity(e): e for e in match.candidate.entries if _is_needed(e, ignore)}
    _order_by_path(ours, theirs)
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
    if ignore:
        pairs = [
            structs.replace(pair, ignored=True) if ignored else pair
            for pair in pairs
            if not (ignored := pair.entry.name in ignore) or (pair.reference and pair.candidate)
        ]
    return Alignment(*match, pairs)


def _is_needed(entry: Entry, ignore: Globs) -> bool:
    """An ignored tensor of a model still feeds the entries after it."""
    feeds = entry.dtype is not None and (entry.model is not None or entry.kind == "loss_scale")
    return feeds or entry.name not in ignore


def _order_by_path(ours: list[Entry], theirs: dict[Identity, Entry]) -> None:
    """Where different keys give one name, give the candidate's entries the calls of the
    reference's entries with the same keys."""
    names = {identity(e)[:3] for e in (*ours, *theirs.values()) if e.path and e.call}
    names |= {identity(e)[:3] for e in ours if e.path and (*identity(e)[:3], e.call + 1) in theirs}
    groups: dict[object, tuple[list[Entry], list[Entry]]] = {name: ([], []) for name in names}
    for side, entries in enumerate((ours, theirs.values()) if names else ()):
        for entry in entries:
            if identity(entry)[:3] in groups:
                groups[identity(entry)[:3]][side].append(entry)
    for group in groups.values():
        one, other = (sorted(side, key=lambda e: e.path or "") for side in group)
        if [e.path for e in one] == [e.path for e in other] and {e.call for e in one} == {
            e.call for e in other
        }:
            for own, entry in zip(one, other, strict=True):
                theirs[identity(own)] = structs.replace(entry, call=own.call)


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
