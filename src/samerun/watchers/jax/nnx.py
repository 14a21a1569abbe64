"""Flax NNX: a module is a mutable object, and its `Variable`s are its weights."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from samerun.adapters.jax.compat import jax
from samerun.adapters.registry import ancestry
from samerun.watchers._shared import join
from samerun.watchers.jax.calls import Reading
from samerun.watchers.jax.models import Model, Outline, Weight
from samerun.watchers.jax.objects import ObjectLibrary, Parts
from samerun.watchers.jax.trees import is_inexact, is_numeric, named_leaves

nnx: Any = import_module("flax.nnx")
_Node = nnx.Pytree
_raw_value = nnx.Variable.get_raw_value  # `get_value` would run the variable's hooks


class Nnx(ObjectLibrary):
    base = nnx.Module

    def is_ready(self, module: Any) -> bool:
        return not module._pytree__state.initializing

    def is_machinery(self, cls: type) -> bool:
        return "keras.Layer" in ancestry(cls)  # Keras can build on NNX, and has its own watcher

    def is_passed_down(self, value: object) -> bool:
        return isinstance(value, nnx.Rngs)

    def read(self, module: Any, arguments: dict[str, Any]) -> Reading | None:
        if not self.calls.open:  # layers may have been swapped, or a cache added, since `watch`
            for model in list(self._watched):
                reading = self.walk(model.root, {})
                model.outline, self._watched[model] = reading.outline, reading.parts
        return super().read(module, arguments)

    def refresh(self, model: Model) -> None:
        """Sample a watched object again, since weights may have been loaded into it."""
        if model in self._watched:
            self._take_in(model, self.walk(model.root, {}))

    def buffers(self, module: Any, reading: Reading) -> dict[str, Any]:
        if not reading.outline.stateful:
            return {}
        outline, values = self.walk(module, {})[:2]
        return {w.name: v for w, v in zip(outline.weights, values, strict=True) if w.buffer}

    def walk(self, module: Any, arguments: dict[str, Any]) -> Reading:
        reading = Reading(Outline(), [], Parts())
        _visit(module, "", "", reading, {}, ())
        return reading


def _visit(
    node: Any,
    path: str,
    owner: str,
    reading: Reading,
    seen: dict[int, range],
    above: tuple[int, ...],
) -> None:
    """`seen` has, by a variable's id, its places among the weights."""
    if isinstance(node, nnx.Module) and (callable(node) or not path):
        known = id(node) in reading.parts.paths
        owner = path
        if not known:  # a shared module stays one object, and is recorded under its first path
            reading.parts.add(node, path, reading.outline)
    for key, held in sorted(vars(node).items()):
        if key.startswith("_pytree__"):
            continue
        for name, leaf in named_leaves(join(path, key), held, _is_node):
            if not isinstance(leaf, _Node):
                _add(leaf, name, owner, reading, seen)
            elif id(leaf) not in (*above, id(node)):
                _visit(leaf, name, owner, reading, seen, (*above, id(node)))


def _is_node(value: object) -> bool:
    return isinstance(value, _Node | nnx.Variable)


def _add(leaf: Any, name: str, owner: str, reading: Reading, seen: dict[int, range]) -> None:
    weights, variable = reading.outline.weights, isinstance(leaf, nnx.Variable)
    if isinstance(leaf, nnx.Intermediate):
        return
    found = named_leaves(name, _raw_value(leaf) if variable else leaf)
    arrays = [(key, v[...] if isinstance(v, jax.Ref) else v) for key, v in found]
    arrays = [(key, value) for key, value in arrays if is_numeric(value)]
    if variable and id(leaf) in seen:
        for at, (key, _) in zip(seen[id(leaf)], arrays, strict=True):
            weights[at] = weights[at]._replace(tied=(*weights[at].tied, key))
        return
    seen[id(leaf)] = range(len(weights), len(weights) + len(arrays))
    for key, value in arrays:
        trainable = isinstance(leaf, nnx.Param) and is_inexact(value)
        weights.append(Weight(key, owner, value.shape, not trainable))
        reading.values.append(value)


LIBRARY = Nnx
