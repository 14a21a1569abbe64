"""Looking at objects and classes without running their code."""

import re
import types
from functools import cached_property, lru_cache
from typing import Any

from samerun.core.description import TableKind
from samerun.source.origin import is_users_module

_KINDS: list[tuple[str, TableKind]] = [
    ("Trainer|Estimator|Learner", "trainer"),
    ("Scheduler?|LR", "scheduler"),
    ("Optimizer", "optimizer"),
    ("Dataset(V2)?|Loader|Sampler|DataModule|Pipeline", "data"),
    ("Model|Module|Layer|Net(work)?", "model"),
]


def qualified(cls: type) -> str:
    """Return a class's import path."""
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def instance_dict(value: object) -> dict[str, Any]:
    """Return an object's own `__dict__`, past any `__getattribute__`."""
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def stored_attributes(value: object) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and slots. No property is run."""
    found = {name: item for name, item in instance_dict(value).items() if isinstance(name, str)}
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return found


def public_attributes(value: object) -> dict[str, Any]:
    """Return the stored attributes whose names do not start with an underscore."""
    return {name: item for name, item in stored_attributes(value).items() if name[:1] != "_"}


@lru_cache(maxsize=1024)
def properties(cls: Any) -> tuple[str, ...]:
    """Name the public properties that the user's own classes give `cls`."""
    own = (base for base in cls.__mro__ if is_users_module(base.__module__))
    members = (member for base in own for member in vars(base).items())
    return tuple(n for n, m in members if isinstance(m, property | cached_property) and n[0] != "_")


@lru_cache(maxsize=1024)
def kind_of(cls: Any) -> TableKind:
    """Guess from class names what an object is for."""
    for base in reversed(cls.__mro__):  # a framework's base class knows best
        for pattern, kind in _KINDS:
            if re.search(f"({pattern})$", base.__name__):
                return kind
    return "other"
