"""A link says how to read one of the reference's tensors from the candidate's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from samerun.comparison.align.content.layouts import Table, row_errors
from samerun.comparison.align.content.relation import Labels, Relation, Rows
from samerun.comparison.align.content.streams import Forward, Module, Stream, Tensor
from samerun.comparison.align.content.weight_links import Part
from samerun.comparison.align.content.weights import WeightLinks
from samerun.core.dtypes import Array
from samerun.core.precision import coarser, mantissa_bits

Evidence = Literal["value", "place", "given"]
Pins = Mapping[str, Sequence[str]]
"""For names of the reference's streams, those of the candidate's that they are to pair with."""
Family = tuple[int, Labels]
"""A relation's number, or -1 for tensors that are compared whole, and a guess at the rows."""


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


def _probed(link: Link) -> Link:
    errors = np.sort(probe_errors(link.table, link.rows, link.pieces))
    return replace(link, typical=errors[(len(errors) - 1) // 2], worst=errors[-1])


def is_scaled(link: Link, within: float) -> bool:
    """Whether the candidate's tensor is the reference's times one factor, within an error."""
    r, c = (side.ravel() for side in probes(link.table, link.rows, link.pieces))
    size = float(r @ r)
    return bool(size and np.linalg.norm(c - r * (c @ r) / size) <= within * np.linalg.norm(c))


class Matcher:
    """Holds the links of one step's tensors, and weighs the possible ones."""

    def __init__(
        self,
        reference: Forward,
        candidate: Forward,
        relations: list[Relation],
        weights: WeightLinks,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.relations, self.weights = relations, weights
        bits = mantissa_bits(coarser(reference.precision, candidate.precision)) or 23
        self.unit = 0.5 ** (bits + 1)
        self.links: dict[Tensor, Link] = {}
        self.overrides: dict[Stream, Link] = {}
        """Where the reference passes a tensor on as it is, and the candidate does not."""
        self.takers: dict[Tensor, Tensor] = {}
        """For each of the candidate's tensors, the first of the reference's that linked to it."""

    def link_of(self, stream: Stream) -> Link | None:
        """Return a stream's link, if it has one."""
        return self.overrides.get(stream) or self.links.get(stream.tensor)

    def accept(self, tensor: Tensor, link: Link) -> None:
        """Give a tensor its link."""
        self.links[tensor] = link
        for piece in link.pieces:
            self.takers.setdefault(piece.stream.tensor, tensor)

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

    def readings(self, side: int, tensor: Tensor) -> Iterator[tuple[Table, Family]]:
        """Yield each table of a tensor with each guess at its rows."""
        # A number, such as a loss, stands for its whole pass.
        tables = tensor.tables if tensor.first.shape else []
        found = [(table, f) for table in tables for f in self.families(side, table)]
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

    def link(
        self, table: Table, ours: Family, theirs: Family, pieces: tuple[Piece, ...]
    ) -> Link | None:
        """Return the link under two guesses at the rows, or None if they have none in common."""
        if (rows := self.rows(ours, theirs)) is None:
            return None
        return _probed(Link(table, rows, pieces, (ours, theirs), 0.0, 0.0))

    def best(self, tensor: Tensor, links: list[Link]) -> Link:
        """Of links that are about as near, take one that lacks no rows, is an inner tensor if the
        reference's is, and has the same name."""
        links = self._without_false_padding(tensor, links)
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

    def _without_false_padding(self, tensor: Tensor, links: list[Link]) -> list[Link]:
        """Two guesses can pair the same elements and disagree only on which are padding. The one
        that leaves a fault out always looks nearer, so nearness must not choose between them.

        Padding lies where the tensor's shape puts the tokens. Where the shape cannot tell, the
        likeliest guess may leave rows out if most of them differ, as padding does when it matters.
        Any other guess needs several such rows, and all of them to differ."""
        if not any(relation.padding(0).any() for relation in self.relations):
            return links
        guesses = (
            ((table, (number, labels)), self.relations[number].sides[0].has_token_axes(table))
            for table, (number, labels) in self.readings(0, tensor)
            if number >= 0 and labels.scheme == "tokens"
        )
        likeliest, certain = next((g for g in guesses if g[1] is not False), (None, None))
        nearest: dict[Tensor, float] = {}
        for link in sorted(links, key=lambda link: -link.typical):
            if (link.table, link.families[0]) == likeliest:
                nearest[link.pieces[0].stream.tensor] = link.typical
        kept = []
        for link in links:
            (number, ours), (_, theirs) = link.families
            likely, padded = (link.table, link.families[0]) == likeliest, None
            if number >= 0 and not (likely and certain):
                padded = self.relations[number].with_padding(ours, theirs)
            if padded is None:
                kept.append(link)
                continue
            whole, left_out = padded
            noise = 2 * max(link.typical, self.unit)
            differ = probe_errors(link.table, left_out, link.pieces) > noise
            most, several_and_all = differ.mean() > 0.5, len(differ) > 1 and differ.all()
            if most if likely else several_and_all:
                kept.append(link)
            elif likely or nearest.get(link.pieces[0].stream.tensor, np.inf) > noise:
                kept.append(_probed(replace(link, rows=whole)))
        return kept

    def nearest(
        self, tensor: Tensor, streams: Iterable[Stream], permutations: Sequence[Part] = ()
    ) -> Link | None:
        """Return the best link to any of these streams, however far it is."""
        links = [
            link
            for stream in streams
            if stream.tensor.floating == tensor.floating
            for other, theirs in self.readings(1, stream.tensor)
            for table, ours in self.readings(0, tensor)
            if table.width == other.width and self._may_move(tensor, table, other)
            for columns in ((), *(p[3:] for p in permutations if len(p.ours) == table.width))
            if (link := self.link(table, ours, theirs, (Piece(stream, other, *columns),)))
        ]
        return self.best(tensor, links) if links else None

    def _may_move(self, tensor: Tensor, table: Table, other: Table) -> bool:
        """A result of the same shape keeps its axes, unless the input's have moved."""
        one, two = (side.table for side in self.relations[0].sides)
        same = table.entries[0].shape == other.entries[0].shape and one.layout == two.layout
        return not (tensor.result and same) or table.layout == other.layout

    def streams_like(self, module: Module, like: Stream) -> list[Stream]:
        """Return a candidate's module's streams of the same kind and turn as `like`."""
        streams = self.candidate.by_module.get((module, like.first.kind), [])
        return [stream for stream in streams if stream.occurrence == like.occurrence]

    def is_only_taker(self, tensor: Tensor, link: Link) -> bool:
        """Whether no other tensor had been linked to the same counterpart before this one."""
        return (
            link.pieces[0].theirs is not None or self.takers[link.pieces[0].stream.tensor] is tensor
        )

    def shares_weights(self, ours: Stream, theirs: Stream) -> bool:
        """Whether the modules of two streams have a weight in common."""
        return theirs.module in self.weights.modules.get(ours.module, ())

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
        holders = self.weights.modules.get(module, {})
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
