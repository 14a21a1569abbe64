"""Which `ArrayAdapter` reads a value. No library is imported before the user has imported it."""

import sys
from functools import lru_cache
from typing import Any

from samerun.core.plugins import loaded_plugins, plugin
from samerun.core.protocols import ArrayAdapter

GENERIC = ArrayAdapter()


def loaded_adapters() -> list[ArrayAdapter]:
    """Return the adapters of the libraries that are in use."""
    return [a for listed in loaded_plugins(__package__, "arrays", "ADAPTERS") for a in listed]


@lru_cache(maxsize=4096)
def adapter_for(cls: Any) -> ArrayAdapter | None:
    """Return the adapter for instances of `cls`, or None if no array library knows them."""
    if cls.__module__ == "builtins":
        return None
    return next((a for a in (*loaded_adapters(), GENERIC) if a.recognises(cls)), None)


def adapter_of(value: object) -> ArrayAdapter:
    """Return the adapter for a value. The generic one serves numbers and unknown objects."""
    cls: Any = type(value)
    return adapter_for(cls) or GENERIC


def adapter_named(library: str) -> ArrayAdapter:
    """Return a library's adapter for its main array type."""
    adapter: ArrayAdapter = plugin(__package__, library, "arrays", "ADAPTERS")[0]
    return adapter


def finish_pending() -> None:
    """Wait until the traced functions that have been called have delivered their values."""
    for adapter in loaded_adapters():
        adapter.finish_pending()


def loaded_type(module: str, name: str) -> Any:
    """Return a library's class if the user has imported the library, else a class of nothing."""
    return getattr(sys.modules.get(module), name, ())


def ancestry(cls: Any) -> frozenset[str]:
    """Name a class and its parents as `package.Class`, which outlasts moves within a package."""
    return _ancestry(cls)


@lru_cache(maxsize=4096)
def _ancestry(cls: Any) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
