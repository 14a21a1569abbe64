"""Recording the inputs, outputs and weights of Keras 3 layers, on any back end."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from samerun.adapters.nests import is_data, leaves, when_known
from samerun.adapters.objects import dtype_name
from samerun.adapters.registry import ancestry
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site, Watcher, WatchOptions
from samerun.watchers._shared import (
    guarded,
    join,
    list_ignored_options,
    model_name,
    refuse_replay,
    replaced,
)

_FUNCTIONS = ("train_function", "test_function", "predict_function")


class _Place(NamedTuple):
    layer: Any
    model: str
    path: str


class _Calls(threading.local):
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.precision: str | None = None
        self.seen: set[int] = set()
        """The layers whose weights the outermost call has come by."""


class KerasWatcher(Watcher):
    """Wraps `Layer.__call__` until it is closed."""

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        refuse_replay(options)
        super().__init__(sink, options)
        self._keras = sys.modules["keras"]
        self._places: dict[int, _Place] = {}
        self._recorded: set[tuple[str | None, str]] = set()
        self._entered: set[int] = set()
        self._ran: set[str | None] = set()
        """The models that have run in this step."""
        self._calls = _Calls()
        self.models: dict[str, Any] = {}
        self.called: set[str] = set()
        self._undo = ExitStack()
        self._plain = plain = self._keras.layers.Layer.__call__

        @functools.wraps(plain)
        def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._handle(layer, args, kwargs)

        # TensorFlow's autograph must not rewrite this file's code, only the user's.
        __call__.autograph_info__ = None  # type: ignore[attr-defined]
        self._undo.enter_context(replaced(self._keras.layers.Layer, "__call__", __call__))
        if self._keras.backend.backend() == "jax":
            from samerun.adapters.jax.support import reporting_changed_bits

            self._undo.enter_context(reporting_changed_bits(sink.not_covered))

    @staticmethod
    def recognises(model: object) -> bool:
        return "keras.Layer" in ancestry(type(model))

    def watch(self, model: Any, name: str | None) -> None:
        known = next((n for n, other in self.models.items() if other is model), None)
        name = (
            model_name(self.sink, name, self.models.keys() - {known})
            if name or not known
            else known
        )
        self.models[name := known or name] = model
        self._index(model, name, "")
        backend = self._keras.backend.backend()
        if backend != "torch":
            list_ignored_options(self.sink, self.options, name)
        if backend == "jax":
            sys.modules[
                "jax"
            ].clear_caches()  # a function that has been traced would stay unwatched
        elif backend == "tensorflow" and any(getattr(model, made, None) for made in _FUNCTIONS):
            self.sink.not_covered(
                f"Keras had traced fit, evaluate or predict of {name} before it was watched. Calls "
                "that reuse that trace are not recorded; compile the model again after watch."
            )

    def never_called(self) -> dict[str, object]:
        return {name: None for name in self.models if name not in self.called}

    def end_step(self) -> None:
        """List the layers that never pass `__call__`, and start the next step."""
        for key, place in list(self._places.items()):
            if place.model in self._ran and place.path and key not in self._entered:
                self.sink.unobserved(place.model, place.path, "not_called")
        self._recorded.clear()
        self._ran.clear()

    def close(self) -> None:
        """Leave Keras as it was found."""
        self._undo.close()
        self._places.clear()

    def _index(self, layer: Any, model: str, path: str) -> None:
        """Name a layer by its attribute, else its own name, else its place. Names that Keras
        makes up count the layers of the whole process, so they would not pair."""
        self._places.setdefault(id(layer), _Place(layer, model, path))
        attributes = {}
        # On the torch back end, a layer that is an attribute is kept among torch's submodules.
        for name, held in {**vars(layer).get("_modules", {}), **vars(layer)}.items():
            for key, item in enumerate(held) if isinstance(held, list) else [(None, held)]:
                if name[0] != "_":
                    attributes[id(item)] = name if key is None else f"{name}.{key}"
        children, names = _children(layer), []
        for number, child in enumerate(children):
            made_up = re.sub(r"_\d+$|_", "", child.name) == type(child).__name__.lower()
            names.append(attributes.get(id(child)) or (str(number) if made_up else child.name))
        for child, name in zip(children, _unique(names), strict=True):
            self._index(child, model, join(path, name))

    def _handle(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watched = id(layer) in self._places
        site = guarded(self.sink, self._enter)(layer, args, kwargs) if watched else None
        if site is None:
            return self._plain(layer, *args, **kwargs)
        self._calls.sites.append(site)
        try:
            result = self._plain(layer, *args, **kwargs)
        finally:
            self._calls.sites.pop()
        guarded(self.sink, self._exit)(layer, site, result)
        return result

    def _enter(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Site | None:
        names = [*inspect.signature(layer.call).parameters, *map(str, range(len(args)))]
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        symbolic = any(
            isinstance(leaf, self._keras.KerasTensor) for _, leaf in leaves("", arguments)
        )
        # Building runs a layer on made-up tensors.
        if symbolic or self._keras.src.backend.common.symbolic_scope.in_symbolic_scope():
            return None
        _, model, path = self._places[id(layer)]
        outer = self._calls.sites[-1] if self._calls.sites else None
        if outer is None:
            self._calls.precision, self._calls.seen = None, set()
            self._index(self.models[model], model, "")
        if model not in self.called:
            self.called.add(model)
            self.sink.first_call(model, self.models[model], arguments)
        self._entered.add(id(layer))
        self._calls.seen.add(id(layer))
        site = Site(
            model,
            path,
            type(layer).__name__,
            outer.module if outer and outer.model == model else None,
        )
        for argument, value in arguments.items():
            # Keras passes this down by itself, and dropout's output shows what it did.
            if argument != "training":
                self._record("input", site, f"input.{argument}", value)
        self._weights(layer)
        return site

    def _exit(self, layer: Any, site: Site, result: Any) -> None:
        self._weights(layer)  # those that the call has just built
        self._index(*self._places[id(layer)])
        self._unseen_weights(layer)
        self._calls.precision = coarser(self._calls.precision, layer.compute_dtype)
        self._record("output", site, "output", result)

    def _record(self, kind: str, site: Site, prefix: str, value: Any) -> None:
        for name, leaf in leaves(join(site.module or "", prefix), value):
            if leaf is None or not is_data(leaf):
                self.sink.unobserved(site.model or "", name, "none" if leaf is None else "not_data")
            elif self.sink.wants(name):
                if hasattr(leaf, "dtype"):
                    self._calls.precision = coarser(self._calls.precision, dtype_name(leaf))
                when_known(
                    leaf, functools.partial(self._add, kind, site, name, self._calls.precision)
                )

    def _add(self, kind: str, site: Site, name: str, precision: str | None, value: Any) -> None:
        self._ran.add(site.model)
        self.sink.add(kind, site, name, value, precision)

    def _unseen_weights(self, layer: Any) -> None:
        """Record the weights of the layers that a wrapper, or a fused RNN, has used uncalled."""
        for child in _children(layer):
            if id(child) not in self._calls.seen:
                self._calls.seen.add(id(child))
                self._weights(child, called=False)
                self._unseen_weights(child)

    def _weights(self, layer: Any, *, called: bool = True) -> None:
        _, model, path = self._places[id(layer)]
        variables = (*layer._trainable_variables, *layer._non_trainable_variables)
        # Keras numbers unnamed variables through the whole process, as it does layers.
        stems = [re.sub(r"^(keras_)?variable_\d+$", "variable", v.name) for v in variables]
        for variable, stem, own in zip(variables, stems, _unique(stems), strict=True):
            facts = {"extended": True} if not called or own != stem else None
            site = Site(model, path, type(layer).__name__, None, not variable.trainable, facts)
            if self.sink.wants(name := join(path, own)):
                when_known(variable.value, functools.partial(self._weight, site, name))

    def _weight(self, site: Site, name: str, value: Any) -> None:
        if (site.model, name) not in self._recorded:
            self._recorded.add((site.model, name))
            self.sink.add("parameter", site, name, value)


def _children(layer: Any) -> list[Any]:
    return [c for c in layer._flatten_layers(False, False) if type(c).__name__ != "InputLayer"]


def _unique(names: Iterable[str]) -> Iterator[str]:
    """Yield the names, with a number behind each that has come before."""
    names = list(names)
    given: set[str] = set()
    for name in names:
        numbered = (f"{name}_{number}" for number in range(1, 2 * len(names)))
        if name in given:
            name = next(other for other in numbered if other not in given and other not in names)
        given.add(name)
        yield name


WATCHER = KerasWatcher
