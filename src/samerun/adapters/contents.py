"""Everything in a value that can be recorded: its leaves, its labels, and what its objects hold."""

import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from samerun.adapters.nests import MAX_DEPTH, Gap, attributes, children, is_array, is_data
from samerun.adapters.registry import adapter_for, ancestry

Facts = dict[str, Any] | None
"""The fields that say how a leaf was found, or None for an ordinary one."""
Inside = Literal["nothing", "arrays", "data"]

MAX_OBJECT_ITEMS = 5_000
"""How many attributes and items are looked at inside one object."""
_MACHINERY = frozenset(
    {"torch.Module", "torch.Optimizer", "torch.Dataset", "torch.DataLoader", "keras.Layer"}
)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def contents(
    name: str, value: Any, inside: Callable[[object], Inside], read_lazy: bool = False
) -> Iterator[tuple[str, Any, Facts]]:
    """Yield the name, value and facts of each leaf.

    A plain object is yielded itself, and before it what `inside` asks for of its attributes.
    """
    return _walk(name, value, (), (), inside, read_lazy)


def _walk(
    name: str, value: Any, keys: tuple[Any, ...], above: tuple[int, ...],
    inside: Callable[[object], Inside], read_lazy: bool,
) -> Iterator[tuple[str, Any, Facts]]:  # fmt: skip
    cls: Any = type(value)
    try:
        items = children(value, read_lazy)
        labels = adapter.labels(value) if (adapter := adapter_for(cls)) else []
    except Exception as error:
        items, labels, value = None, [], Gap(f"{type(error).__name__}: {error}")
    if items and id(value) in above:
        items, value = None, Gap("it contains itself")
    elif items and len(above) >= MAX_DEPTH:
        items, value = None, Gap(f"it is nested more than {MAX_DEPTH} deep")
    for key, item in items or ():
        yield from _walk(
            _join(name, key), item, (*keys, key), (*above, id(value)), inside, read_lazy
        )
    if not items:
        if items is None and not is_data(value) and (wanted := inside(value)) != "nothing":
            yield from _in_object(name, value, wanted)
        # `{"a.b": x}` and `{"a": {"b": x}}` share a name, and so do the keys 1 and "1".
        unclear = keys and any(isinstance(k, str) and ("." in k or k.isdecimal()) for k in keys)
        yield (
            name,
            value,
            {"path": repr([str(k) if isinstance(k, str) else k for k in keys])}
            if unclear
            else None,
        )
    for key, label in labels:
        yield _join(name, key), label, {"extended": True, "holder": cls.__name__}


def _in_object(name: str, root: object, wanted: Inside) -> Iterator[tuple[str, Any, Facts]]:
    facts = {"extended": True, "holder": type(root).__name__}
    pending, seen, looked = [(name, root)], set(), 0
    while pending:
        path, value = pending.pop()
        if (looked := looked + 1) > MAX_OBJECT_ITEMS:
            if wanted == "data":
                yield name, Gap(f"it holds more than {MAX_OBJECT_ITEMS:,} items"), facts
            return
        try:
            items = children(value)
        except Exception as error:
            yield path, Gap(f"{type(error).__name__}: {error}"), facts
            continue
        if items is None and is_data(value):
            if is_array(value) or (wanted == "data" and value is not None):
                yield path, value, facts
        elif id(value) not in seen and not _is_machinery(value):
            seen.add(id(value))
            items = attributes(value) if items is None else items
            pending += [(_join(path, k), item) for k, item in reversed(items[:MAX_OBJECT_ITEMS])]


def _is_machinery(value: object) -> bool:
    return issubclass(type(value), _CODE) or not _MACHINERY.isdisjoint(ancestry(type(value)))


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def values_in(
    name: str, value: object, read_lazy: bool = False
) -> Iterator[tuple[str, Any, Facts]]:
    """Yield what the user has asked to record or compare. An object that holds an array stands
    for its data. Any other object is yielded itself, and becomes a gap."""
    held: list[tuple[str, Any, Facts]] = []
    for item in contents(name, value, lambda _: "data", read_lazy):
        if item[2] and "holder" in item[2]:
            held.append(item)
            continue
        own = [h for h in held if h[0].startswith(item[0])] if not is_data(item[1]) else []
        opened = any(is_array(leaf) for _, leaf, _ in own)
        yield from held if opened else [*held[: len(held) - len(own)], item]
        held = []
    yield from held
