"""The watcher for models on JAX. It hooks into a library once one of its models may be called."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from samerun.adapters.jax.support import why_unsupported
from samerun.adapters.registry import ancestry, loaded_type
from samerun.core.errors import UsageError
from samerun.core.protocols import Sink, Watcher, WatchOptions
from samerun.watchers._shared import refuse_replay

if TYPE_CHECKING:
    from samerun.watchers.jax.calls import Calls, Library

_LIBRARIES = {"linen": "flax.linen", "nnx": "flax.nnx", "equinox": "equinox"}
"""By its file in this folder: the module in which each library defines `Module`."""


def _library_of(model: object) -> str | None:
    items = () if "keras.Layer" in ancestry(type(model)) else _LIBRARIES.items()
    return next((f for f, name in items if isinstance(model, loaded_type(name, "Module"))), None)


class JaxWatcher(Watcher):
    finds_models = True

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        super().__init__(sink, options)
        self._undo = ExitStack()
        self._libraries: dict[str, Library] = {}

    @staticmethod
    def recognises(model: object) -> bool:
        return _library_of(model) is not None

    def watch(self, model: Any, name: str | None) -> None:
        refuse_replay(self.options)
        self._library(_library_of(model) or "").watch(model, name)
        sys.modules["jax"].clear_caches()  # a function that has been traced would stay unwatched

    def watch_everything(self) -> None:
        if loaded_type("flax.linen", "Module"):
            import_module("flax.nnx")  # the program may import it at any time
        for file, name in _LIBRARIES.items():
            if loaded_type(name, "Module"):
                try:
                    self._library(file).watch_everything()
                    self._calls.models.automatic = True
                except UsageError as error:
                    self.sink.not_covered(f"Models of {name} were not watched: {error}.")

    def never_called(self) -> dict[str, object]:
        models = self._calls.models.all if self._libraries else []
        return {model.name: None for model in models if model.root is not None and not model.ran}

    def finish(self) -> None:
        if self._libraries:
            self._calls.recorder.finish()

    def end_step(self) -> None:
        if self._libraries:
            self._calls.recorder.end_step()

    def close(self) -> None:
        self._undo.close()

    def disown(self) -> None:
        self._undo.close()

    @cached_property
    def _calls(self) -> Calls:
        from samerun.watchers.jax.calls import Calls

        return Calls(self.sink, self.options, self._undo)

    def _library(self, file: str) -> Library:
        if reason := why_unsupported():
            raise UsageError(reason)
        if file not in self._libraries:
            try:
                kind = import_module(f"{__package__}.{file}").LIBRARY
                self._libraries[file] = kind(self._calls, self._undo)
            except (ImportError, AttributeError) as error:
                package = _LIBRARIES[file].partition(".")[0]
                version = getattr(sys.modules[package], "__version__", "")
                raise UsageError(f"{package} {version} is not supported ({error})") from error
        self._calls.optax.install()
        return self._libraries[file]


WATCHER = JaxWatcher
