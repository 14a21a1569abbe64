"""Aligning one step of two runs by content."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import structs

from samerun.comparison.align.alignment import Match, Pair
from samerun.comparison.align.content.anchors import find_relations
from samerun.comparison.align.content.healing import Healed, drop_healed
from samerun.comparison.align.content.links import Link, Matcher, Pins
from samerun.comparison.align.content.matching import match_tensors
from samerun.comparison.align.content.rebuild import activation_of, borrowing
from samerun.comparison.align.content.streams import ALL_CALLS, Forward, Stream, Tensor, qualified
from samerun.comparison.align.content.training import Backward, pair_weights
from samerun.comparison.align.content.weight_links import owner_of, whole_link
from samerun.comparison.align.content.weights import ALIKE, WeightLinks
from samerun.comparison.align.content.wording import how_rows, how_tensor, some
from samerun.comparison.align.entries import identity
from samerun.comparison.correspondence import Paired
from samerun.core.entry import Entry
from samerun.core.precision import coarser
from samerun.core.text import count, plain, short

_PASSED_ON = ("input", "output", "gradient", "input_gradient")


@dataclass
class StepAlignment:
    """The pairs of one step, and what is to be said about them."""

    pairs: list[Pair] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    tensors: list[Paired] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """The names of streams whose counterparts differ to no effect."""
    modules: dict[str, str | None] = field(default_factory=dict)
    candidate_modules: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def align_step(
    match: Match, weights: WeightLinks, pins: Pins, first: bool, factor: float
) -> StepAlignment:
    """Pair what two steps hold. In the `first` step, the links of weights are completed by what
    the activations show. `factor` puts the candidate's activation gradients on the reference's
    scale."""
    found, steps = StepAlignment(), (match.reference, match.candidate)
    ours, theirs = Forward(match.reference), Forward(match.candidate)
    matcher = Matcher(ours, theirs, find_relations(ours, theirs), weights)
    if matcher.relations:
        match_tensors(matcher, pins)
        healed = drop_healed(matcher)
        found.pairs += _forward_pairs(matcher)
        _describe(found, matcher, healed)
        _check_results(found, matcher, pins, any(e.kind == "gradient" for e in steps[0].entries))
    elif ours.tensors or theirs.tensors:
        found.doubts.append(
            "The runs have no input in common, so they were given other data or are unrelated. "
            "If a run only logs, log its input too."
        )
    found.pairs += _by_name(ours, theirs, found)
    if first:
        _complete_weights(matcher, weights)
    pairs, lone = pair_weights(*steps, weights)
    for side, keys in zip(("reference", "candidate"), lone, strict=True):
        if keys:
            names = some([qualified(*key) for key in keys])
            found.doubts.append(f"The {side} trains weights that have no counterpart: {names}.")
    trains = [
        {e.kind for e in step.entries} & {"parameter_gradient", "gradient", "update"}
        for step in steps
    ]
    for kind, what in (("parameter_gradient", "gradients"), ("update", "an optimizer step")):
        if (kind in trains[0]) != (kind in trains[1]):
            side = "reference" if kind in trains[0] else "candidate"
            found.doubts.append(f"Only the {side} has {what}.")
    if all(trains) and matcher.relations:
        backward = Backward(matcher, steps, pairs, factor)
        found.pairs += backward.pairs()
        if backward.rescaled:
            pairs = [pair for pair in pairs if pair.entry.kind != "parameter_gradient"]
            found.left_out.append(
                "Gradients on their way: they agree once the optimizer gets them."
            )
    found.pairs += pairs
    paired = {identity(pair.entry) for pair in found.pairs}
    precision = theirs.precision
    for entry in match.reference.entries:
        if entry.kind in _PASSED_ON and entry.dtype and identity(entry) not in paired:
            lowest = coarser(entry.computed_in or entry.precision, precision)
            unseen = structs.replace(entry, computed_in=lowest)
            found.pairs.append(
                Pair(unseen, None, unseen, entry.position, ignored=True, ported=True)
            )
    found.pairs.sort(key=lambda pair: pair.position)
    return found


def _forward_pairs(matcher: Matcher) -> Iterator[Pair]:
    made: dict[tuple[Link, int], tuple[Entry, Entry] | None] = {}
    done: set[int] = set()
    streams = sorted(matcher.reference.streams, key=lambda stream: stream.occurrence == ALL_CALLS)
    for stream in streams:
        if (link := matcher.link_of(stream)) is None:
            continue
        for call, entry in enumerate(stream.entries):
            if (link, call) not in made:
                made[link, call] = activation_of(link.table, call, link.rows, link.pieces)
            if id(entry) not in done and (found := made[link, call]):
                done.add(id(entry))
                own = entry if found[0] is link.table.entries[call] else borrowing(entry, found[0])
                yield Pair(own, found[1], own, entry.position, ported=True)
        if stream.tensor.result:
            yield from _other_ranks(matcher, stream, link)


def _other_ranks(matcher: Matcher, stream: Stream, link: Link) -> Iterator[Pair]:
    """Every rank that returns the whole result must return the right one."""
    piece = link.pieces[0]
    for other in matcher.candidate.copies_of(piece.stream) if piece.theirs is None else ():
        pieces = [piece._replace(table=piece.table.with_entries(other.entries))]
        for call in range(len(stream.entries)):
            if found := activation_of(link.table, call, link.rows, pieces):
                yield Pair(*found, found[0], found[0].position, ported=True)


def _by_name(ours: Forward, theirs: Forward, found: StepAlignment) -> Iterator[Pair]:
    others = {identity(entry): entry for entry in theirs.others}
    for entry in ours.others:
        if other := others.get(identity(entry)):
            yield Pair(entry, other, entry, entry.position)
        elif entry.kind == "output" and entry.gap is not None:
            found.doubts.append(f"The reference's {plain(entry.name)} was not captured.")
        elif entry.kind == "output" and not entry.holder and entry.constant:
            if entry.constant[0] in ("str", "int"):
                found.doubts.append(
                    f"The candidate has nothing like the reference's {plain(entry.name)}."
                )
        elif entry.kind == "value":
            found.left_out.append(f"{plain(entry.name)}, which only the reference logs.")


def _complete_weights(matcher: Matcher, weights: WeightLinks) -> None:
    """A weight that equals none has a counterpart all the same, if its module's inputs and output
    do, and the module at that place has a spare weight that is near it or has its name."""
    modules = matcher.modules()
    weights.settle(modules)
    for key, entry in weights.reference.items():
        module, link = owner_of(entry), weights.links.get(key)
        outputs = [s.tensor for s in matcher.reference.by_module.get((module, "output"), [])]
        own = [found for found in map(matcher.links.get, outputs) if found]
        if link is None and own and not entry.buffer:
            spare = [e for other in modules.get(module, [])[:1] for e in weights.spare(other)]
            inputs = [matcher.link_of(s) for s in matcher.reference.by_module[module, "input"]]
            given = max((found.worst for found in inputs if found), default=0.0)
            if any(inputs) and own[0].worst > 4 * max(given, matcher.unit):
                weights.link_nearest(key, spare, ALIKE)
                if key not in weights.links and own[0].typical >= ALIKE:
                    weights.link_nearest(
                        key, [e for e in spare if e.name == entry.name], float("inf")
                    )
        elif link and not link.as_is and _is_misplaced(matcher, weights, entry, outputs):
            weights.links[key] = whole_link(entry, weights.candidate[link.parts[0].key])


def _is_misplaced(
    matcher: Matcher, weights: WeightLinks, entry: Entry, outputs: list[Tensor]
) -> bool:
    """Whether a rearranged weight was loaded into code that expects the reference's order."""
    link = weights.links[entry.model, entry.name]
    other = weights.candidate[link.parts[0].key]
    if len(link.parts) > 1 or other.shape != entry.shape or other.module_type != entry.module_type:
        return False
    types = [
        side.type_around(owner_of(e))
        for side, e in ((matcher.reference, entry), (matcher.candidate, other))
    ]
    given = [matcher.link_of(s) for s in matcher.reference.by_module[owner_of(entry), "input"]]
    before = max([matcher.unit, *(found.worst for found in given if found)])
    return types[0] == types[1] and before < ALIKE / 8 and matcher.shown_by(outputs) > 8 * before


def _describe(found: StepAlignment, matcher: Matcher, healed: list[Healed]) -> None:
    ours, theirs = matcher.reference, matcher.candidate
    for relation in matcher.relations:
        found.rows += how_rows(relation)
        name = plain(relation.sides[0].tensor.streams[0].name, 80)
        if lone := relation.lone(0):
            found.doubts.append(f"The candidate was never given {count(lone, 'row')} of {name}.")
        if lone := relation.lone(1):
            found.left_out.append(
                f"{count(lone, 'row')} of input that only the candidate was given."
            )
        if relation.padding(0).any() or relation.padding(1).any():
            found.left_out.append("Padded positions.")
    for tensor, link in sorted(matcher.links.items(), key=lambda item: item[0].time):
        names = tuple(piece.stream.name for piece in link.pieces)
        found.tensors.append(Paired(tensor.streams[0].name, names, how_tensor(link)))
    for tensor, link, doubtful in healed:
        name, other = tensor.streams[0].name, link.pieces[0].stream.name
        how = f"{plain(name, 80)} is {short(link.worst)} off the candidate's {plain(other, 80)}"
        found.dropped.append(name)
        if doubtful:
            found.doubts.append(f"{how}. Rounding hides whether that matters: compare in float32.")
        elif link.typical < ALIKE and tensor.floating:
            found.left_out.append(f"{how}, and what it feeds agrees again.")
    taken = {piece.stream.tensor for link in matcher.links.values() for piece in link.pieces}
    for side, forward, known in (("reference", ours, matcher.links), ("candidate", theirs, taken)):
        contents = {forward.content(tensor) for tensor in known}
        lone_names = [
            tensor.streams[0].name
            for tensor in forward.tensors
            if not tensor.is_loop and forward.content(tensor) not in contents
        ]
        if lone_names:
            amount = count(len(lone_names), "tensor")
            found.left_out.append(f"{amount} of the {side} alone: {some(lone_names)}.")
    modules = matcher.modules()
    for stream in ours.streams:
        if stream.first.module is not None and (name := _path(stream.module)) not in found.modules:
            same = matcher.counterpart(stream.module, modules.get(stream.module, []))
            found.modules[name] = _path(same) if same else None
    paths = (_path(s.module) for s in theirs.streams if s.first.module is not None)
    found.candidate_modules = list(dict.fromkeys(paths))


def _path(module: tuple[str | None, str | None] | None) -> str:
    return qualified(module[0], module[1] or "") if module else ""


def _check_results(found: StepAlignment, matcher: Matcher, pins: Pins, trains: bool) -> None:
    """A pass needs every row of every result to pair, and at least one result to be evidence."""
    results, links = matcher.reference.results, matcher.links
    for tensor in results:
        name = plain(tensor.streams[0].name, 80)
        if (link := links.get(tensor)) is None:
            # The loss of a whole batch has no counterpart among those of its parts.
            if not (trains and tensor.first.size == 1) and pins.get(tensor.streams[0].name, True):
                found.doubts.append(
                    f"The candidate returns nothing like the reference's {name}. "
                    "If that is meant, --ignore it."
                )
        elif link.rows.lacking:
            found.doubts.append(f"The candidate lacks {count(link.rows.lacking, 'row')} of {name}.")
    paired = [tensor for tensor in results if tensor in links]
    anchors = [relation.sides[0].tensor for relation in matcher.relations]
    if not paired and not found.doubts:
        found.doubts.append("No result of the reference was paired.")
    elif paired and all(tensor.constant for tensor in paired):
        found.doubts.append("The results are constant, so any two models could agree on them.")
    elif paired and all(tensor in anchors for tensor in paired) and _is_rearranged(matcher):
        found.doubts.append("The result is in another order, and no input says that it should be.")


def _is_rearranged(matcher: Matcher) -> bool:
    one, other = (side.table for side in matcher.relations[0].sides)
    turned = one.entries[0].shape == other.entries[0].shape and one.layout != other.layout
    return turned or not matcher.relations[0].in_order
