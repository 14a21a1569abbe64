"""What is known about live objects. It is kept beside them, so `vars(obj)` stays as it was."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from samerun.setup.graph import Built, Node

constructions: dict[int, tuple[Any, ...]] = {}
"""The fields of a `Built` for each traceable object, by id. A plain tuple is faster to make."""
listeners: list[Callable[[Built], None]] = []
"""Called for each traceable object that is constructed."""
_lineages: dict[int, tuple[weakref.ref[Any], Node]] = {}


def built(value: object) -> Built | None:
    """Return how `value` was constructed, if it is traceable."""
    fields = constructions.get(id(value))
    return None if fields is None else Built(*fields)


def lineage(value: object) -> Node | None:
    """Return the description of a part that `split` made."""
    return _lineages.get(id(value), (None, None))[1]


def set_lineage(value: object, node: Node) -> None:
    """Describe `value` as `node` for as long as it lives."""
    _lineages[id(value)] = (weakref.ref(value, partial(_lineages.pop, id(value))), node)
