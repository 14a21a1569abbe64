"""Reading any value into a description, without running its code or keeping it alive."""

from __future__ import annotations

import datetime
import decimal
import enum
import inspect
import itertools
import marshal
import re
import types
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import xxhash

from samerun.adapters import objects
from samerun.core.description import TableKind
from samerun.setup import callables, registry, secrets
from samerun.setup.graph import Built, Node, flatten
from samerun.setup.introspection import (
    instance_dict,
    kind_of,
    properties,
    public_attributes,
    qualified,
)
from samerun.setup.tensors import read_frame, read_tensor
from samerun.source.origin import is_users_module

SHOWN = 42
MAX_DEPTH = 32
MAX_READS = 50_000
"""How many containers and objects one description reads, beyond a model's own modules."""
_MAX_TEXT = 2000
_BATCH = 1024
_REST = "..."

_BY_REPR = (complex, range, decimal.Decimal, uuid.UUID, re.Pattern, type(Ellipsis))
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_OPAQUE_MODULES = {
    "logging", "threading", "_thread", "_io", "socket", "queue", "multiprocessing", "concurrent",
    "asyncio", "tempfile", "weakref", "os", "subprocess", "tqdm",
}  # fmt: skip


class Reader:
    """Reads values. An object that it meets twice gets one node.

    With `live`, traceable objects are read as they are now; otherwise their `Built` stands in.
    """

    def __init__(self, live: bool = True) -> None:
        self._live = live
        self._nodes: dict[int, tuple[object, Node]] = {}
        self._open: set[int] = set()
        self._depth = 0
        self._reads = MAX_READS

    def read(self, value: Any, name: str = "") -> Any:
        """Return plain data or a node for `value`, which was found under `name`. Never raises."""
        kind = type(value)
        if kind in (float, bool, type(None)):
            return value
        if self._depth >= MAX_DEPTH and kind not in (int, str):
            return f"<unread: nested more than {MAX_DEPTH} deep>"
        self._depth += 1
        try:
            if (
                name
                and issubclass(kind, str | int | bytes | list | tuple | dict)
                and secrets.is_secret(name, value)
            ):
                return secrets.MASK
            return self._read(value, kind)
        except Exception as error:
            return f"<unread: {type(error).__name__} in a {kind.__name__}>"
        finally:
            self._depth -= 1

    def read_all(self, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Read named values."""
        return {name: self.read(value, name) for name, value in items}

    def node(self, value: object, name: str, type: str, kind: TableKind) -> Node:
        """Start the node of `value`. Cycles that come back to `value` end at it."""
        node = Node(name, type, kind)
        self._nodes[id(value)] = (value, node)
        return node

    def resolve(self, built: Built) -> Node:
        """Return the node of a traceable object, which may be gone by now."""
        value = built.object and built.object()
        node = self.read(value) if value is not None else None
        if isinstance(node, Node):
            return node
        cls = built.cls
        return Node(cls.__name__, qualified(cls), kind_of(cls), self._arguments(built), built=built)

    def _read(self, value: Any, kind: type) -> Any:
        if issubclass(kind, enum.Enum):
            return f"{kind.__name__}.{value.name}"
        if issubclass(kind, int):
            number = int.__int__(value)
            return number if number.bit_length() < 64 else _text(hex(number))
        if issubclass(kind, str | PurePath):
            return _text(str.__str__(value) if isinstance(value, str) else PurePath.__str__(value))
        if issubclass(kind, float):
            return float.__float__(value)
        if kind in (bytes, bytearray):
            return f"{len(value)} bytes, hash {xxhash.xxh3_64_hexdigest(value)}"
        if kind in _BY_REPR or kind in _TIMES or kind is datetime.datetime:
            return _text(repr(value) if kind in _BY_REPR else str(value))
        if issubclass(kind, types.ModuleType):
            return f"module {value.__name__}"
        if (inline := objects.inline(value)) is not None:
            return self.read(inline)
        if (
            known := registry.lineage(value) or self._nodes.get(id(value), (0, None))[1]
        ) is not None:
            return known
        built = registry.built(value)
        if built is not None and not self._live:
            return built
        self._reads -= 1
        if self._reads < 0:
            return f"<unread: a {kind.__name__}, past {MAX_READS:,} objects>"
        if built is None and issubclass(kind, _CONTAINERS):
            return self._container(value)
        if objects.is_tensor(kind):
            return read_tensor(self, value)
        if objects.is_frame(kind):
            return read_frame(self, value)
        if built is None and (node := callables.read_callable(self, value)) is not None:
            return node
        return self._object(value, built)

    def _container(self, value: Any) -> Any:
        if id(value) in self._open:
            return "<cycle>"
        self._open.add(id(value))
        try:
            if isinstance(value, slice):
                return self.read({"start": value.start, "stop": value.stop, "step": value.step})
            base: Any = next(base for base in _CONTAINERS if issubclass(type(value), base))
            length = base.__len__(value)
            if fields := getattr(type(value), "_fields", None):
                return self.read_all(zip(fields, base.__iter__(value), strict=True))
            if hasattr(base, "items"):
                items = iter(base.items(value))
                shown: dict[str, Any] = {}
                for key, item in itertools.islice(items, SHOWN):
                    name = self._key(key)
                    while name in shown:
                        name += "'"
                    shown[name] = self.read(item, name)
                return {**shown, _REST: self._rest(items, length)} if length > SHOWN else shown
            items = base.__iter__(value)
            if base in (set, frozenset):
                items = iter(sorted(items, key=self._key))
            listed = [self.read(item) for item in itertools.islice(items, SHOWN)]
            if any(isinstance(item, str) and item.startswith("--") for item in listed):
                listed = _masked_command(listed)
            listed += [f"{_REST} {self._rest(items, length)}"] if length > SHOWN else []
            return tuple(listed) if base is tuple else listed
        finally:
            self._open.discard(id(value))

    def _key(self, key: object) -> str:
        read = self.read(key)
        if isinstance(read, str | int | float | None):
            return str(read).replace("$ref", "$$ref")
        return str(read) if type(key) is tuple and "Node(" not in str(read) else self._hash(read)

    def _rest(self, items: Iterator[Any], length: int) -> str:
        """Hash the entries that are not shown, so that a change among them still shows."""
        digest, unread = xxhash.xxh3_64(), 0
        while batch := list(itertools.islice(items, _BATCH)):
            if _is_plain(batch):
                # Version 2 has no back-references, which would depend on object identity.
                digest.update(marshal.dumps(batch, 2))
            elif self._reads < 0:
                unread += len(batch)
            else:
                known = len(self._nodes)
                digest.update(self._hash([self.read(item) for item in batch]).encode())
                while len(self._nodes) > known:
                    self._nodes.popitem()
        skipped = f", {unread:,} of them unread" if unread else ""
        return f"{length} entries, the rest with hash {digest.hexdigest()}{skipped}"

    def _hash(self, read: Any) -> str:
        def shallow(built: Built) -> Node:
            return Node("", qualified(built.cls), "other", self._arguments(built), built=built)

        setup = flatten({"": Node("", "", "other", {"": read})}, shallow)
        return xxhash.xxh3_64_hexdigest(setup.to_json().encode())

    def _object(self, value: Any, built: Built | None) -> Any:
        if objects.is_torch_module(type(value)):
            return self._module_tree(value)
        cls: Any = type(value)
        settings = objects.settings(value)
        if settings is None and built is None:
            settings = public_attributes(value)
            opaque = cls.__module__.partition(".")[0] in _OPAQUE_MODULES
            if opaque or (not settings and not cls.__flags__ & 1 << 9):  # a type written in C
                return f"<unread: a {qualified(cls)}>"
        node = self.node(value, cls.__name__, qualified(cls), kind_of(cls))
        node.parameters = objects.count_parameters(value, set())
        self._fill(node, value, settings, built)
        return node

    def _module_tree(self, root: Any) -> Node:
        """Read a torch model. Its modules count against neither the depth nor the budget."""
        from samerun.adapters.torch import modules

        fresh = [m for m in modules.module_tree(root) if id(m) not in self._nodes]
        classes = zip(fresh, map(modules.own_class, fresh), strict=True)
        nodes = [self.node(m, cls.__name__, qualified(cls), "model") for m, cls in classes]
        counted: set[int] = set()
        for module, node in zip(fresh, nodes, strict=True):
            node.parameters = objects.count_parameters(module, counted)
            self._reads += 100
            children = modules.submodules(module)
            node.attributes = {name: self._nodes[id(child)][1] for name, child in children}
            node.children = tuple(node.attributes)
            settings = objects.settings(module) or public_attributes(module)
            self._fill(node, module, settings, registry.built(module))
            if "forward" not in settings:
                node.attributes.update(self.read_all(callables.methods(type(module), "forward")))
            node.attributes.update(self.read_all(modules.module_extras(module)))
        return self._nodes[id(modules.module_tree(root)[0])][1]

    def _fill(
        self, node: Node, value: Any, settings: dict[str, Any] | None, built: Built | None
    ) -> None:
        cls: Any = type(value)
        origin = instance_dict(value).get("fe_summary")
        settings = settings and {
            name: item for name, item in settings.items() if name != "fe_summary"
        }
        outermost = built and (
            built.init is None or built.init is getattr(cls.__init__, "__wrapped__", None)
        )
        if built is not None and outermost:
            node.built, node.arguments = built, self._arguments(built)
            if settings is None:
                held = public_attributes(value).items()
                settings = {name: item for name, item in held if _holds_traceable(item)}
            node.attributes.update(self.read_all(settings.items()))
        else:
            settings = public_attributes(value) if settings is None else settings
            node.approximate, node.arguments = True, self.read_all(settings.items())
        if is_users_module(cls.__module__):
            node.unread = properties(cls)
            methods = callables.methods(cls) if not objects.is_torch_module(cls) else []
            node.attributes.update(self.read_all(methods))
        node.attributes.update(getattr(origin, "notes", {}))

    def _arguments(self, built: Built) -> dict[str, Any]:
        """Name a constructor call's arguments, which have been read already, and add defaults."""
        if built.init is None:
            return dict(built.kwargs)
        try:
            signature = inspect.signature(built.init)
            given = signature.bind(None, *built.args, **built.kwargs).arguments
        except (TypeError, ValueError):
            numbered = {str(n): item for n, item in enumerate(_masked_command(list(built.args)))}
            return self._masked({**numbered, **built.kwargs})
        arguments: dict[str, Any] = {}
        for name, parameter in list(signature.parameters.items())[1:]:
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments.update(given.get(name, {}))
            elif parameter.kind is parameter.VAR_POSITIONAL and name in given:
                arguments[name] = tuple(_masked_command(list(given[name])))
            elif name in given:
                arguments[name] = given[name]
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                arguments[name] = self.read(_default(built.cls, parameter), name)
        return self._masked(arguments)

    def _masked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Plain numbers and strings skipped the reader, for speed.
        return {
            name: self.read(item, name)
            if type(item) in (int, str)
            else secrets.MASK
            if secrets.is_secret(name, item)
            else item
            for name, item in arguments.items()
        }


_CONTAINERS = (dict, list, tuple, set, frozenset, deque, slice, types.MappingProxyType)
_PLAIN = frozenset({int, float, str, bool, bytes, type(None)})


def _is_plain(items: list[Any], depth: int = 3) -> bool:
    """Whether these are numbers and strings, at most in short plain lists, tuples and dicts."""
    kinds = set(map(type, items))
    if kinds <= _PLAIN:
        return True
    if not depth or not kinds <= _PLAIN | {list, tuple, dict}:
        return False
    nests = [item for item in items if type(item) not in _PLAIN]
    if sum(map(len, nests)) > 4096 * _BATCH:
        return False
    flat = itertools.chain.from_iterable((*n, *n.values()) if type(n) is dict else n for n in nests)
    return _is_plain(list(flat), depth - 1)


def _default(cls: type, parameter: inspect.Parameter) -> object:
    factory = getattr(
        getattr(cls, "__dataclass_fields__", {}).get(parameter.name), "default_factory", None
    )
    return (
        (factory() if factory in (list, dict, set, tuple) else factory)
        if callable(factory)
        else parameter.default
    )


def _masked_command(words: list[Any]) -> list[Any]:
    masked = secrets.mask_argv([word if isinstance(word, str) else "" for word in words])
    return [new if isinstance(old, str) else old for old, new in zip(words, masked, strict=True)]


def _text(text: str) -> str:
    text = text if text.isascii() else text.encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_TEXT:
        return secrets.mask_text(text)
    digest = xxhash.xxh3_64_hexdigest(text.encode())
    return (
        f"{secrets.mask_text(text[:_MAX_TEXT])[:1000]}{_REST} {len(text)} characters, hash {digest}"
    )


def _holds_traceable(value: Any) -> bool:
    inside = (
        value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    )
    return any(
        id(item) in registry.constructions for item in (value, *itertools.islice(inside, SHOWN))
    )
