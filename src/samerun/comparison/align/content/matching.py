"""Finding the candidate's counterpart of each of the reference's tensors.

A few rows of each tensor, chosen through the relation, are enough to tell. Tensors pair by value if
each is the other's nearest. A tensor that is near none still pairs with the one at the same place:
on the boundary of a module that has the same weights or the same name.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from samerun.comparison.align.content.layouts import Table, row_errors
from samerun.comparison.align.content.relation import Labels, Relation, Rows
from samerun.comparison.align.content.streams import ALL_CALLS, Forward, Module, Stream, Tensor
from samerun.comparison.align.content.weights import ALIKE, Part, WeightLinks, owner_of
from samerun.core.dtypes import Array
from samerun.core.precision import coarser, mantissa_bits

Evidence = Literal["value", "place", "given"]
Pins = Mapping[str, Sequence[str]]
"""For names of the reference's streams, those of the candidate's that they are to pair with."""
Family = tuple[int, Labels]
"""A relation's number, or -1 for tensors that are compared whole, and a guess at the rows."""
_MOST_SLICES = 16
_SUSPECTS = 6


class Piece(NamedTuple):
    """One of the candidate's tensors, and which of its columns are which of the reference's."""

    stream: Stream
    table: Table
    ours: Array | None = None
    theirs: Array | None = None


@dataclass(frozen=True, eq=False)
class Link:
    """How to read one of the reference's tensors from the candidate's."""

    table: Table
    rows: Rows
    pieces: tuple[Piece, ...]
    families: tuple[Family, Family]
    typical: float
    worst: float
    """The median and the largest error of the rows that were probed."""
    evidence: Evidence = "value"

    @property
    def error(self) -> float:
        """One figure to rank by, in which a few wrong rows count little."""
        return self.typical + min(self.worst, 1.0) / 100


def probe_errors(table: Table, rows: Rows, pieces: Iterable[Piece], factor: float = 1.0) -> Array:
    """Return the errors of a few rows."""
    r, c = probes(table, rows, pieces)
    return row_errors(r, c * factor)


def probes(table: Table, rows: Rows, pieces: Iterable[Piece]) -> tuple[Array, Array]:
    """Return the same few elements of both sides."""
    i, j = rows.reference[rows.probe], rows.candidate[rows.probe]
    both = [(table.probe(i, piece.ours), piece.table.probe(j, piece.theirs)) for piece in pieces]
    return np.hstack([r for r, _ in both]), np.hstack([c for _, c in both])


def is_scaled(link: Link, within: float) -> bool:
    """Whether the candidate's tensor is the reference's times one factor, within an error."""
    r, c = (side.ravel() for side in probes(link.table, link.rows, link.pieces))
    size = float(r @ r)
    return bool(size and np.linalg.norm(c - r * (c @ r) / size) <= within * np.linalg.norm(c))


class Matcher:
    """Links the tensors of one step."""

    def __init__(
        self,
        reference: Forward,
        candidate: Forward,
        relations: list[Relation],
        weights: WeightLinks,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.relations, self._weights = relations, weights
        bits = mantissa_bits(coarser(reference.precision, candidate.precision)) or 23
        self.unit = 0.5 ** (bits + 1)
        self.links: dict[Tensor, Link] = {}
        self.overrides: dict[Stream, Link] = {}
        """Where the reference passes a tensor on as it is, and the candidate does not."""
        self._takers: dict[Tensor, Tensor] = {}

    def link_of(self, stream: Stream) -> Link | None:
        """Return a stream's link, if it has one."""
        return self.overrides.get(stream) or self.links.get(stream.tensor)

    def match(self, pins: Pins) -> None:
        """Find every link, and narrow the relations by them."""
        self._match(pins)
        changed = False
        for tensor, link in sorted(self.links.items(), key=lambda item: item[0].time):
            (number, ours), (_, theirs) = link.families
            if number >= 0 and not tensor.result and link.pieces[0].theirs is None:
                tables = link.table, link.pieces[0].table
                changed |= self.relations[number].narrow(tables, (ours, theirs))
        if changed:
            self._match(pins)

    def _match(self, pins: Pins) -> None:
        self.links, self.overrides, self._takers = {}, {}, {}
        for number, relation in enumerate(self.relations):
            one, other = relation.sides
            families = [(number, Labels(side.table.space, "tokens")) for side in (one, other)]
            piece = Piece(other.tensor.streams[0], other.table)
            if link := self._link(one.table, families[0], families[1], (piece,)):
                evidence: Evidence = "given" if relation.by_value or one.tensor.result else "place"
                self._accept(one.tensor, replace(link, evidence=evidence))
        left_out = self._pinned(pins) | {t for t in self.reference.tensors if t.is_cache}
        self._by_value(self._free(left_out), tokens=True)
        self._by_value(self._free(left_out), tokens=False)
        # A tensor that is off by a factor may be nearer to one that is taken than to its own.
        self._by_value(self._free(left_out), tokens=False, scaled=True)
        for find in (self._by_weights, self._by_slices, self._by_place):
            for tensor in self._free(left_out):
                if not tensor.result and (link := find(tensor)):
                    self._accept(tensor, link)
        self._results([tensor for tensor in self._free(left_out) if tensor.result])
        self._split_inputs()
        self._split_outputs()

    def _free(self, left_out: set[Tensor]) -> list[Tensor]:
        return [t for t in self.reference.tensors if t not in self.links and t not in left_out]

    def _accept(self, tensor: Tensor, link: Link) -> None:
        self.links[tensor] = link
        for piece in link.pieces:
            self._takers.setdefault(piece.stream.tensor, tensor)

    def _pinned(self, pins: Pins) -> set[Tensor]:
        left_out = set()
        for tensor in self.reference.tensors:
            names = next((pins[s.name] for s in tensor.streams if s.name in pins), None)
            if names is None or tensor in self.links:
                continue
            streams = [s for name in names if (s := self.candidate.by_name.get(name))]
            links = [self._nearest(tensor, streams), self._by_weights(tensor, streams)]
            links.append(None if any(links) else self._by_slices(tensor, streams))
            if link := min(filter(None, links), key=lambda link: link.error, default=None):
                self._accept(tensor, replace(link, evidence="given"))
            elif not names:
                left_out.add(tensor)
        return left_out

    def families(self, side: int, table: Table) -> list[Family]:
        """Return what a table's rows may stand for. A later relation serves only the tables whose
        rows are its tokens."""
        found: list[Family] = []
        for number, relation in enumerate(self.relations):
            labels = relation.labels(side, table)
            tokens = any(own.scheme == "tokens" for _, own in found)
            if (
                not number
                or not (tokens or found)
                or (not tokens and labels[:1] and labels[0].scheme != "blocks")
            ):
                found += [(number, own) for own in labels]
        found.sort(key=lambda family: family[1].scheme != "tokens")
        return found

    def _families(self, side: int, tensor: Tensor) -> Iterator[tuple[Table, Family]]:
        found = [(table, f) for table in tensor.tables for f in self.families(side, table)]
        yield from found
        # Rows in their own order are no evidence where the runs' samples are in another.
        if tensor.tables and (not found or self.relations[0].in_order or tensor.first.size == 1):
            for table in [table for table in tensor.tables if table.width > 1] or tensor.tables:
                yield table, (-1, Labels(table.space, "tokens"))

    def rows(self, ours: Family, theirs: Family) -> Rows | None:
        """Return which rows of two families belong together."""
        if ours[0] != theirs[0]:
            return None
        if ours[0] >= 0:
            return self.relations[ours[0]].rows(ours[1], theirs[1])
        space = ours[1].space
        if space != theirs[1].space or not (len(space) == 1 or self.relations[0].in_order):
            return None
        every = np.arange(sum(count for _, count in space))
        return Rows.of(every, every)

    def _link(
        self, table: Table, ours: Family, theirs: Family, pieces: tuple[Piece, ...]
    ) -> Link | None:
        if (rows := self.rows(ours, theirs)) is None:
            return None
        errors = np.sort(probe_errors(table, rows, pieces))
        return Link(table, rows, pieces, (ours, theirs), errors[(len(errors) - 1) // 2], errors[-1])

    def _by_value(self, tensors: list[Tensor], tokens: bool, scaled: bool = False) -> None:
        """Search in two rounds: tensors with a row for each token, and then the rest."""
        pools: dict[tuple[int, bool], dict[Family, list[Piece]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for other in self.candidate.tensors:
            if not (other.constant or other.is_cache) and (tokens or other not in self._takers):
                for table, family in self._families(1, other):
                    if not tokens or (family[0] >= 0 and family[1].scheme == "tokens"):
                        pools[table.width, other.floating][family].append(
                            Piece(other.streams[0], table)
                        )
        stacks: dict[object, Array] = {}
        nearest: dict[Tensor, Link] = {}
        for tensor in tensors:
            if tensor.constant or tensor.result or tensor.first.size == 1:
                continue
            suspects = []
            for table, ours in self._families(0, tensor):
                if tokens and (ours[0] < 0 or ours[1].scheme != "tokens"):
                    continue
                for theirs, pieces in pools.get((table.width, tensor.floating), {}).items():
                    if (rows := self.rows(ours, theirs)) is None:
                        continue
                    if (key := (table.width, tensor.floating, ours, theirs)) not in stacks:
                        j = rows.candidate[rows.probe]
                        stacks[key] = np.stack([p.table.probe(j) for p in pieces]).astype("f4")
                    own = table.probe(rows.reference[rows.probe]).astype("f4")
                    suspects += [
                        Link(table, rows, (pieces[at],), (ours, theirs), typical, worst)
                        for at, typical, worst in _nearest_of(own, stacks[key])
                    ]
            if suspects:
                nearest[tensor] = self._best(tensor, suspects)
        least: dict[Tensor, float] = defaultdict(lambda: math.inf)
        for link in (*self.links.values(), *nearest.values()):
            other = link.pieces[0].stream.tensor
            least[other] = min(least[other], link.error)
        for tensor, link in nearest.items():
            best = least[link.pieces[0].stream.tensor]
            mutual = link.typical < ALIKE and link.error <= 1.05 * best + self.unit
            mutual = mutual and (not scaled or is_scaled(link, 0.05))
            if mutual if tensor.floating else _equal(link):
                self._accept(tensor, link)

    def _best(self, tensor: Tensor, links: list[Link]) -> Link:
        """Of links that are about as near, take one that lacks no rows, is an inner tensor if the
        reference's is, and has the same name."""
        fewest: dict[Tensor, int] = {}
        for link in sorted(links, key=lambda link: -link.rows.lacking):
            fewest[link.pieces[0].stream.tensor] = link.rows.lacking
        # A reading that leaves rows out must not hide a fault in them.
        links = [k for k in links if k.rows.lacking == fewest[k.pieces[0].stream.tensor]]
        least = min(link.error for link in links)
        names = {stream.name for stream in tensor.streams}

        def rank(link: Link) -> tuple[object, ...]:
            other = link.pieces[0].stream.tensor
            named = any(stream.name in names for stream in other.streams)
            moved = link.table.layout != link.pieces[0].table.layout
            near = link.error <= 1.5 * least + self.unit / 8
            exact = link.error <= least + self.unit / 8
            return (
                not near,
                link.rows.lacking,
                not exact,
                other.result != tensor.result,
                not named,
                moved,
            )

        return min(links, key=rank)

    def _nearest(
        self, tensor: Tensor, streams: Iterable[Stream], permutations: Sequence[Part] = ()
    ) -> Link | None:
        """Return the best link to any of these streams, however far it is."""
        links = [
            link
            for stream in streams
            if stream.tensor.floating == tensor.floating
            for other, theirs in self._families(1, stream.tensor)
            for table, ours in self._families(0, tensor)
            if table.width == other.width and self._may_move(tensor, table, other)
            for columns in ((), *(p[3:] for p in permutations if len(p.ours) == table.width))
            if (link := self._link(table, ours, theirs, (Piece(stream, other, *columns),)))
        ]
        return self._best(tensor, links) if links else None

    def _may_move(self, tensor: Tensor, table: Table, other: Table) -> bool:
        """A result of the same shape keeps its axes, unless the input's have moved."""
        one, two = (side.table for side in self.relations[0].sides)
        same = table.entries[0].shape == other.entries[0].shape and one.layout == two.layout
        return not (tensor.result and same) or table.layout == other.layout

    def _by_weights(self, tensor: Tensor, only: list[Stream] | None = None) -> Link | None:
        """A layer's output is cut, joined and permuted as the rows of its matrix are."""
        found = []
        for stream in tensor.streams:
            keys = self._weights.by_module.get(stream.module, []) * (stream.first.kind == "output")
            for weight in filter(None, map(self._weights.links.get, keys)):
                width = math.prod(weight.layout.lead(weight.shape))
                tables = [(t, f) for t, f in self._families(0, tensor) if t.width == width]
                for table, ours in () if weight.whole else tables:
                    options: dict[Family, list[Piece]] = defaultdict(list)
                    for part in weight.parts:
                        module = owner_of(self._weights.candidate[part.key])
                        for other in self._outputs(module, stream)[:1]:
                            wide = math.prod(part.layout.lead(part.shape))
                            for theirs, family in self._families(1, other.tensor):
                                if theirs.width == wide and (only is None or other in only):
                                    piece = Piece(other, theirs, part.ours, part.theirs)
                                    options[family, theirs.layout].append(piece)  # type: ignore[index]
                    found += [
                        self._link(table, ours, key[0], tuple(pieces))  # type: ignore[arg-type]
                        for key, pieces in options.items()
                        if len(pieces) == len(weight.parts)
                    ]
        links = [replace(link, evidence="place") for link in found if link]
        return self._best(tensor, links) if links else None

    def _outputs(self, module: Module, like: Stream) -> list[Stream]:
        streams = self.candidate.by_module.get((module, like.first.kind), [])
        return [stream for stream in streams if stream.occurrence == like.occurrence]

    def _by_slices(self, tensor: Tensor, only: list[Stream] | None = None) -> Link | None:
        """A fused tensor that was logged has no weights to say where its parts lie."""
        if only is None:
            free = (
                t for t in self.candidate.tensors if t not in self._takers or self._is_sliced(t)
            )
            only = [t.streams[0] for t in free if t.first.kind == "value" and not t.result]
        found = []
        for stream in only if tensor.floating and not tensor.constant else ():
            for other, theirs in self._families(1, stream.tensor):
                for table, ours in self._families(0, tensor):
                    if ours[1].scheme != "tokens" or not 4 <= table.width < other.width:
                        continue
                    starts = range(
                        0, other.width - table.width + 1, math.gcd(table.width, other.width)
                    )
                    columns = np.arange(table.width)
                    for start in starts if len(starts) <= _MOST_SLICES else ():
                        piece = Piece(stream, other, columns, columns + start)
                        found.append(self._link(table, ours, theirs, (piece,)))
        links = [link for link in found if link and link.typical < ALIKE / 2]
        return self._best(tensor, links) if links else None

    def _is_sliced(self, other: Tensor) -> bool:
        return self.links[self._takers[other]].pieces[0].theirs is not None

    def _same_place(self, stream: Stream) -> list[Stream]:
        entry = stream.first
        if entry.kind == "value":
            return [named] if (named := self.candidate.by_name.get(stream.name)) else []
        modules = [*self._weights.modules.get(stream.module, ()), stream.module]
        return [
            other for module in dict.fromkeys(modules) for other in self._outputs(module, stream)
        ]

    def _by_place(self, tensor: Tensor) -> Link | None:
        """The counterpart may be a tensor that the reference had earlier, if work was skipped."""
        if tensor.streams[0].occurrence == ALL_CALLS:
            return None
        named = self.candidate.by_name.get(tensor.streams[0].name)
        choice = tensor.is_data or tensor.first.selects or tensor.first.kind == "value"
        if not (tensor.floating or choice):
            return None
        options = [other for stream in tensor.streams for other in self._same_place(stream)]
        options = options if tensor.floating else [named] if named else []
        free = [other for other in options if other.tensor not in self._takers]
        earlier = [
            o for o in options if o not in free and self._takers[o.tensor].time < tensor.time
        ]
        link = self._nearest(tensor, free, self._permutations(tensor))
        link = link or self._nearest(tensor, earlier)
        link = link or self._nearest(tensor, self._fed_alike(tensor.streams[0]))
        return link and replace(link, evidence="place")

    def _permutations(self, tensor: Tensor) -> list[Part]:
        """The tensor's features may be in the order of a permuted weight that it meets."""
        modules = dict.fromkeys(stream.module for stream in tensor.streams)
        keys = (key for module in modules for key in self._weights.by_module.get(module, ()))
        parts = (link.parts for key in keys if (link := self._weights.links.get(key)))
        return [
            p for p, *others in parts if p.permuted and not others and p.theirs.max() < len(p.ours)
        ]

    def _fed_alike(self, stream: Stream) -> list[Stream]:
        """Return the free outputs that the candidate's modules make of this module's input."""
        inputs = self.reference.by_module[stream.module, "input"] * (stream.first.kind == "output")
        links = [link for own in inputs if own.tensor.floating and (link := self.link_of(own))]
        takers = [s for link in links for s in link.pieces[0].stream.tensor.streams]
        found = [
            o for s in takers if s.first.kind == "input" for o in self._outputs(s.module, stream)
        ]
        return [o for o in found if o is o.tensor.streams[0] and o.tensor not in self._takers]

    def _split_outputs(self) -> None:
        """Where the reference's module returns its child's output as it is, and things go wrong
        from there, see whether the candidate's changed it on the way out."""
        for tensor, link in self.links.items():
            ours, theirs = (
                [stream for stream in own.streams if stream.first.kind == "output"]
                for own in (tensor, link.pieces[0].stream.tensor)
            )
            if not 0 < len(theirs) < len(ours) or link.pieces[0].theirs is not None:
                continue
            own, last = ours[len(theirs)], theirs[-1].first
            outer = self._outputs((last.model, last.caller), own)
            free = [o for o in outer if self._takers.get(o.tensor, tensor).time >= tensor.time]
            if free and self.shown_by([tensor]) > 8 * max(link.worst, self.unit):
                found = self._nearest(tensor, free)
                if found and (found.pieces[0].stream.name == own.name or is_scaled(found, 0.1)):
                    later = tensor.streams[tensor.streams.index(own) :]
                    self.overrides |= dict.fromkeys(later, replace(found, evidence="place"))

    def _results(self, tensors: list[Tensor]) -> None:
        """A result pairs with a result: the nearest or, if none is near, one of its shape. Only
        then may it pair with a logged value."""
        outputs = [t.streams[0] for t in self.candidate.tensors if t.result]
        logged = [s for s in self.candidate.streams if s.first.kind == "value"]
        if not self.reference.watched:  # what it logged last may lie anywhere in the candidate
            outputs = [t.streams[0] for t in self.candidate.tensors if not t.is_data]
            named = (self.candidate.by_name.get(t.streams[0].name) for t in tensors)
            outputs = [stream for stream in named if stream] or outputs
        taken: set[Tensor] = set()
        for near, pool in ((True, outputs), (False, outputs), (True, logged)):
            found = {}
            for tensor in (t for t in tensors if t not in self.links):
                free = [stream for stream in pool if near or stream.tensor not in taken]
                free = free if near or self.reference.watched else self._unclaimed(free)
                link = self._nearest(tensor, free) or self._widened(tensor, free)
                if link and (link.typical < ALIKE or not (near or link.rows.lacking)):
                    found[tensor] = link
            for tensor, link in sorted(found.items(), key=lambda item: item[1].error):
                other = link.pieces[0].stream.tensor
                if other not in taken or link.worst <= 4 * self.unit:
                    self._accept(tensor, replace(link, evidence="given"))
                    taken.add(other)

    def _unclaimed(self, streams: list[Stream]) -> list[Stream]:
        return [s for s in streams if len(streams) == 1 or s.tensor.result]

    def _widened(self, tensor: Tensor, streams: list[Stream]) -> Link | None:
        """A vocabulary may be padded at its end, or be shared out among ranks."""
        link = self._by_weights(tensor, streams)
        ordered = link and all(
            p.theirs is not None and (p.theirs == np.arange(len(p.theirs))).all()
            for p in link.pieces
        )
        return link if ordered else None

    def _split_inputs(self) -> None:
        """If a module's output is far more wrong than what the reference gave it, see whether the
        candidate gave it something else."""
        for stream in self.reference.streams:
            link = self.links.get(stream.tensor)
            if stream.first.kind != "input" or link is None or stream is stream.tensor.streams[0]:
                continue
            after = [
                self.links.get(s.tensor) for s in self.reference.by_module[stream.module, "output"]
            ]
            worst = max((later.worst for later in after if later), default=0.0)
            if worst <= 8 * max(link.worst, self.unit) or not stream.tensor.floating:
                continue
            given = self._same_place(stream)
            if all(other.tensor is not link.pieces[0].stream.tensor for other in given):
                free = [other for other in given if other.tensor not in self._takers]
                if (own := self._nearest(stream.tensor, free)) and own.worst > 4 * link.worst:
                    self.overrides[stream] = replace(own, evidence="place")

    def is_only_taker(self, tensor: Tensor, link: Link) -> bool:
        """Whether no other tensor had been linked to the same counterpart before this one."""
        return (
            link.pieces[0].theirs is not None
            or self._takers[link.pieces[0].stream.tensor] is tensor
        )

    def shares_weights(self, ours: Stream, theirs: Stream) -> bool:
        """Whether the modules of two streams have a weight in common."""
        return theirs.module in self._weights.modules.get(ours.module, ())

    def does_same_work(self, ours: Stream, theirs: Stream) -> bool:
        """Whether the modules of two streams have as many inputs, and one output in common."""
        inputs = self.reference.by_module[ours.module, "input"]
        others = self.candidate.by_module[theirs.module, "input"]
        floats = [len({s.tensor for s in side if s.tensor.floating}) for side in (inputs, others)]
        links = map(self.link_of, self.reference.by_module[ours.module, "output"])
        whole = all(link.pieces[0].theirs is None for link in links if link)
        types = {stream.first.module_type for stream in (ours, theirs)}
        return (
            whole
            and floats[0] == floats[1]
            and (len(types) == 1 or self.shares_weights(ours, theirs))
        )

    def counterpart(self, module: Module, options: Sequence[Module]) -> Module | None:
        """Of the modules that give a module's output, choose the one that is most like it."""
        own = [s.first.module_type for s in self.reference.by_module[module, "output"][:1]]
        outputs = self.reference.by_module[module, "output"][:1]
        depth = next(
            (
                [s for s in out.tensor.streams if s.first.kind == "output"].index(out)
                for out in outputs
            ),
            0,
        )
        holders = self._weights.modules.get(module, {})
        typed = (
            m
            for m in options
            if [s.first.module_type for s in self.candidate.by_module[m, "output"][:1]] == own
        )
        likely = [m for m in options if m == module or m in holders] or list(typed)
        return next(iter([*likely, *options[min(depth, len(options) - 1) :], *holders]), None)

    def shown_by(self, tensors: Iterable[Tensor]) -> float:
        """Return the largest error of the first linked tensors that these feed."""
        worst, seen, waiting = 0.0, set(), [fed for tensor in tensors for fed in tensor.feeds]
        while waiting:
            if (tensor := waiting.pop()) not in seen:
                seen.add(tensor)
                link = self.links.get(tensor)
                worst, waiting = (
                    max(worst, link.worst if link else 0.0),
                    waiting + tensor.feeds * (not link),
                )
        return worst

    def modules(self) -> dict[Module, list[Module]]:
        """Return the candidate's modules that give each of the reference's modules' outputs, the
        innermost first."""
        found: dict[Module, list[Module]] = {}
        for stream in self.reference.streams:
            if stream.first.kind == "output" and (link := self.link_of(stream)):
                theirs = [s for piece in link.pieces for s in piece.stream.tensor.streams]
                found.setdefault(stream.module, []).extend(
                    other.module for other in theirs if other.first.kind == "output"
                )
        return found


def _nearest_of(own: Array, stack: Array) -> Iterator[tuple[int, float, float]]:
    """Yield the place, the typical error and the worst of the few nearest tables in a stack."""
    places = np.arange(len(stack))
    if len(stack) > 4 * _SUSPECTS:  # a look at a few columns keeps a deep model's cost low
        few = slice(None, None, max(1, own.shape[1] // 16))
        rough = np.sort(row_errors(own[:, few], stack[:, :, few]), axis=1)[:, (len(own) - 1) // 2]
        places = np.argpartition(rough, _SUSPECTS)[:_SUSPECTS]
    errors = np.sort(row_errors(own, stack[places]), axis=1)
    typical = errors[:, (len(own) - 1) // 2]
    for at in typical.argsort(kind="stable")[:_SUSPECTS]:
        yield int(places[at]), float(typical[at]), float(errors[at, -1])


def _equal(link: Link) -> bool:
    """Integers that differ anywhere, such as positions under other padding, are not one tensor."""
    rows, other = link.rows, link.pieces[0].table
    return not link.worst and np.array_equal(
        link.table.take(rows.reference), other.take(rows.candidate)
    )
