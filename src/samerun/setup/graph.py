"""Descriptions before they have ids, and their flattening into tables."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, get_args

from samerun.core.description import LINK, Setup, Table, TableKind
from samerun.setup import secrets


@dataclass(eq=False)
class Node:
    """A table without an id. Its values hold other nodes, and none of the user's objects."""

    name: str
    type: str
    kind: TableKind
    arguments: dict[str, Any] = field(default_factory=dict)
    approximate: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    children: tuple[str, ...] = ()
    """The attributes that are submodules, whose ids must be their module paths."""
    built: Built | None = None
    parameters: int | None = None


class Built(NamedTuple):
    """How a traceable object was constructed. In a description it stands for that object."""

    object: weakref.ref[Any] | None
    cls: type
    init: Callable[..., None] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ValueReader(Protocol):
    """What the readers of tensors and callables need of `Reader`, which calls them."""

    def read(self, value: Any, name: str = "") -> Any: ...

    def read_all(self, items: Iterable[tuple[str, Any]]) -> dict[str, Any]: ...

    def node(self, value: object, name: str, type: str, kind: TableKind) -> Node: ...


def flatten(roots: Mapping[str, Any], resolve: Callable[[Built], Node]) -> Setup:
    """Give each node that `roots` reach the path by which it is first found, breadth first.

    A root that is a `Built` is left out if an earlier root reaches it.
    """
    ids: dict[object, str] = {}
    taken: set[str] = set()
    pending: deque[tuple[str, Node]] = deque()
    tables, root_ids = [], []

    def key(item: Node | Built) -> object:
        built = item.built if isinstance(item, Node) else item
        return item if built is None else id(built.kwargs)

    def place(item: Node | Built, path: str) -> str:
        if key(item) not in ids:
            below = [(path, item if isinstance(item, Node) else resolve(item))]
            for path, node in below:
                if key(node) not in ids:
                    while path in taken:
                        path += "'"
                    ids[key(node)] = path
                    taken.add(path)
                    pending.append((path, node))
                    below += [(f"{path}.{name}", node.attributes[name]) for name in node.children]
        return ids[key(item)]

    def plain(value: Any, path: str, skipped: int) -> Any:
        """Only here are all the names known that lead to a value, and so that it is a secret."""
        if type(value) is str:
            return secrets.MASK if secrets.is_secret(path[skipped:], value) else value
        if isinstance(value, Node | Built):
            return {LINK: place(value, path)}
        if isinstance(value, dict):
            return {name: plain(item, f"{path}.{name}", skipped) for name, item in value.items()}
        if isinstance(value, list | tuple):
            items = enumerate(secrets.mask_pair(value))
            return type(value)(plain(item, f"{path}.{n}", skipped) for n, item in items)
        return value

    def drain() -> None:
        while pending:
            path, node = pending.popleft()
            # A method or a layer named `auth` holds no secret by that name.
            skipped = len(path) + 1 if node.kind in ("function", "model", "tensor") else 0
            arguments = plain(node.arguments, path, skipped)
            attributes = plain(node.attributes, path, skipped)
            tables.append(
                Table(
                    path,
                    node.name,
                    node.type,
                    node.kind,
                    arguments,
                    node.approximate,
                    attributes,
                    node.unread,
                    node.parameters,
                )
            )

    root_ids += [place(root, name) for name, root in roots.items() if isinstance(root, Node)]
    drain()
    for name, root in roots.items():
        if isinstance(root, Built) and key(root) not in ids:
            root_ids.append(place(root, name))
            drain()
    tables.sort(key=lambda table: get_args(TableKind).index(table.kind))
    return Setup(tables, list(dict.fromkeys(root_ids)))
