"""Recording the calls of watched torch modules."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from samerun.frameworks.precision import coarser
from samerun.frameworks.sink import Sink, Site
from samerun.frameworks.torch import interception
from samerun.frameworks.torch.gradients import Gradients, Input, in_backward, sequence_number
from samerun.frameworks.torch.model import Member, Model, Weight, argument_names, join, unwrap
from samerun.frameworks.torch.roster import Roster
from samerun.frameworks.torch.rounding import hidden_precision
from samerun.frameworks.torch.tensors import dtype_name, graph_precision, unnoticed
from samerun.frameworks.torch.training import noticing_loaders, schedulers_of
from samerun.frameworks.values import Gap, children, is_data, leaves


@dataclass
class Call:
    """A module call in progress."""

    model: Model
    member: Member
    site: Site
    number: int
    compiled: bool = False
    recomputed: bool = False
    """A reentrant checkpoint is repeating this call, and only now builds its graph."""
    wrapped: bool = False
    doubtful: bool = False
    """It holds a coarse weight that it may not use."""
    start: int = 0
    inputs: list[Input] = field(default_factory=list)


class Invocation(NamedTuple):
    """A module call as the program made it. `plain` makes it without being seen."""

    plain: Callable[..., Any]
    module: nn.Module
    args: Any
    kwargs: dict[str, Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.precision: str | None = None
        """The coarsest dtype so far in the outermost call."""


class Watcher:
    """Turns module calls into entries."""

    def __init__(self, sink: Sink, *, eager: bool) -> None:
        self._sink, self._eager = sink, eager
        self.roster = Roster()
        self.precision: str | None = None
        """The coarsest dtype in any model's calls in this step."""
        self._gradients = Gradients(sink)
        self._follows_activations = True
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._graphless: dict[int, deque[tuple[int, Call]]] = {}
        self._undo = ExitStack()
        if eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        self._undo.callback(register_optimizer_step_post_hook(self._optimizer_stepped).remove)
        self._undo.enter_context(noticing_loaders(partial(sink.notice, "loader")))
        self._undo.callback(self._gradients.close)
        self._undo.callback(interception.release)
        interception.intercept(self._handle)

    def end_step(self) -> None:
        """Report what the step did not see, and start the next."""
        with self._lock:
            for model in self.roster.models():
                for path, reason in model.end_step():
                    self._sink.unobserved(model.name, path, reason)
            self._gradients.end_step()
            self._graphless.clear()
            self.precision = None

    def close(self) -> None:
        """Leave torch and the models as they were found."""
        self._undo.close()

    def disown(self) -> None:
        """Stop in a forked child, where another thread may have left a lock held."""
        self._gradients.closed = True
        interception.release()

    def _optimizer_stepped(self, optimizer: object, *_: object) -> None:
        if not torch.compiler.is_compiling() and not in_backward():
            self._sink.optimizer_stepped(optimizer)
            with unnoticed():
                for scheduler in (
                    schedulers_of(optimizer) if self._sink.notice("optimizer", optimizer) else ()
                ):
                    self._sink.notice("scheduler", scheduler)

    def _handle(
        self, plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        call = None
        try:
            with self._lock, unnoticed():
                call = self._enter(module, args, kwargs)
        except Exception as error:
            self._sink.fault(error)
        if call is None:
            return plain(module, *args, **kwargs)
        self._thread.calls.append(call)
        try:
            result = self._run(call, Invocation(plain, module, args, kwargs))
        finally:
            self._thread.calls.pop()
        try:
            with self._lock, unnoticed():
                self._exit(call, result)
        except Exception as error:
            self._sink.fault(error)
        return self._returned(call, result)

    def _run(self, call: Call, asked: Invocation) -> Any:
        """Make the call, whose inputs have been recorded. A replay does more here."""
        return asked.plain(asked.module, *asked.args, **asked.kwargs)

    def _returned(self, call: Call, result: Any) -> Any:
        """Return what the caller gets for a result that has been recorded."""
        return result

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        outer = self._thread.calls[-1] if self._thread.calls else None
        inner = unwrap(module)
        compiled = self._is_opaque(module)
        # A compile wrapper stands for its module, whose own call it may have bound long before.
        if inner is not module and not (compiled or "_orig_mod" in module._modules):
            return None
        if outer and (outer.compiled or (outer.wrapped and outer.member.module() is inner)):
            return None
        if interception.is_tracing():
            return None
        call = self._recomputed(inner) if in_backward() else self._begin(inner, outer, compiled)
        if call is None:
            return None
        call.wrapped = inner is not module
        names = argument_names(inner, len(args))
        arguments = [*zip(names, args, strict=True), *sorted(kwargs.items())]
        if not call.model.ever_called:
            call.model.ever_called = True
            self._sink.first_call(call.model.name, call.model.root(), dict(arguments))
        for argument, value in arguments:
            prefix = join(call.member.path, f"input.{argument}")
            for name, tensor in self._record(call, "input", prefix, value):
                call.inputs.append(Input(tensor, self._receiver(call, "input_gradient", name)))
        if not call.recomputed:
            if outer is None or outer.model is not call.model:
                self._record_shared_weights(call)
            self._record_weights(call, call.member, descend=compiled)
        call.start = sequence_number()
        return call

    def _is_opaque(self, module: nn.Module) -> bool:
        """Whether the call runs code that can be seen only at its boundary."""
        if isinstance(module, nn.DataParallel):
            return len(module.device_ids) > 1
        if isinstance(module, torch.jit.ScriptModule):
            return True
        wrapper = "_orig_mod" in module._modules and unwrap(module) is not module
        return not self._eager and (wrapper or module._compiled_call_impl is not None)

    def _begin(self, module: nn.Module, outer: Call | None, compiled: bool) -> Call | None:
        model = self.roster.find(module, outer.model if outer else None)
        if model is None:
            if outer is not None:
                self._sink.unobserved(outer.model.name, type(module).__name__, "outside")
            return None
        if outer is None:
            self._sink.root_called()
            self._gradients.abandon_pass()
            self._thread.precision = None
        if not model.calls:
            self.roster.refresh(model)
        if (member := model.member(module)) is None:
            return None
        caller = outer.member.path if outer and outer.model is model else None
        site = Site(model.name, member.path, member.module_type, caller)
        call = Call(model, member, site, model.calls[member.path], compiled)
        model.calls[member.path] += 1
        if compiled or hasattr(module.__dict__.get("forward"), "_torchdynamo_orig_callable"):
            model.compiled.add(member.path)
        # Only the forward of an autograd Function switches off both kinds of gradient.
        if not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()) and not (
            torch.is_inference_mode_enabled()
        ):
            self._graphless.setdefault(id(module), deque()).append((sequence_number(), call))
        return call

    def _recomputed(self, module: nn.Module) -> Call | None:
        """Find the call that a reentrant checkpoint repeats: the first one after its node."""
        node: Any = torch._C._current_autograd_node()
        earlier = self._graphless.get(id(module), ()) if node and torch.is_grad_enabled() else ()
        for item in earlier:
            number, call = item
            if number > node._sequence_nr():
                self._graphless[id(module)].remove(item)
                return Call(call.model, call.member, call.site, call.number, call.compiled, True)
        return None

    def _exit(self, call: Call, result: object) -> None:
        if not call.recomputed:
            # Weights that the module used without calling their owner, and lazy ones.
            self._record_weights(call, call.member, descend=True)
            self._feed(call, hidden_precision(call.member.module()))
        if call.site.caller is None and not (is_data(result) or children(result)):
            # Nothing else would show what the model's own code did last.
            result = Gap(f"a {type(result).__name__} is not a tensor or a nest of them")
        outputs = list(self._record(call, "output", join(call.member.path, "output"), result, True))
        self._gradients.follow_inputs(call.inputs, [tensor for _, tensor in outputs], call.start)
        call.inputs = []
        for name, tensor in outputs:
            if self._sink.wants(name):
                self._gradients.follow_output(tensor, self._receiver(call, "gradient", name))
            if call.member.path in call.model.compiled and len(outputs) > 1:
                # Logits that feed the same graph's loss get no gradient at the boundary.
                self._sink.unobserved(call.model.name, name, "inner_gradient")

    def _record(
        self, call: Call, kind: str, prefix: str, value: object, unwanted: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Record a nest's leaves, and yield those that will have a gradient."""
        for name, leaf in leaves(prefix, value):
            tensor = isinstance(leaf, torch.Tensor)
            if call.recomputed:
                pass
            elif tensor or (leaf is not None and is_data(leaf)):
                if tensor:
                    self._feed(call, dtype_name(leaf.dtype))
                    if call.site.caller is None if kind == "input" else call.doubtful:
                        self._feed(call, graph_precision(leaf))
                self._sink.add(kind, call.site, name, leaf, self._thread.precision, call.number)
            elif self._sink.wants(name):
                self._sink.unobserved(call.model.name, name, "none" if leaf is None else "not_data")
            followed = tensor and self._follows_activations and _has_gradient(leaf)
            if followed and (unwanted or self._sink.wants(name)):
                yield name, leaf

    def _feed(self, call: Call, precision: str | None) -> None:
        if precision != self._thread.precision:
            self._thread.precision = fed = coarser(self._thread.precision, precision)
            call.model.precision = coarser(call.model.precision, fed)
            self.precision = coarser(self.precision, fed)

    def _receiver(self, call: Call, kind: str, name: str) -> Callable[[torch.Tensor], None]:
        site, number = call.site, call.number
        return lambda gradient: self._sink.add(kind, site, name, gradient, self.precision, number)

    def _record_shared_weights(self, call: Call) -> None:
        """Record all buffers before a forward changes them, and the weights above this module."""
        for member in call.model.members.values():
            above = not member.path or call.member.path.startswith(f"{member.path}.")
            self._record_weights(call, member, only_buffers=not above)

    def _record_weights(
        self, call: Call, member: Member, *, descend: bool = False, only_buffers: bool = False
    ) -> None:
        model = call.model
        for weight, tensor in member.tensors():
            if only_buffers and not weight.buffer:
                continue
            site = Site(model.name, weight.owner, weight.owner_type, None, weight.buffer)
            fed = model.precision if weight.buffer else model.trained.get(weight.key)
            if weight.key not in model.recorded:
                model.recorded.add(weight.key)
                self._sink.add("parameter", site, weight.key, weight.lasting(tensor), fed)
            if not only_buffers:
                self._feed(call, model.trained.get(weight.key))
                dtype, so_far = dtype_name(tensor.dtype), self._thread.precision
                if _surely_used(call, member, weight):
                    self._feed(call, dtype)
                elif coarser(so_far, dtype) != so_far:
                    call.doubtful = True
            if tensor.requires_grad and self._sink.wants(weight.key):
                receiver = partial(self._parameter_gradient, model, site, weight.key)
                self._gradients.follow_parameter(weight.lasting(tensor), receiver)
        for child in member.children if descend else ():
            if child.path not in model.calls:
                self._record_weights(call, child, descend=True)

    def _parameter_gradient(
        self, model: Model, site: Site, key: str, gradient: torch.Tensor, position: int
    ) -> None:
        model.trained[key] = coarser(model.trained.get(key), self.precision)
        for name, leaf in leaves(key, gradient):
            self._sink.add("parameter_gradient", site, name, leaf, self.precision, 0, position)


def _surely_used(call: Call, member: Member, weight: Weight) -> bool:
    """Whether the weight's dtype counts for the call without an autograd graph to show it."""
    innermost = member is call.member and not member.children
    if weight.buffer:
        return innermost and all(other.buffer for other in member.weights)
    return innermost or call.compiled


def _has_gradient(tensor: torch.Tensor) -> bool:
    transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.requires_grad and torch.is_grad_enabled() and not transformed
