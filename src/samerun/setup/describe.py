"""Describing one object."""

from collections.abc import Mapping
from typing import Any

from samerun.core.description import Setup, Table
from samerun.setup.graph import Node, flatten
from samerun.setup.introspection import qualified
from samerun.setup.reader import Reader


def describe(obj: object) -> Setup:
    """Return a `Setup`: the settings of an object and of all it refers to, in a table for each.

    An object of a `traceable` class shows its constructor's arguments, and any other its public
    attributes. Properties are not run, datasets are not iterated, and secrets are masked.

    Args:
        obj: Any object, such as a model, an optimizer, a data loader or a function.

    Example:
        >>> import torch
        >>> setup = samerun.describe(torch.nn.Sequential(torch.nn.Dropout(0.1)))
        >>> [table.id for table in setup.tables if table.kind == "model"]
        ['Sequential', 'Sequential.0']
        >>> setup["Sequential.0"].arguments["p"]
        0.1
    """
    reader = Reader()
    node = as_node(reader, obj)
    return flatten({node.name: node}, reader.resolve)


def describe_all(objects: Mapping[str, object]) -> Setup:
    """Describe several objects in one graph, with their names as ids."""
    reader = Reader()
    return flatten(
        {name: as_node(reader, obj, name) for name, obj in objects.items()}, reader.resolve
    )


def as_node(reader: Reader, obj: object, name: str = "") -> Node:
    """Read `obj`, giving a table also to a value that would stand inline."""
    read: Any = reader.read(obj, name)
    if isinstance(read, Node):
        return read
    arguments = read if isinstance(read, dict) else {"value": read}
    return Node(type(obj).__name__, qualified(type(obj)), "other", arguments)


def fe_summary(self: object) -> list[Table]:
    """Return `describe(self).tables`."""
    return describe(self).tables
