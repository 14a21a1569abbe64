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
    """The description of one object in a `Setup`.

    Its values are plain data, in which `{"$ref": id}` stands for the object of another table.

    Attributes:
        id: The path by which the object was first reached, such as `model.encoder.0`.
        name: Its class or function name.
        type: The import path of its class.
        kind: `trainer`, `model`, `optimizer`, `scheduler`, `data`, `function`, `tensor` or
            `other`.
        arguments: Its constructor's arguments if its class is `traceable`, or else its public
            attributes.
        approximate: True where `arguments` are attributes, not what the constructor was given.
        attributes: What else is known: a module's children, code and weights, or where a model
            came from.
        unread: The names of its properties, which are never run.
        parameters: For a torch or Keras layer, the number of elements in its own parameters. A
            tied one counts where it is first used. Otherwise None.

    Example:
        >>> import torch
        >>> table = samerun.describe(torch.nn.Linear(4, 2))["Linear"]
        >>> table.kind, table.arguments["in_features"], table.parameters
        ('model', 4, 10)
    """

    id: str
    name: str
    type: str
    kind: TableKind
    arguments: dict[str, Any]
    approximate: bool
    attributes: dict[str, Any] = {}
    unread: tuple[str, ...] = ()
    parameters: int | None = None


class Setup(msgspec.Struct, frozen=True):
    """How some objects were configured, as a `Table` for each.

    `describe(obj)` returns one, and `load(path).setup` is that of a recorded run. `setup[id]` gives
    one table, `print(setup)` shows all, and `setup.save(path)` writes HTML, PDF or JSON.

    Attributes:
        tables: The tables, grouped by kind.
        roots: The ids of the objects that were asked for. The others were reached from these.

    Example:
        >>> import torch
        >>> setup = samerun.describe(torch.nn.Sequential(torch.nn.Linear(4, 2)))
        >>> setup.roots
        ['Sequential']
        >>> setup["Sequential.0"].name
        'Linear'
    """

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
