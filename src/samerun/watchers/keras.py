"""Recording the inputs, outputs and weights of Keras 3 layers, on any back end."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from samerun.adapters.nests import is_data, leaves, when_known
from samerun.adapters.objects import dtype_name
from samerun.adapters.registry import ancestry
from samerun.core.errors import UsageError
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site, Watcher, WatchOptions


class _Calls(threading.local):
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.precision: str | None = None


class KerasWatcher(Watcher):
    """Wraps `Layer.__call__` until it is closed."""

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        if options.replay is not None:
            raise UsageError("a replay overwrites the boundaries of torch models only")
        super().__init__(sink, options)
        self._keras = sys.modules["keras"]
        self._places: dict[int, tuple[Any, str, str]] = {}
        self._recorded: set[tuple[str | None, str]] = set()
        self._calls = _Calls()
        self.models: dict[str, Any] = {}
        self.called: set[str] = set()
        self._plain = plain = self._keras.layers.Layer.__call__

        @functools.wraps(plain)
        def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._handle(layer, args, kwargs)

        # TensorFlow's autograph must not rewrite this file's code, only the user's.
        __call__.autograph_info__ = None  # type: ignore[attr-defined]
        self._keras.layers.Layer.__call__ = __call__

    @staticmethod
    def recognises(model: object) -> bool:
        return "keras.Layer" in ancestry(type(model))

    def watch(self, model: Any, name: str | None) -> None:
        known = next((n for n, other in self.models.items() if other is model), None)
        if name in self.models and name != known:
            raise UsageError(f"another watched model is already named {name!r}")
        name = known or name or (f"model_{len(self.models)}" if self.models else "model")
        self.models[name] = model
        self._index(model, name, "")

    def never_called(self) -> dict[str, object]:
        return {name: None for name in self.models if name not in self.called}

    def end_step(self) -> None:
        """Start the next step."""
        self._recorded.clear()

    def close(self) -> None:
        """Leave Keras as it was found."""
        self._keras.layers.Layer.__call__ = self._plain
        self._places.clear()

    def _index(self, layer: Any, model: str, path: str) -> None:
        """Name a layer by its attribute, else its own name, else its place. Names that Keras
        makes up count the layers of the whole process, so they would not pair."""
        self._places.setdefault(id(layer), (layer, model, path))
        attributes = {}
        for name, held in vars(layer).items():
            for key, item in enumerate(held) if isinstance(held, list) else [(None, held)]:
                if name[0] != "_":
                    attributes[id(item)] = name if key is None else f"{name}.{key}"
        children = [
            c for c in layer._flatten_layers(False, False) if type(c).__name__ != "InputLayer"
        ]
        for number, child in enumerate(children):
            made_up = re.sub(r"_\d+$|_", "", child.name) == type(child).__name__.lower()
            name = attributes.get(id(child)) or (str(number) if made_up else child.name)
            self._index(child, model, f"{path}.{name}" if path else name)

    def _handle(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        site = (
            self._attempt(self._enter, layer, args, kwargs) if id(layer) in self._places else None
        )
        if site is None:
            return self._plain(layer, *args, **kwargs)
        self._calls.sites.append(site)
        try:
            result = self._plain(layer, *args, **kwargs)
        finally:
            self._calls.sites.pop()
        self._attempt(self._exit, layer, site, result)
        return result

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self.sink.fault(error)
            return None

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
            self._calls.precision = None
            self._index(self.models[model], model, "")
        if model not in self.called:
            self.called.add(model)
            self.sink.first_call(model, self.models[model], arguments)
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
        self._weights(layer, site)
        return site

    def _exit(self, layer: Any, site: Site, result: Any) -> None:
        self._weights(layer, site)  # those that the call has just built
        self._calls.precision = coarser(self._calls.precision, layer.compute_dtype)
        self._record("output", site, "output", result)

    def _record(self, kind: str, site: Site, prefix: str, value: Any) -> None:
        for name, leaf in leaves(f"{site.module}.{prefix}" if site.module else prefix, value):
            if leaf is None or not is_data(leaf):
                self.sink.unobserved(site.model or "", name, "none" if leaf is None else "not_data")
            elif self.sink.wants(name):
                if hasattr(leaf, "dtype"):
                    self._calls.precision = coarser(self._calls.precision, dtype_name(leaf))
                add = functools.partial(
                    self.sink.add, kind, site, name, precision=self._calls.precision
                )
                when_known(leaf, add)

    def _weights(self, layer: Any, site: Site) -> None:
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            name = f"{site.module}.{variable.name}" if site.module else variable.name
            own = site._replace(caller=None, buffer=not variable.trainable)
            if self.sink.wants(name):
                when_known(variable.value, functools.partial(self._weight, own, name))

    def _weight(self, site: Site, name: str, value: Any) -> None:
        if (site.model, name) not in self._recorded:
            self._recorded.add((site.model, name))
            self.sink.add("parameter", site, name, value)


WATCHER = KerasWatcher
