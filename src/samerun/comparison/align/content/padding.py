"""Keeping a wrong guess at a tensor's rows from passing real rows off as padding.

Two guesses can pair the same elements and disagree only on which are padding: logits of shape
[batch, classes] also read as each sample's last token. The one that leaves a fault out always looks
nearer, so nearness must not choose between them.
"""

from __future__ import annotations

import numpy as np

from samerun.comparison.align.content.inputs import Input
from samerun.comparison.align.content.layouts import Table
from samerun.comparison.align.content.relation import Labels, Relation, Rows


def has_token_axes(table: Table, given: Input) -> bool | None:
    """Whether a table with as many rows as the input has them in the input's order. Return None
    if that is likely but its shape cannot tell, as when it is flattened or square."""
    certain = table.width > 1
    for entry, number in zip(table.entries, table.passes, strict=True):
        _, samples, rows = given.shapes[number]
        lead = tuple(length for length in table.layout.lead(entry.shape) if length > 1)
        if min(samples, rows) == 1 or (lead == (samples, rows) and samples != rows):
            continue
        turned = lead == (rows, samples) and samples != rows
        if turned or table.layout.moves(entry.shape) != given.table.moves:
            return False
        certain = False
    return certain or None


def with_padding(relation: Relation, ours: Labels, theirs: Labels, rows: Rows) -> Rows | None:
    """Return the same pairing of rows with those that it takes for padding put back. Return None
    if it has none, or if they have no partners."""
    if len(rows.reference) + rows.lacking >= sum(count for _, count in ours.space):
        return None
    if ours.scheme == theirs.scheme == "last":
        whole = relation.rows(ours._replace(scheme="blocks"), theirs._replace(scheme="blocks"))
    else:
        whole = relation.rows(ours, theirs, padded=True)
    if whole is None or np.isin(whole.reference, rows.reference).all():
        return None
    width = sum(count for _, count in theirs.space)
    some, every = (pairs.reference * width + pairs.candidate for pairs in (rows, whole))
    return whole if np.isin(some, every).all() else None
