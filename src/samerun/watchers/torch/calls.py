"""One stream of the calls of watched torch modules, and the listeners that hear it."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, cast

import torch
from torch import nn

from samerun.adapters.nests import is_array, leaves
from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import argument_names, join, unwrap
from samerun.core.entry import depth_of
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch import methods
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
    """A gradient checkpoint is repeating this call."""
    builds_graph: bool = True
    """False where a repeated call only refills the graph of the first."""
    method: str = ""
    """For a call that bypasses `__call__`, the method's name."""
    wrapped: bool = False
    """It was made through the wrapper that `torch.compile` returns."""
    outer: Call | None = None
    """The call in progress that made this one."""
    notes: dict[object, Any] = field(default_factory=dict)
    """Where a listener keeps what it knows of the call, with itself as the key."""

    @property
    def prefix(self) -> str:
        """What the names of the call's inputs and outputs start with."""
        path = self.member.path
        return path if self.method in ("", "forward") else join(path, self.method)

    @property
    def outermost(self) -> bool:
        """Whether the program made this call, and not another module's `__call__`."""
        return self.outer is None or bool(self.outer.method)

    @property
    def module(self) -> nn.Module:
        """The module that runs, without wrappers."""
        return cast(nn.Module, self.member.module())


class Listener:
    """Hears module calls. `entered` and `exited` only look, and their errors become gaps in the
    recording. `run` and `returned` may change what the program computes."""

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        """The module is about to run with these named arguments."""

    def skipped(self, call: Call, member: Member, arguments: Iterable[Any]) -> None:
        """A module that is too deep to be recorded is about to run, as part of this call."""

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make the call, through `proceed`."""
        return proceed(*args, **kwargs)

    def exited(self, call: Call, result: object) -> None:
        """The module has computed `result`."""

    def returned(self, call: Call, result: Any) -> Any:
        """Return what the caller gets, once every listener has seen the result."""
        return result


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.frames: list[FrameType] = []
        """Those of the methods in progress that bypass `__call__`."""


class CallStream:
    """Works out which model and module each call belongs to, and tells the listeners in order."""

    def __init__(
        self, sink: Sink, models: WatchedModels, *, eager: bool, depth: int | None
    ) -> None:
        self._sink, self._models, self._eager, self._depth = sink, models, eager, depth
        self._listeners: list[Listener] = []
        self._wrapping: list[Listener] = []
        self._thread = _Thread()
        self.lock = threading.RLock()
        self._profile = methods.hear_returns(self._method_returned)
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

    @property
    def current(self) -> Call | None:
        """The innermost call that this thread is in."""
        return self._thread.call

    def close(self) -> None:
        """Stop waiting for methods to return."""
        if sys.getprofile() is self._profile:
            sys.setprofile(None)

    def handle(self, plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make a module call that the program asked for. `plain` makes it without being seen."""
        thread = self._thread
        directly = thread.call is None or thread.call.method
        if directly and thread.frames:
            self.close()  # a profile function would slow down all the code inside the module
        try:
            call = self.quietly(self._enter, module, args, kwargs)
            if call is None:
                return plain(module, *args, **kwargs)
            proceed = partial(plain, module)
            for listener in self._wrapping if call.builds_graph else ():
                proceed = partial(_run, listener, call, proceed)
            thread.call = call
            try:
                result = proceed(*args, **kwargs)
            finally:
                thread.call = call.outer
            return self.finish(call, result)
        finally:
            if directly and thread.frames:
                sys.setprofile(self._profile)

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
        if compat.in_backward():
            call = self._recomputed(inner, compiled)
        else:
            if outer is None or outer.method:
                outer = self._enter_methods(inner)
            if outer is not None and (member := self._too_deep(inner, outer)) is not None:
                outer.model.unseen.add(member.path)
                if compiled:
                    outer.model.compiled.add(member.path)
                for listener in self._listeners:
                    listener.skipped(outer, member, (*args, *kwargs.values()))
                return None
            call = self._begin(inner, outer, compiled)
        if call is None:
            return None
        call.wrapped, call.outer = inner is not module, outer
        names = argument_names(inner, len(args))
        self._announce(call, [*zip(names, args, strict=True), *sorted(kwargs.items())])
        return call

    def _too_deep(self, module: nn.Module, outer: Call) -> Member | None:
        """Return the module's place if its call lies beyond `depth`, and within a recorded one."""
        if self._depth is None or outer.method not in ("", "forward"):
            return None
        member = outer.model.member(module)
        return member if member is not None and depth_of(member.path) > self._depth else None

    def _enter_methods(self, module: nn.Module) -> Call | None:
        """Open a call for each method that this module is called from; return the innermost."""
        thread = self._thread
        known = thread.frames[-1] if thread.frames else None
        for frame, owner in methods.enclosing_methods(module, known):
            name, outer = frame.f_code.co_name, thread.call
            if outer and outer.method == name and outer.module is owner:
                continue  # `super().forward(x)`
            if sys.getprofile() is not None:
                self._sink.not_covered(
                    f"A profiler hid the result of {type(owner).__name__}.{name}."
                )
            elif (call := self._begin(owner, outer, False, name)) is not None:
                call.outer, thread.call = outer, call
                thread.frames.append(frame)
                self._announce(call, list(methods.arguments_of(frame)))
        return thread.call

    def _method_returned(self, frame: FrameType, result: Any, raised: bool) -> None:
        thread = self._thread
        if thread.frames and frame is thread.frames[-1] and (call := thread.call) is not None:
            thread.frames.pop()
            thread.call = call.outer
            if not thread.frames:
                self.close()
            if not raised:
                self.quietly(self._exit, call, result)

    def _announce(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        if not call.model.ever_called and call.method in ("", "forward"):
            call.model.ever_called = True
            self._sink.first_call(call.model.name, call.model.root(), dict(arguments))
        if call.method:
            call.notes["tensors"] = any(is_array(leaf) for _, leaf in leaves("", arguments))
        for listener in self._listeners:
            listener.entered(call, arguments)

    def _is_opaque(self, module: nn.Module) -> bool:
        """Whether the call runs code that can be seen only at its boundary."""
        if isinstance(module, nn.DataParallel):
            return len(module.device_ids) > 1
        if isinstance(module, torch.jit.ScriptModule):
            return True
        wrapper = compat.is_compile_wrapper(module) and unwrap(module) is not module
        return not self._eager and (wrapper or compat.is_compiled_in_place(module))

    def _begin(
        self, module: nn.Module, outer: Call | None, compiled: bool, method: str = ""
    ) -> Call | None:
        outermost = outer is None or bool(outer.method)
        model = self._models.find(module, outer.model if outer else None, outermost)
        if model is None:
            if outer is not None and not outermost:
                self._sink.unobserved(outer.model.name, type(module).__name__, "outside")
            return None
        if outermost:
            self._sink.root_called()
        if not (model.calls or model.methods):
            self._models.refresh(model)
        if (member := model.member(module)) is None:
            return None
        caller = outer.member.path if outer and outer.model is model else None
        # A method that takes no tensor gets its data elsewhere, as `fit(loader)` does.
        if outer and outer.method and (outer.member is member or not outer.notes.get("tensors")):
            caller = None
        site = Site(model.name, member.path, member.module_type, caller)
        if method or (outer and outer.method):
            site = site.with_facts(extended=bool(method), in_method=not method)
        counts, key = model.calls, member.path
        if method not in ("", "forward"):
            counts, key = model.methods, join(member.path, method)
        call = Call(model, member, site, counts[key], compiled, method=method)
        counts[key] += 1
        if compiled or compat.has_compiled_forward(module):
            model.compiled.add(member.path)
        if compat.in_autograd_function() and not method:
            self._graphless.setdefault(id(module), deque()).append(
                (compat.next_node_number(), call)
            )
        return call

    def _recomputed(self, module: nn.Module, compiled: bool) -> Call | None:
        """Return a call that a gradient checkpoint repeats. A reentrant one builds its graph only
        now, so it continues the first call after its node."""
        if (node := compat.running_node()) is None or not torch.is_grad_enabled():
            return None
        for item in self._graphless.get(id(module), ()):
            number, call = item
            if number > compat.node_number(node):
                self._graphless[id(module)].remove(item)
                return Call(call.model, call.member, call.site, call.number, call.compiled, True)
        model = self._models.owner(module)
        if (
            model is None
            or (member := model.member(module)) is None
            or member.path not in model.calls
        ):
            return None
        site = Site(model.name, member.path, member.module_type)
        return Call(model, member, site, 0, compiled, recomputed=True, builds_graph=False)


def _run(listener: Listener, call: Call, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
    return listener.run(call, proceed, args, kwargs)
