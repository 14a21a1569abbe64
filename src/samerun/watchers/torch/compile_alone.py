"""The listener that compiles some modules one by one and nothing else, to find the smallest that a
compiler gets wrong. Each is compiled with the options that the program gave."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samerun.core.operation import SCRIPT
from samerun.watchers.torch.calls import Call, Listener
from samerun.watchers.torch.patching import replaced


class CompileAlone(Listener):
    """Compiles each module that `parent` calls. That is a model's name and a path, or `SCRIPT`.
    It must come before the listeners that record."""

    def __init__(self, parent: str, undo: ExitStack) -> None:
        self._parent, self._compile = parent, torch.compile
        self._latest: dict[str, Any] = {}
        self._options, self._compiled = WeakIdKeyDictionary(), dict[nn.Module, Any]()

        @wraps(self._compile)
        def compile(model: Any = None, **options: Any) -> Any:
            if model is None:
                return lambda model: compile(model, **options)
            self._latest, owner = options, getattr(model, "__self__", model)
            for module in owner.modules() if isinstance(owner, nn.Module) else ():
                self._options[module] = options
            return self._compile(model, **options)

        undo.enter_context(replaced(torch, "compile", compile))

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        outer = call.outer
        caller = (
            SCRIPT
            if outer is None
            else ".".join(filter(None, (outer.model.name, outer.member.path)))
        )
        if caller == self._parent and not call.method:
            call.compiled = call.notes[self] = True
            call.model.compiled.add(call.member.path)

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self not in call.notes:
            return proceed(*args, **kwargs)
        if (module := call.module) not in self._compiled:
            options = self._options.get(module, self._latest)
            self._compiled[module] = self._compile(module, **options)
        with torch.compiler.set_stance("default"):
            return self._compiled[module](*args, **kwargs)
