"""Taking users' values apart: nests into named leaves, and leaves into NumPy arrays."""

from __future__ import annotations

import copy
import dataclasses
import enum
import os
import sys
from collections import ChainMap, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import MappingProxyType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, NamedTuple

from samerun.adapters.registry import (
    GENERIC,
    adapter_for,
    adapter_of,
    ancestry,
    finish_pending,
    loaded_type,
)
from samerun.core.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_DEPTH = 64


class Gap(NamedTuple):
    """Stands for a leaf that could not be read."""

    reason: str


def is_torch_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. Never imports torch."""
    return isinstance(value, loaded_type("torch", "Tensor"))


def is_distributed(value: object) -> bool:
    """Whether `value` is a DTensor. Never imports torch."""
    return isinstance(value, loaded_type("torch.distributed.tensor", "DTensor"))


def is_being_compiled() -> bool:
    """Whether torch.compile is tracing the caller. Never imports torch."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_dynamo_compiling())


def is_array(value: object) -> bool:
    """Whether `value` is a tensor of any framework."""
    cls: Any = type(value)
    return (adapter := adapter_for(cls)) is not None and adapter.is_array


def when_known(leaf: Any, receive: Callable[[Any], None]) -> None:
    """Call `receive` with a leaf's value: now or, in a traced function, each time that runs."""
    if "jax" in sys.modules and "jax.Tracer" not in ancestry(type(leaf)):
        finish_pending()  # so that it takes its place after what earlier graphs logged
    adapter_of(leaf).when_known(leaf, receive)


def is_data(leaf: object) -> bool:
    """Whether a leaf can be recorded. A cache object or a callback cannot."""
    plain = (bool, int, float, complex, str, bytes, bytearray, enum.Enum, os.PathLike, Gap)
    return leaf is None or isinstance(leaf, plain) or is_array(leaf) or children(leaf) == []


def leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Yield `(name.key.0, leaf)` for each leaf of a nest. An empty container is a leaf."""
    return _leaves(name, value, ())


def _leaves(name: str, value: object, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    try:
        items = children(value)
    except Exception as error:
        items, value = None, Gap(f"{type(error).__name__}: {error}")
    if not items:
        yield name, value
    elif id(value) in above:
        yield name, Gap("it contains itself")
    elif len(above) >= MAX_DEPTH:
        yield name, Gap(f"it is nested more than {MAX_DEPTH} deep")
    else:
        for key, item in items:
            yield from _leaves(f"{name}.{key}" if name else str(key), item, (*above, id(value)))


def children(value: Any, read_lazy: bool = False) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and items, or None for a leaf. A Mapping that may compute its
    items is asked for them only with `read_lazy`."""
    cls: Any = type(value)
    if (adapter := adapter_for(cls)) is not None and adapter is not GENERIC:
        return adapter.parts(value)
    if isinstance(value, Mapping):
        return list(value.items()) if read_lazy else _stored_items(value)
    if isinstance(value, Gap):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, set | frozenset):
        return list(enumerate(sorted(value, key=repr)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def _stored_items(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]] | None:
    """Return what a Mapping holds without running its code, which may load or draw numbers."""
    if isinstance(mapping, OrderedDict):
        return list(OrderedDict.items(mapping))
    if isinstance(mapping, dict):
        return list(dict.items(mapping))
    if type(mapping) in (MappingProxyType, ChainMap):
        return list(mapping.items())
    stores = [item for _, item in attributes(mapping) if isinstance(item, dict)]
    stores = [store for store in stores if len(store) == len(mapping)]
    return _stored_items(stores[0]) if stores else None


def attributes(value: object) -> list[tuple[str, Any]]:
    """Return an object's stored attributes. No property or `__getattr__` runs."""
    found = {}
    for cls in reversed(type(value).__mro__):
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return list(found.items())


def to_array(leaf: Any) -> NDArray[Any]:
    """Return a leaf as a little-endian array in its own dtype. It may share the leaf's memory."""
    import numpy as np

    if isinstance(leaf, bytes | bytearray) and not is_array(leaf):
        return np.frombuffer(leaf, np.uint8)
    if not (is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
        raise TypeError(f"a {type(leaf).__name__} is not a tensor, number, string or nest of them")
    array = adapter_of(leaf).to_numpy(leaf)
    if array.dtype.hasobject or array.dtype.names:
        raise TypeError(f"a {type(leaf).__name__} of dtype {array.dtype} holds no plain numbers")
    if array.dtype.byteorder == ">":
        return array.astype(array.dtype.newbyteorder("<"))
    return array


def map_leaves(
    function: Callable[[Any], Any], value: Any, leaf_type: Any = (), depth: int = 0
) -> Any:
    """Return `value` with `function` applied to its leaves, in containers of the same types."""
    if depth > MAX_DEPTH:
        raise UsageError(f"the value is nested more than {MAX_DEPTH} deep, or contains itself")
    plain = isinstance(value, leaf_type) or is_array(value) or isinstance(value, set | frozenset)
    items = None if plain else children(value)
    if items is None:
        return function(value)
    mapped = [(key, map_leaves(function, item, leaf_type, depth + 1)) for key, item in items]
    if isinstance(value, list | tuple | deque):
        make = getattr(type(value), "_make", type(value))
        return make([item for _, item in mapped])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(mapped)
    result = copy.copy(value)
    for key, item in mapped:
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result
