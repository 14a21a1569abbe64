"""The listener that records each module's inputs, outputs, weights and gradients."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from samerun.adapters.nests import Gap, children, is_data, leaves
from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import dtype_name, graph_precision
from samerun.adapters.torch.modules import join
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.autocast import hidden_precision
from samerun.watchers.torch.calls import Call, Listener
from samerun.watchers.torch.gradients import Gradients, Input
from samerun.watchers.torch.model import Member, Model, Weight


@dataclass
class _Progress:
    """What the recorder keeps between a call's start and its end."""

    inputs: list[Input] = field(default_factory=list)
    first_node: int = 0
    maybe_coarse: bool = False
    """The module holds a weight of lower precision, which it may not use."""


class _Thread(threading.local):
    precision: str | None = None
    """The lowest precision so far in the outermost call."""


class ModuleRecorder(Listener):
    """Without `activation_gradients`, another listener must pass those to `receiver`."""

    def __init__(self, sink: Sink, gradients: Gradients, *, activation_gradients: bool) -> None:
        self._sink, self._gradients = sink, gradients
        self._follows_activations = activation_gradients
        self.thread = _Thread()
        self.precision: str | None = None
        """The lowest precision in any model's calls in this step."""

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        progress = call.notes[self] = _Progress()
        if call.outer is None and not call.recomputed:
            self._gradients.abandon_pass()
            self.thread.precision = None
        for argument, value in arguments:
            prefix = join(call.member.path, f"input.{argument}")
            for name, tensor in self._record(call, "input", prefix, value):
                progress.inputs.append(Input(tensor, self.receiver(call, "input_gradient", name)))
        if not call.recomputed:
            if call.outer is None or call.outer.model is not call.model:
                self._record_shared_weights(call)
            self._record_weights(call, call.member, descend=call.compiled)
        progress.first_node = compat.next_node_number()

    def exited(self, call: Call, result: object) -> None:
        if not call.recomputed:
            # Weights that the module used without calling their owner, and lazy ones.
            self._record_weights(call, call.member, descend=True)
            self._feed(call, hidden_precision(call.member.module()))
        if call.site.caller is None and not (is_data(result) or children(result)):
            # Nothing else would show what the model's own code did last.
            result = Gap(f"a {type(result).__name__} is not a tensor or a nest of them")
        outputs = list(self._record(call, "output", join(call.member.path, "output"), result, True))
        progress = call.notes[self]
        inputs, progress.inputs = progress.inputs, []
        self._gradients.follow_inputs(inputs, [t for _, t in outputs], progress.first_node)
        for name, tensor in outputs:
            if self._sink.wants(name):
                self._gradients.follow_output(tensor, self.receiver(call, "gradient", name))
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
                    if (
                        call.site.caller is None
                        if kind == "input"
                        else call.notes[self].maybe_coarse
                    ):
                        self._feed(call, graph_precision(leaf))
                self._sink.add(kind, call.site, name, leaf, self.thread.precision, call.number)
            elif self._sink.wants(name):
                self._sink.unobserved(call.model.name, name, "none" if leaf is None else "not_data")
            followed = tensor and self._follows_activations and _has_gradient(leaf)
            if followed and (unwanted or self._sink.wants(name)):
                yield name, leaf

    def _feed(self, call: Call, precision: str | None) -> None:
        if precision != self.thread.precision:
            self.thread.precision = fed = coarser(self.thread.precision, precision)
            call.model.precision = coarser(call.model.precision, fed)
            self.precision = coarser(self.precision, fed)

    def receiver(self, call: Call, kind: str, name: str) -> Callable[[torch.Tensor], None]:
        """Return a function that records the gradient of one of the call's inputs or outputs."""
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
                dtype, so_far = dtype_name(tensor.dtype), self.thread.precision
                if _surely_used(call, member, weight):
                    self._feed(call, dtype)
                elif coarser(so_far, dtype) != so_far:
                    call.notes[self].maybe_coarse = True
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
    transformed = compat.is_transformed(tensor)
    return tensor.requires_grad and torch.is_grad_enabled() and not transformed
