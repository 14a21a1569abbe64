"""A weight's link says how to read it from the candidate's weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from samerun.comparison.align.content.layouts import (
    Layout,
    Shape,
    as_slice,
)
from samerun.comparison.align.content.streams import Module
from samerun.core.dtypes import Array
from samerun.core.entry import Entry

Key = tuple[str | None, str]


class Part(NamedTuple):
    """The reference's rows `ours` are the rows `theirs` of one of the candidate's weights."""

    key: Key
    shape: Shape
    layout: Layout
    ours: Array
    theirs: Array

    @property
    def permuted(self) -> bool:
        """Whether the rows are in another order."""
        return bool((np.diff(self.theirs) < 0).any())


class WeightLink(NamedTuple):
    """How to read one of the reference's weights, as rows in `layout`, from the candidate's."""

    shape: Shape
    layout: Layout
    parts: tuple[Part, ...]

    @property
    def whole(self) -> bool:
        """Whether it is one weight, with all its rows in their order."""
        part = self.parts[0]
        alone = len(self.parts) == 1 and math.prod(part.shape) == math.prod(self.shape)
        return alone and np.array_equal(part.ours, part.theirs)

    @property
    def transposed(self) -> bool:
        """Whether the axes are in another order."""
        ours = np.argsort(self.layout.order(self.shape)).tolist()
        theirs = (np.argsort(part.layout.order(part.shape)).tolist() for part in self.parts)
        if not self.layout.moves(self.shape):
            return any(part.layout.moves(part.shape) for part in self.parts)
        return any(order != ours for order in theirs)

    @property
    def as_is(self) -> bool:
        """Whether the elements lie in the same order."""
        return self.whole and not self.transposed

    def read(self, arrays: list[Array]) -> Array:
        """Return the reference's layout of the parts' weights, or of their gradients."""
        if self.as_is:
            return arrays[0].reshape(self.shape)
        lead, trail = self.layout.lead(self.shape), self.layout.trail(self.shape)
        pieces = []
        for part, array in zip(self.parts, arrays, strict=True):
            if part.layout.split == 1:
                array = array.transpose(part.layout.axes)[as_slice(part.theirs)]
                pieces.append(Layout(tuple(range(array.ndim)), 1).table(array))
            else:
                pieces.append(part.layout.table(array)[as_slice(part.theirs)])
        table = pieces[0]
        if len(pieces) > 1:
            table = np.empty((math.prod(lead), math.prod(trail)), pieces[0].dtype)
            for part, piece in zip(self.parts, pieces, strict=True):
                table[as_slice(part.ours)] = piece
        return self.layout.tensor(table, self.shape)


def key_of(entry: Entry) -> Key:
    """Return what identifies a weight in any step."""
    return entry.model, entry.name


def owner_of(entry: Entry) -> Module:
    """Return a weight's module. In a file, that is the start of its name."""
    path = entry.name.rpartition(".")[0]
    return entry.model, path if entry.module is None else entry.module


def whole_link(reference: Entry, candidate: Entry, axes: Shape | None = None) -> WeightLink:
    """Return the link to all of one weight, in its own order or with `axes`."""
    count = len(reference.shape)
    own = Layout(tuple(range(count)), 0)
    layout = Layout(tuple(range(len(candidate.shape))) if axes is None else axes, 0)
    row = np.zeros(1, np.int64)
    return WeightLink(
        reference.shape, own, (Part(key_of(candidate), candidate.shape, layout, row, row),)
    )
