"""Recording a compiled function at its boundary. Looking inside would change its code."""

import functools
import inspect
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from samerun.adapters.nests import attributes, is_array, leaves
from samerun.adapters.registry import adapter_of
from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import unwrap
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.autocast import autocast_precision
from samerun.watchers.torch.calls import CallStream
from samerun.watchers.torch.modules import ModuleRecorder
from samerun.watchers.torch.patching import replaced
from samerun.watchers.torch.watched import WatchedModels

_active: "CompiledFunctions | None" = None
"""A compiled function outlives the recording that saw it made, and reports to the current one."""


class CompiledFunctions:
    """Records what compiled functions take and return, as the models `compiled`, `compiled_1` and
    so on, and the weights of the modules that they use."""

    def __init__(
        self, sink: Sink, stream: CallStream, models: WatchedModels, recorder: ModuleRecorder
    ) -> None:
        self._sink, self._stream, self._models, self._recorder = sink, stream, models, recorder
        self._names: dict[object, str] = {}
        self._calls: Counter[str] = Counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, `torch.compile` makes functions that can be seen."""
        global _active
        with replaced(torch, "compile", _wrapping(torch.compile)):
            _active = self
            try:
                yield
            finally:
                _active = None

    def end_step(self) -> None:
        """Start the next step."""
        self._calls.clear()

    def call(self, function: Any, compiled: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call. Inside a module's call, that module's boundary already covers it."""
        current = self._stream.current
        if (current and not current.method) or compat.in_backward():
            return compiled(*args, **kwargs)
        entered = self._stream.quietly(self._enter, function, {**dict(enumerate(args)), **kwargs})
        result = compiled(*args, **kwargs)
        if entered is not None:
            self._stream.quietly(self._record, "output", *entered, result)
        return result

    def _enter(self, function: Any, arguments: dict[Any, Any]) -> tuple[Site, int] | None:
        used = (unwrap(module) for module in modules_used(function, list(arguments.values())))
        found = (self._models.find(module, None, outermost=False) for module in used)
        models = list(dict.fromkeys(filter(None, found)))
        if compat.is_tracing() or not (models or self._models.automatic):
            return None
        if not any(model.calls for model in self._models.alive()):
            self._sink.root_called()
        for model in models:
            if not model.ever_called:
                model.ever_called = True
                self._sink.first_call(model.name, model.root(), {})
            self._recorder.record_compiled(model)
        code, count = getattr(function, "__code__", function), len(self._names)
        name = self._names.setdefault(code, f"compiled_{count}" if count else "compiled")
        site = Site(name, "", getattr(function, "__name__", "function"), facts={"extended": True})
        self._record("input", site, number := self._calls[name], arguments)
        self._calls[name] += 1
        self._sink.unobserved(name, "", "compiled")
        return site, number

    def _record(self, kind: str, site: Site, number: int, value: object) -> None:
        for name, leaf in leaves(kind, value):
            if is_array(leaf):
                lowest = coarser(self._recorder.precision, autocast_precision())
                lowest = coarser(lowest, adapter_of(leaf).lowest_precision(leaf))
                self._sink.add(kind, site, name, leaf, lowest, number)


def _wrapping(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def compile(model: Any = None, *more: Any, **options: Any) -> Any:
        if model is None:
            return lambda model: compile(model, *more, **options)
        compiled = plain(model, *more, **options)
        if is_dynamo_compiling() or compiled is model or not inspect.isfunction(compiled):
            return compiled
        owner = getattr(model, "__self__", None)
        if isinstance(owner, torch.optim.Optimizer) or compat.is_module_call(model):
            return compiled

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or compat.compiler_callback() or _active is None:
                return compiled(*args, **kwargs)
            return _active.call(model, compiled, args, kwargs)

        compat.never_compile(call)
        return call

    return compile


def modules_used(function: Any, arguments: list[Any]) -> Iterator[nn.Module]:
    """Yield the modules that a function is given, or names, directly or through its helpers."""
    pending: list[tuple[Any, int]] = [(value, 0) for value in (*arguments, function)]
    for value, depth in pending:
        if issubclass(type(value), nn.Module):
            yield value
        elif depth < 3 and len(pending) < 1000:
            pending += [(item, depth + 1) for item in _reached(value)]


def _reached(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.MethodType:
        held = dict(attributes(value.__self__))
        names = getattr(value.__func__, "__code__", _reached.__code__).co_names
        return [value.__self__, value.__func__, *(held.get(name) for name in names)]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is types.FunctionType and not str(value.__module__).startswith("torch."):
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                found.append(cell.cell_contents)
        return found
    return list(value[:64]) if kind in (list, tuple) else []
