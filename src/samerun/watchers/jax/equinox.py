"""Equinox: a module is a frozen pytree, and its arrays are its weights."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from samerun.watchers.jax.calls import Reading
from samerun.watchers.jax.models import Outline, Weight
from samerun.watchers.jax.objects import ObjectLibrary, Parts
from samerun.watchers.jax.trees import is_inexact, is_numeric, named_leaves

eqx: Any = import_module("equinox")
_being_built = import_module("equinox._module._module")._currently_initialising


class Equinox(ObjectLibrary):
    base = eqx.Module

    def watch(self, module: Any, name: str | None) -> None:
        while self.is_machinery(type(module)):  # such as what `filter_jit` returns
            inner = getattr(module, "__self__", None) or getattr(module, "__wrapped__", None)
            if not isinstance(inner, eqx.Module):
                break
            module = inner
        super().watch(module, name)

    def is_ready(self, module: Any) -> bool:
        return module not in _being_built

    def is_machinery(self, cls: type) -> bool:
        return cls.__module__.startswith("equinox.") and not cls.__module__.startswith("equinox.nn")

    def is_passed_down(self, value: object) -> bool:
        return isinstance(value, eqx.nn.State)

    def walk(self, module: Any, arguments: dict[str, Any]) -> Reading:
        reading = Reading(Outline(), [], Parts())
        state = next(filter(self.is_passed_down, arguments.values()), None)
        self._visit(module, "", "", state, reading)
        return reading

    def _visit(self, module: Any, path: str, owner: str, state: Any, reading: Reading) -> None:
        if not (self.is_machinery(type(module)) and path):
            reading.parts.add(module, owner := path, reading.outline)

        def is_part(item: object) -> bool:
            return isinstance(item, eqx.Module) and item is not module

        for name, leaf in named_leaves(path, module, is_part):
            if isinstance(leaf, eqx.nn.StateIndex):
                found = named_leaves(name, _stored(state, leaf))
                items = [(key, value, True) for key, value in found]
            elif is_part(leaf):
                self._visit(leaf, name, owner, state, reading)
                continue
            else:
                items = [(name, leaf, is_numeric(leaf) and not is_inexact(leaf))]
            for key, value, buffer in items:
                if is_numeric(value):
                    number = not value.shape and getattr(value, "weak_type", False)
                    weight = Weight(key, owner, value.shape, buffer, optional=number)
                    reading.outline.weights.append(weight)
                    reading.values.append(value)


def _stored(state: Any, index: Any) -> Any:
    """Return what a layer keeps in the state that its model was given, such as running means."""
    try:
        return None if state is None else state.get(index)
    except (KeyError, ValueError):  # another model's state, or a used one, as the call will say
        return None


LIBRARY = Equinox
