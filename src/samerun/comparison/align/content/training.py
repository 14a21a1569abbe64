"""Pairing gradients and updates, through the links of the tensors and weights that they are of."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from samerun.comparison.align.alignment import Pair
from samerun.comparison.align.content.healing import has_healed
from samerun.comparison.align.content.layouts import Table, as_numbers
from samerun.comparison.align.content.links import Link, Matcher, Piece, probes
from samerun.comparison.align.content.ranks import OF_WEIGHTS, ON_RANK
from samerun.comparison.align.content.rebuild import activation_of, rebuilt, weight_of
from samerun.comparison.align.content.streams import Stream
from samerun.comparison.align.content.weight_links import Key, WeightLink, key_of
from samerun.comparison.align.content.weights import WeightLinks
from samerun.comparison.align.entries import identity
from samerun.comparison.align.shards import as_gap, content
from samerun.core.entry import Entry
from samerun.core.run import Step

_GRADIENT_OF = {"output": "gradient", "input": "input_gradient"}


class WeightPairs(NamedTuple):
    """The pairs of a step's weights, and the trained weights that each side has alone."""

    pairs: list[Pair]
    lone: tuple[list[Key], list[Key]]


def pair_weights(reference: Step, candidate: Step, weights: WeightLinks) -> WeightPairs:
    """Pair each entry of a linked weight. Of the gradients that several backward passes add up,
    only the sum is paired."""
    ours, theirs = (_by_weight(step) for step in (reference, candidate))
    copies = _copies(weights)
    trained = [
        [key for kind, key in side if kind in ("parameter_gradient", "update")]
        for side in (ours, theirs)
    ]
    pairs, made = [], {}
    for (kind, key), entries in ours.items():
        if (link := weights.links.get(key)) is None:
            continue
        for number, entry in entries.items():
            variants = [[part.key for part in link.parts]]
            variants += [
                [copy] for copy in copies.get(link.parts[0].key, ()) if len(link.parts) == 1
            ]
            held = [[theirs[kind, k].get(number) for k in keys] for keys in variants]
            if not all(held[0]):
                if kind in ("parameter_gradient", "settings") and trained[1]:
                    pairs.append(Pair(entry, None, entry, entry.position))
                continue
            whole = [[part for part in found if part] for found in held[::-1] if all(found)]
            for contents, found in reversed({tuple(map(content, f)): f for f in whole}.items()):
                known = key, content(entry), contents, kind in ("settings", "optimizer_state")
                if known not in made:
                    made[known] = _side_of(link, entry, found)
                other = structs.replace(made[known], kind=kind, tied=entry.tied, call=entry.call)
                pairs.append(Pair(entry, other, entry, entry.position))
    read = {part.key for link in weights.links.values() for part in link.parts}
    read |= {copy for key in read for copy in copies.get(key, ())}
    lone = (
        [k for k in trained[0] if k not in weights.links],
        [k for k in trained[1] if k not in read],
    )
    return WeightPairs(pairs, (list(dict.fromkeys(lone[0])), list(dict.fromkeys(lone[1]))))


def _by_weight(step: Step) -> dict[tuple[str, Key], dict[int, Entry]]:
    """Return each weight's last entry of each kind, by the number of its updates before it."""
    found: dict[tuple[str, Key], dict[int, Entry]] = defaultdict(dict)
    updates: Counter[Key] = Counter()
    for entry in step.entries:
        if entry.kind in OF_WEIGHTS:
            found[entry.kind, key_of(entry)][updates[key_of(entry)]] = entry
            updates[key_of(entry)] += entry.kind == "update"
    return found


def _copies(weights: WeightLinks) -> dict[Key, list[Key]]:
    """Return the replicas that other ranks hold of each of the candidate's weights."""
    found, read = defaultdict(list), {p.key for link in weights.links.values() for p in link.parts}
    for (model, name), entry in weights.candidate.items():
        first = weights.candidate.get(((model or "").partition(ON_RANK)[0], name))
        if (
            first
            and first is not entry
            and (model, name) not in read
            and first.shape == entry.shape
        ):
            found[key_of(first)].append((model, name))
    return found


def _side_of(link: WeightLink, entry: Entry, parts: list[Entry]) -> Entry:
    if entry.kind == "settings":
        return next((part for part in parts if part.constant != entry.constant), parts[0])
    if entry.kind == "optimizer_state":  # its sample is of other elements once they have moved
        moved = not link.as_is or link.parts[0].shape != link.shape
        return structs.replace(parts[0], labels=("", *parts[0].labels[1:])) if moved else parts[0]
    if odd := next((part for part in parts if part.dtype is None), None):
        return odd
    if entry.dtype is None or any(
        e.shape != p.shape for e, p in zip(parts, link.parts, strict=True)
    ):
        return parts[0]
    found = weight_of(link, entry, parts)
    return found or as_gap(parts[0], "a digest cannot be rearranged; record this step in full")


class Backward:
    """Pairs the gradients of linked tensors. They say where a backward pass starts to differ.

    The same weights can get the same gradients from passes that differ on the way, as when one
    script divides the loss and the other the gradients. So a pair whose difference does not reach
    the optimizer is dropped.
    """

    def __init__(
        self, matcher: Matcher, steps: tuple[Step, Step], weights: list[Pair], factor: float
    ) -> None:
        self._matcher, self._steps, self._factor = matcher, steps, factor
        self._entries = [{identity(entry): entry for entry in step.entries} for step in steps]
        self._scale = _loss_scale(steps[0]) / _loss_scale(steps[1])
        errors = {
            kind: [
                _distance(p, self._scale if kind[0] == "p" else 1.0)
                for p in weights
                if p.entry.kind == kind
            ]
            for kind in ("parameter_gradient", "optimizer_gradient")
        }
        self._after = _largest(errors["optimizer_gradient"] or errors["parameter_gradient"])
        self._noise = max(
            [2 * matcher.unit, *(link.typical for t, link in matcher.links.items() if t.result)]
        )
        self.rescaled = has_healed(_largest(errors["parameter_gradient"]), self._after, self._noise)
        """Whether the weights' gradients agree only once the optimizer gets them."""

    def pairs(self) -> Iterator[Pair]:
        """Yield the pairs of losses, of loss scales, and of the gradients of activations."""
        yield from self._losses()
        modules = self._matcher.modules()
        for stream in self._matcher.reference.streams:
            link, kind = self._matcher.link_of(stream), _GRADIENT_OF.get(stream.first.kind)
            if (
                link is None
                or kind is None
                or (table := self._gradients(0, stream, link.table)) is None
            ):
                continue
            pieces = [
                self._piece(stream, piece, modules.get(stream.module, [])) for piece in link.pieces
            ]
            if None in pieces or (kind == "input_gradient" and link.pieces[0].theirs is not None):
                continue
            yield from self._of_stream(table, link, [piece for piece in pieces if piece])

    def _of_stream(self, table: Table, link: Link, pieces: list[Piece]) -> Iterator[Pair]:
        if "shared" in (link.families[0][1].scheme, link.families[1][1].scheme):
            return  # a tensor that the samples share gets the sum of their gradients
        if (
            len(np.unique(link.rows.candidate)) < len(link.rows.candidate)
            or not np.diff(link.rows.reference).all()
        ):
            return
        r, c = probes(table, link.rows, pieces)
        error = np.linalg.norm(c * self._factor * self._scale - r) / (np.linalg.norm(r) or 1.0)
        if not has_healed(float(error), self._after, self._noise):
            for call in range(len(table.entries)):
                if found := activation_of(table, call, link.rows, pieces, self._factor):
                    yield Pair(*found, found[0], found[0].position, ported=True)

    def _piece(
        self, ours: Stream, piece: Piece, modules: list[tuple[str | None, str | None]]
    ) -> Piece | None:
        """An output's gradient is the tensor's, whoever returned it. An input's is one module's
        share, so it pairs only with that of the module that does the same work."""
        streams = [s for s in piece.stream.tensor.streams if s.first.kind == ours.first.kind]
        if ours.first.kind == "input":
            matcher = self._matcher
            streams = [
                s for s in streams if s.module in modules and matcher.does_same_work(ours, s)
            ]
        for stream in streams:
            if table := self._gradients(1, stream, piece.table):
                return piece._replace(stream=stream, table=table)
        return None

    def _gradients(self, side: int, stream: Stream, like: Table) -> Table | None:
        found = []
        for entry in stream.entries:
            own = self._entries[side].get((_GRADIENT_OF[entry.kind], *identity(entry)[1:]))
            if own is None or not own.full or own.shape != entry.shape or own.dtype is None:
                return None
            found.append(own)
        return like.with_entries(found)

    def _losses(self) -> Iterator[Pair]:
        for kind in ("loss_scale", "skipped"):
            ours, theirs = ([e for e in step.entries if e.kind == kind] for step in self._steps)
            if ours or theirs:
                r, c = (next(iter(side), None) for side in (ours, theirs))
                yield Pair(r, c, r or c or ours[0], r.position if r else -1)
        ours, theirs = (
            [e for e in step.entries if e.kind == "loss" and e.full and e.dtype and e.size == 1]
            for step in self._steps
        )
        if len(ours) == 1 and theirs:
            total = sum(float(as_numbers(e.source.view(e)).sum()) for e in theirs) * self._factor
            value = float(as_numbers(ours[0].source.view(ours[0])).sum())
            # A loss may be off by a constant, which no gradient shows.
            if abs(total * self._scale - value) <= 4 * self._noise * abs(value):
                like = theirs[0].source.view(theirs[0])
                other = rebuilt(theirs[0], lambda: np.full(ours[0].shape, total).astype(like.dtype))
                yield Pair(ours[0], other, ours[0], ours[0].position, ported=True)


def _loss_scale(step: Step) -> float:
    scales = (e for e in step.entries if e.kind == "loss_scale" and e.dtype and e.full)
    return next((float(as_numbers(e.source.view(e)).sum()) for e in scales), 1.0) or 1.0


def _distance(pair: Pair, factor: float) -> tuple[float, float]:
    """Estimate the norm of a pair's error, and return it with the reference's norm."""
    r, c = pair.reference, pair.candidate
    if not (r and c and r.digest and c.digest and r.shape == c.shape):
        return (0.0, 0.0) if r and c and r.constant == c.constant and not r.dtype else (np.inf, 1.0)
    if r.digest.nonfinite != c.digest.nonfinite:
        return np.inf, 1.0
    one, other = r.source.sketch(r) * r.digest.peak, c.source.sketch(c) * c.digest.peak * factor
    length = min(len(one), len(other))
    return float(np.linalg.norm(one[:length] - other[:length])), float(np.linalg.norm(one))


def _largest(errors: list[tuple[float, float]]) -> float:
    """Return the largest relative error. A gradient that is zero in theory counts for little."""
    floor = float(np.median([norm for _, norm in errors])) if errors else 0.0
    return max((error / (max(norm, floor) or 1.0) for error, norm in errors), default=np.inf)
