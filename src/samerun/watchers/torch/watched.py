"""Which models are watched, and under which names."""

import threading

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import unwrap
from samerun.core.errors import UsageError
from samerun.watchers.torch.model import Model


class WatchedModels:
    """The watched models. With `automatic`, an unknown outermost module joins them."""

    def __init__(self) -> None:
        self.automatic = False
        self._models: list[Model] = []
        self._numbered = 0
        self._model_of = WeakIdKeyDictionary()

    def models(self) -> list[Model]:
        """Return the watched models. Those that are gone are returned one last time."""
        models = self._models
        self._models = [model for model in models if model.root() is not None]
        return models

    def watch(self, module: nn.Module, name: str | None = None) -> Model:
        """Watch `module` as a root. Watching it again changes nothing but a given name."""
        root = unwrap(module)
        known: Model | None = self._model_of.get(root)
        known = known if known is not None and known.root() is root else None
        others = {m.name for m in self._models if m is not known and m.root() is not None}
        if name in others:
            raise UsageError(f"another watched model is already named {name!r}")
        if known is not None:
            known.name = name or known.name
            return known
        if name is None and not _has_parameters(root):
            name = type(root).__name__
        while name is None:
            numbered = f"model_{self._numbered}" if self._numbered else "model"
            self._numbered += 1
            name = None if numbered in others else numbered
        model = self._model_of[root] = Model(name, root)
        self._models.append(model)
        self._register(model)
        return model

    def refresh(self, model: Model) -> None:
        """Take in changes to the model's tree."""
        model.index()
        self._register(model)

    def owner(self, module: nn.Module) -> Model | None:
        """Return the watched model that holds `module`."""
        model: Model | None = self._model_of.get(module)
        return model if model and model.root() is not None and model.member(module) else None

    def find(self, module: nn.Module, calling: Model | None, outermost: bool) -> Model | None:
        """Return the model that a call of `module` belongs to, when made from `calling`."""
        if calling is not None and calling.member(module):
            return calling
        if (model := self.owner(module)) is not None:
            return model
        if not self.automatic or compat.is_made_by_torch(module):
            return None
        # A prefetching thread's transforms would land in whichever step happens to be open.
        outermost = outermost and threading.current_thread() is threading.main_thread()
        return self.watch(module) if outermost or _has_parameters(module) else None

    def alive(self) -> list[Model]:
        """Return the watched models that still exist."""
        return [model for model in self._models if model.root() is not None]

    def _register(self, model: Model) -> None:
        for member in model.members.values():
            if (module := member.module()) is not None:
                owner = self._model_of.get(module)
                if owner is None or owner.root() is None:
                    self._model_of[module] = model


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
