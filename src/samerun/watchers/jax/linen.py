"""Flax Linen: a module is a description, and `apply` binds a clone of it to the weights."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from samerun.watchers._shared import join, replaced
from samerun.watchers.jax.calls import Calls, Library, Open, Reading
from samerun.watchers.jax.models import Model, Outline, Weight
from samerun.watchers.jax.trees import is_inexact, is_numeric, named_leaves

nn: Any = import_module("flax.linen")
_Scope = import_module("flax.core").Scope
_unbox = import_module("flax.core.meta").unbox
_NOT_WEIGHTS = ("intermediates", "perturbations")


class _Thread(threading.local):
    applied: tuple[Any, Callable[[], Any]] = None, lambda: None
    """The module that was last bound to weights, and a weak reference to their scope."""


class Linen(Library):
    def __init__(self, calls: Calls, undo: ExitStack) -> None:
        super().__init__(calls, undo)
        self._thread = _Thread()
        self._origins: dict[int, tuple[weakref.ref[Any], Any]] = {}
        """By the id of a bound clone: the user's own module."""
        # `nn.intercept_methods` holds for one thread, and must be left in the order it was entered.
        call, clone = nn.Module._call_wrapped_method, nn.Module.clone

        @functools.wraps(call)
        def _call_wrapped_method(module: Any, function: Any, args: Any, kwargs: Any) -> Any:
            proceed = functools.partial(call, module, function, args, kwargs)
            # A method need not be called what its function is.
            is_call = inspect.unwrap(type(module).__call__) is inspect.unwrap(function)
            name = "__call__" if is_call else getattr(function, "__name__", "__call__")
            # Flax passes a function of its own through here to try `setup` out.
            setting_up = (
                name == "setup" or getattr(function, "__module__", "") == nn.Module.__module__
            )
            if setting_up or module.scope is None or module.is_initializing():
                return proceed()
            return calls.handle(self, module, name, function, args, kwargs, proceed)

        @functools.wraps(clone)
        def clone_and_note(module: Any, **options: Any) -> Any:
            made = clone(module, **options)
            if isinstance(scope := options.get("parent"), _Scope) and self._is_users(module):
                key, self._thread.applied = id(made), (module, weakref.ref(scope))
                self._origins[key] = weakref.ref(made, lambda _: self._origins.pop(key)), module
            return made

        undo.enter_context(replaced(nn.Module, "_call_wrapped_method", _call_wrapped_method))
        undo.enter_context(replaced(nn.Module, "clone", clone_and_note))

    def watch(self, module: Any, name: str | None) -> None:
        self.calls.models.add(Outline(), name, module)

    def locate(self, module: Any, outer: Open) -> str | None:
        if not isinstance(outer.reading.parts, tuple):
            return None
        variables, base = outer.reading.parts
        path = module.scope.path
        # A lifted transformation gives its module a new root, with other arrays in it.
        if module.scope.root._variables is not variables or path[: len(base)] != base:
            return None
        return join(*path[len(base) :])

    def read(self, module: Any, arguments: dict[str, Any]) -> Reading | None:
        scope, top = module.scope, _top(module)
        parts, path = (scope.root._variables, scope.path), join(*scope.path)
        reading = Reading(*_weights(scope), parts, hint=path)
        lifted = id(top) not in self._origins and self._model_of(top) is None
        if lifted and any(isinstance(o.module, nn.Module) for o in self.calls.open):
            return reading
        if (model := self._model_of(self._origin(top))) is not None:
            if path and not model.outline.weights:
                model.outline = _weights(scope.root)[0]
            elif not path:
                model.outline = reading.outline
            return reading._replace(known=(model, path))
        return reading if self.calls.models.automatic else None

    def buffers(self, module: Any, reading: Reading) -> dict[str, Any]:
        if not reading.outline.stateful:
            return {}
        outline, values = _weights(module.scope)
        return {w.name: v for w, v in zip(outline.weights, values, strict=True) if w.buffer}

    def describable(self, module: Any) -> object:
        origin = self._origin(module) if module.scope is not None else module
        return origin if origin.scope is None else origin.clone(_deep_clone=True)

    def _origin(self, top: Any) -> Any:
        """Return the user's own object for an outermost bound module."""
        if id(top) in self._origins:
            return self._origins[id(top)][1]
        applied = self._being_applied()
        return applied if self._model_of(top) is None and isinstance(applied, type(top)) else top

    def _is_users(self, module: Any) -> bool:
        """Whether a module that is being bound is the user's own. A lifted class, as `nn.jit`
        makes, binds a new module of its base class each time that it is called."""
        if self._model_of(module) is not None:
            return True
        lifted = type(module) in type(self._being_applied()).__mro__[1:]
        return module.scope is None and not lifted and not self.calls.open

    def _being_applied(self) -> Any:
        module, scope = self._thread.applied[0], self._thread.applied[1]()
        return None if scope is None or scope.invalid else module

    def _model_of(self, module: Any) -> Model | None:
        return next((model for model in self.calls.models.all if model.root is module), None)


def _top(module: Any) -> Any:
    while isinstance(module.parent, nn.Module):
        module = module.parent
    return module


def _weights(scope: Any) -> tuple[Outline, list[Any]]:
    """Read the variables in and below a scope. Each level of their dicts is a module."""
    outline, values = Outline({"": None}), []
    names: set[str] = set()

    def visit(collection: str, path: str, held: Mapping[str, Any]) -> None:
        for key, item in sorted(held.items()):
            if isinstance(item, Mapping):
                outline.types[join(path, key)] = None
                visit(collection, join(path, key), item)
                continue
            for name, leaf in named_leaves(join(path, key), _unbox(item)):
                if is_numeric(leaf):
                    name = f"{name}.{collection}" if name in names else name
                    names.add(name)
                    trainable = collection == "params" and is_inexact(leaf)
                    outline.weights.append(Weight(name, path, leaf.shape, not trainable))
                    values.append(leaf)

    for collection in sorted(scope.root._variables, key=lambda name: (name != "params", name)):
        if collection not in _NOT_WEIGHTS:
            visit(collection, "", scope._collection(collection))
    return outline, values


LIBRARY = Linen
