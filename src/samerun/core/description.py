"""What a run built, as data: a graph of tables."""

from __future__ import annotations

import math
import os
from typing import Any, Literal

import msgspec

from samerun.core import views
from samerun.core.errors import FormatError

TableKind = Literal[
    "trainer", "model", "optimizer", "scheduler", "data", "function", "tensor", "other"
]
MAX_DEPTH = 128
LINK = "$ref"
ENVIRONMENT = "environment"


class Table(msgspec.Struct, frozen=True):
    """One object. Values are plain data, and `{"$ref": id}` stands for another table."""

    id: str
    name: str
    type: str
    kind: TableKind
    arguments: dict[str, Any]
    approximate: bool
    """True where `arguments` are the object's attributes, not what its constructor was given."""
    attributes: dict[str, Any] = {}
    """What else is known: a module's children, code and weights, or where a model came from."""
    unread: tuple[str, ...] = ()
    """Properties, which are never run."""
    parameters: int | None = None
    """The elements of a layer's own parameters. A tied one counts where it is first used."""


class Setup(msgspec.Struct, frozen=True):
    """Tables grouped by kind. `roots` are the ids of the objects that were asked for."""

    tables: list[Table] = []
    roots: list[str] = []

    def __getitem__(self, id: str) -> Table:
        for table in self.tables:
            if table.id == id:
                return table
        raise KeyError(id)

    def to_json(self) -> str:
        """Return strict JSON. The same program gives the same text in any process."""
        return msgspec.json.format(msgspec.json.encode(storable(self))).decode()

    __str__ = views.as_text
    _repr_html_ = views.as_html
    save = views.save


def storable(value: Any) -> Any:
    """Return a description as JSON will give it back, with NaN and infinities as text."""
    if isinstance(value, msgspec.Struct):
        return type(value)(*map(storable, msgspec.structs.astuple(value)))
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def checked(setup: Setup, path: os.PathLike[str]) -> Setup:
    """Return a setup that was read from `path`, unless it is too deep for its views to follow."""
    level: list[Any] = [
        held for table in setup.tables for held in (table.arguments, table.attributes)
    ]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for value in level
            for item in (value.values() if isinstance(value, dict) else value)
            if isinstance(item, dict | list)
        ]
    if level:
        raise FormatError(f"{path} is nested more than {MAX_DEPTH} deep")
    return setup


def link_target(value: Any) -> str | None:
    """Return the id of the table that `value` stands for, if it stands for one."""
    target = value.get(LINK) if isinstance(value, dict) and len(value) == 1 else None
    return target if isinstance(target, str) else None
