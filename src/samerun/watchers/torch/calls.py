"""One stream of the calls of watched torch modules, and the listeners that hear it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import argument_names, unwrap
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.model import Member, Model
from samerun.watchers.torch.watched import WatchedModels


@dataclass(eq=False)
class Call:
    """A module call in progress. `number` counts that module's calls in the step."""

    model: Model
    member: Member
    site: Site
    number: int
    compiled: bool = False
    recomputed: bool = False
    """A reentrant checkpoint is repeating this call, and only now builds its graph."""
    wrapped: bool = False
    """It was made through the wrapper that `torch.compile` returns."""
    outer: Call | None = None
    """The call in progress that made this one."""
    notes: dict[object, Any] = field(default_factory=dict)
    """Where a listener keeps what it knows of the call, with itself as the key."""

    @property
    def module(self) -> nn.Module:
        """The module that runs, without wrappers."""
        return cast(nn.Module, self.member.module())


class Listener:
    """Hears module calls. `entered` and `exited` only look, and their errors become gaps in the
    recording. `run` and `returned` may change what the program computes."""

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        """The module is about to run with these named arguments."""

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make the call, through `proceed`."""
        return proceed(*args, **kwargs)

    def exited(self, call: Call, result: object) -> None:
        """The module has computed `result`."""

    def returned(self, call: Call, result: Any) -> Any:
        """Return what the caller gets, once every listener has seen the result."""
        return result


class _Thread(threading.local):
    call: Call | None = None


class CallStream:
    """Works out which model and module each call belongs to, and tells the listeners in order."""

    def __init__(self, sink: Sink, models: WatchedModels, *, eager: bool) -> None:
        self._sink, self._models, self._eager = sink, models, eager
        self._listeners: list[Listener] = []
        self._wrapping: list[Listener] = []
        self._thread = _Thread()
        self.lock = threading.RLock()
        self._graphless: dict[int, deque[tuple[int, Call]]] = {}

    def add(self, listener: Listener) -> None:
        """Let `listener` hear every call from now on."""
        self._listeners.append(listener)
        if type(listener).run is not Listener.run:  # a frame less for each level of a deep model
            self._wrapping.append(listener)

    def end_step(self) -> None:
        """Report the modules that the step did not see."""
        for model in self._models.models():
            for path, reason in model.end_step():
                self._sink.unobserved(model.name, path, reason)
        self._graphless.clear()

    def handle(self, plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make a module call that the program asked for. `plain` makes it without being seen."""
        call = self.quietly(self._enter, module, args, kwargs)
        if call is None:
            return plain(module, *args, **kwargs)
        proceed = partial(plain, module)
        for listener in self._wrapping:
            proceed = partial(_run, listener, call, proceed)
        self._thread.call = call
        try:
            result = proceed(*args, **kwargs)
        finally:
            self._thread.call = call.outer
        return self.finish(call, result)

    def finish(self, call: Call, result: Any) -> Any:
        """Tell the listeners a call's result, and return what its caller gets."""
        self.quietly(self._exit, call, result)
        for listener in self._listeners:
            result = listener.returned(call, result)
        return result

    def quietly(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Do some of samerun's own work. The user's program sees neither it nor its errors."""
        try:
            with self.lock, compat.unnoticed():
                return action(*arguments)
        except Exception as error:
            self._sink.fault(error)
            return None

    def _exit(self, call: Call, result: object) -> None:
        for listener in self._listeners:
            listener.exited(call, result)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        outer, inner, compiled = self._thread.call, unwrap(module), self._is_opaque(module)
        # A compile wrapper stands for its module, whose own call it may have bound long before.
        if inner is not module and not (compiled or compat.is_compile_wrapper(module)):
            return None
        if outer and (outer.compiled or (outer.wrapped and outer.member.module() is inner)):
            return None
        if compat.is_tracing():
            return None
        backward = compat.in_backward()
        call = self._recomputed(inner) if backward else self._begin(inner, outer, compiled)
        if call is None:
            return None
        call.wrapped, call.outer = inner is not module, outer
        names = argument_names(inner, len(args))
        arguments = [*zip(names, args, strict=True), *sorted(kwargs.items())]
        if not call.model.ever_called:
            call.model.ever_called = True
            self._sink.first_call(call.model.name, call.model.root(), dict(arguments))
        for listener in self._listeners:
            listener.entered(call, arguments)
        return call

    def _is_opaque(self, module: nn.Module) -> bool:
        """Whether the call runs code that can be seen only at its boundary."""
        if isinstance(module, nn.DataParallel):
            return len(module.device_ids) > 1
        if isinstance(module, torch.jit.ScriptModule):
            return True
        wrapper = compat.is_compile_wrapper(module) and unwrap(module) is not module
        return not self._eager and (wrapper or compat.is_compiled_in_place(module))

    def _begin(self, module: nn.Module, outer: Call | None, compiled: bool) -> Call | None:
        model = self._models.find(module, outer.model if outer else None)
        if model is None:
            if outer is not None:
                self._sink.unobserved(outer.model.name, type(module).__name__, "outside")
            return None
        if outer is None:
            self._sink.root_called()
        if not model.calls:
            self._models.refresh(model)
        if (member := model.member(module)) is None:
            return None
        caller = outer.member.path if outer and outer.model is model else None
        site = Site(model.name, member.path, member.module_type, caller)
        call = Call(model, member, site, model.calls[member.path], compiled)
        model.calls[member.path] += 1
        if compiled or compat.has_compiled_forward(module):
            model.compiled.add(member.path)
        if compat.in_autograd_function():
            self._graphless.setdefault(id(module), deque()).append(
                (compat.next_node_number(), call)
            )
        return call

    def _recomputed(self, module: nn.Module) -> Call | None:
        """Find the call that a reentrant checkpoint repeats: the first one after its node."""
        node: Any = compat.running_node()
        earlier = self._graphless.get(id(module), ()) if node and torch.is_grad_enabled() else ()
        for item in earlier:
            number, call = item
            if number > compat.node_number(node):
                self._graphless[id(module)].remove(item)
                return Call(call.model, call.member, call.site, call.number, call.compiled, True)
        return None


def _run(listener: Listener, call: Call, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
    return listener.run(call, proceed, args, kwargs)
