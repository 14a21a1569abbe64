"""Libraries whose modules hold their own weights and parts: Flax NNX and Equinox.

They have no `__call__` in a base class, so each module class's own methods are wrapped.
"""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from samerun.adapters.jax.compat import jax
from samerun.adapters.jax.taps import host_array
from samerun.watchers._shared import is_within, replaced
from samerun.watchers.jax.calls import Calls, Library, Open, Reading
from samerun.watchers.jax.models import Model, Outline
from samerun.watchers.jax.trees import is_numeric


@dataclass
class Parts:
    """The modules inside a module."""

    paths: dict[int, list[str]] = field(default_factory=dict)
    """By a module's id. One object may stand at several places."""
    modules: list[Any] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)

    def add(self, module: Any, path: str, outline: Outline) -> None:
        """Note a module."""
        self.modules.append(module)
        self.paths.setdefault(id(module), []).append(path)
        if callable(module) or not path:
            outline.types[path] = type(module).__name__


class ObjectLibrary(Library):
    """A subclass gives `base`, and walks a module's tree."""

    base: Any

    def __init__(self, calls: Calls, undo: ExitStack) -> None:
        super().__init__(calls, undo)
        self._hooked: set[type] = set()
        self._watched: dict[Model, Parts] = {}
        self._everything = False
        undo.callback(self._watched.clear)

    def walk(self, module: Any, arguments: dict[str, Any]) -> Reading:
        """Return a module's outline, weights and `Parts`."""
        raise NotImplementedError

    def is_ready(self, module: Any) -> bool:
        """Whether the module's constructor has ended."""
        raise NotImplementedError

    def is_machinery(self, cls: type) -> bool:
        """Whether a class is the library's own plumbing, and no layer."""
        return False

    def watch(self, module: Any, name: str | None) -> None:
        reading = self.walk(module, {})
        self._take_in(self.calls.models.add(reading.outline, name, module), reading)

    def watch_everything(self) -> None:
        if self._everything:
            return
        self._everything, base = True, self.base
        plain = vars(base).get("__init_subclass__")

        def __init_subclass__(cls: Any, /, **options: Any) -> None:
            bound = plain.__get__(None, cls) if plain else super(base, cls).__init_subclass__
            bound(**options)
            if not self.calls.recorder.closed:
                self._hook(cls)

        self.undo.enter_context(replaced(base, "__init_subclass__", classmethod(__init_subclass__)))
        pending = [base]
        while pending:
            self._hook(cls := pending.pop())
            pending += type.__subclasses__(cls)

    def locate(self, module: Any, outer: Open) -> str | None:
        parts = outer.reading.parts
        if not isinstance(parts, Parts) or id(module) not in parts.paths:
            return None
        # A transformation would make a copy for each place, and those are called in turn.
        path = min(
            parts.paths[id(module)],
            key=lambda path: (not is_within(path, outer.call.path), parts.calls[path]),
        )
        parts.calls[path] += 1
        return path

    def read(self, module: Any, arguments: dict[str, Any]) -> Reading | None:
        if not self.is_ready(module):
            return None
        reading = self.walk(module, arguments)
        self._hook_parts(reading.parts)
        places = [
            (m, p.paths[id(module)][0]) for m, p in self._watched.items() if id(module) in p.paths
        ]
        return reading._replace(known=min(places, key=lambda place: place[1], default=None))

    def describable(self, module: Any) -> object:
        def outlined(leaf: Any) -> Any:
            return f"{leaf.dtype}{list(leaf.shape)}" if is_numeric(leaf) else leaf

        try:
            return jax.tree.map(outlined, module)
        except RecursionError:  # a module that refers back to its parent is no tree
            return type(module)

    def _take_in(self, model: Model, reading: Reading) -> None:
        model.outline, self._watched[model] = reading.outline, reading.parts
        self._hook_parts(reading.parts)
        for weight, value in zip(reading.outline.weights, reading.values, strict=True):
            if weight.buffer:
                continue
            if _is_readable(value):
                model.remember(weight.name, host_array(value), math.prod(weight.shape))
            else:
                model.samples.pop(weight.name, None)

    def _hook_parts(self, parts: Parts) -> None:
        for cls in set(map(type, parts.modules)):
            self._hook(cls)

    def _hook(self, cls: type) -> None:
        if cls in self._hooked or self.is_machinery(cls):
            return
        self._hooked.add(cls)
        # A method may come from a mixin that is no module, so it is wrapped where it is used.
        fields = {name for owner in cls.__mro__ for name in inspect.get_annotations(owner)}
        for name in {name for owner in cls.__mro__ for name in vars(owner)}:
            owner = next(owner for owner in cls.__mro__ if name in vars(owner))
            plain = vars(owner)[name]
            own = owner.__module__.partition(".")[0] == self.base.__module__.partition(".")[0]
            # A function may also be the default of a field.
            is_method = isinstance(plain, types.FunctionType) and name not in fields
            public = is_method and not own and name[0] != "_"
            if (name == "__call__" or public) and hasattr(plain, "__get__"):
                if owner is cls or not issubclass(owner, self.base):
                    self.undo.enter_context(replaced(cls, name, self._wrapper(name, plain)))
                else:
                    self._hook(owner)

    def _wrapper(self, name: str, plain: Any) -> Callable[..., Any]:
        @functools.wraps(plain, updated=("__dict__",) * isinstance(plain, types.FunctionType))
        def method(*args: Any, **kwargs: Any) -> Any:
            if not (args and isinstance(args[0], self.base)):  # called through its class
                return plain(*args, **kwargs)
            module, args = args[0], args[1:]
            proceed = functools.partial(plain.__get__(module, type(module)), *args, **kwargs)
            return self.calls.handle(self, module, name, plain, args, kwargs, proceed)

        return method


def _is_readable(value: Any) -> bool:
    if not isinstance(value, jax.Array):
        return True
    concrete = not isinstance(value, jax.core.Tracer) and not value.is_deleted()
    return bool(concrete and value.is_fully_addressable)
