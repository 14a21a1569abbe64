"""The listener that records each module's inputs, outputs, weights and gradients."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from samerun.adapters.contents import Inside, contents
from samerun.adapters.nests import Gap, is_array, is_data, leaves
from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import dtype_name, graph_precision, since_boundary
from samerun.adapters.torch.modules import join
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.autocast import hidden_precision
from samerun.watchers.torch.calls import Call, Listener
from samerun.watchers.torch.draws import Draws
from samerun.watchers.torch.gradients import Gradients, Input
from samerun.watchers.torch.model import Member, Model, Weight


@dataclass
class _Progress:
    """What the recorder keeps between a call's start and its end."""

    inputs: list[Input] = field(default_factory=list)
    first_node: int = 0
    stateful: bool = False
    maybe_coarse: bool = False
    """The module holds a weight of lower precision, which it may not use."""
    selects: bool = False
    lowest: str | None = None
    """These two are of the modules inside it that were too deep to be recorded."""


class _Thread(threading.local):
    precision: str | None = None
    """The lowest precision so far in the outermost call."""

    def __init__(self) -> None:
        self.seen: set[object] = set()
        """The tensors that have been found inside objects during that call."""


class ModuleRecorder(Listener):
    """Without `activation_gradients`, another listener must pass those to `receiver`."""

    def __init__(
        self, sink: Sink, gradients: Gradients, draws: Draws, *, activation_gradients: bool
    ) -> None:
        self._sink, self._gradients, self._draws = sink, gradients, draws
        self._follows_activations = activation_gradients
        self.thread = _Thread()
        self.precision: str | None = None
        """The lowest precision in any model's calls in this step."""
        self._returned = WeakIdKeyDictionary()
        """The objects that an outermost call has returned in this step."""

    def end_step(self) -> None:
        """Start the next step."""
        self.precision, self._returned = None, WeakIdKeyDictionary()

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        progress = call.notes[self] = _Progress()
        if not call.builds_graph:
            return
        if call.outermost and not call.recomputed:
            self._gradients.abandon_pass()
            self.thread.precision, self.thread.seen = None, set()
        if call.method not in ("", "forward"):  # its other arguments are paths, flags and loaders
            arguments = [item for item in leaves("", dict(arguments)) if is_array(item[1])]
        progress.stateful = _keeps_tensors(call.module)
        for argument, value in arguments:
            prefix = join(call.prefix, f"input.{argument}")
            for name, tensor in self._record(call, "input", prefix, value):
                progress.inputs.append(Input(tensor, self.receiver(call, "input_gradient", name)))
        if not call.recomputed and call.method in ("", "forward"):
            if call.outermost or (call.outer and call.outer.model is not call.model):
                self._record_shared_weights(call)
            self._record_weights(call, call.member, descend=call.compiled)
        progress.first_node = compat.next_node_number()

    def skipped(self, call: Call, member: Member, arguments: Iterable[Any]) -> None:
        progress, module = call.notes[self], member.module()
        assert module is not None
        self._record_weights(call, member)
        progress.stateful |= _keeps_tensors(module)
        progress.selects |= member.selects
        used = (tensor for weight, tensor in member.tensors() if not member.children)
        dtypes = {t.dtype for t in (*arguments, *used) if isinstance(t, torch.Tensor)}
        for precision in (hidden_precision(module), *map(dtype_name, dtypes)):
            progress.lowest = coarser(progress.lowest, precision)
        self._feed(call, progress.lowest)

    def exited(self, call: Call, result: object) -> None:
        prefix, forward = join(call.prefix, "output"), call.method in ("", "forward")
        if call.recomputed:
            for name, leaf in leaves(prefix, result):
                if isinstance(leaf, torch.Tensor):
                    self._sink.add("recomputed", Site(*call.site[:3]), name, leaf)
        elif forward or result is not None:
            # Weights that the module used without calling their owner, and lazy ones.
            self._record_weights(call, call.member, descend=True)
            self._feed(call, hidden_precision(call.member.module()))
        if not call.builds_graph or (result is None and not forward):
            return
        outputs = list(self._record(call, "output", prefix, result))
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
        self, call: Call, kind: str, prefix: str, value: object
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Record a nest's leaves, and yield those that will have a gradient."""
        final = kind == "output" and call.site.caller is None and call.method in ("", "forward")
        opened = False
        for name, leaf, facts in contents(prefix, value, partial(self._inside, call, final)):
            tensor, held = isinstance(leaf, torch.Tensor), bool(facts and "holder" in facts)
            if held and tensor and kind == "input" and not call.outermost:
                # A cache is passed to every layer, with all that the layers before have put in.
                if (key := (id(leaf), leaf.shape)) in self.thread.seen:
                    continue
                self.thread.seen.add(key)
            if call.recomputed:
                pass
            elif tensor or (leaf is not None and is_data(leaf)):
                self._add(call, kind, name, leaf, facts or {})
            elif final and leaf is value and leaf is not None and not opened:
                # Nothing else would show what the model's own code did last.
                gap = Gap(f"a {type(leaf).__name__} is not a tensor or a nest of them")
                self._add(call, kind, name, gap, {})
            elif self._sink.wants(name):
                call.notes[self].stateful |= leaf is not None and kind == "input"
                self._sink.unobserved(call.model.name, name, "none" if leaf is None else "not_data")
            opened |= held
            # The gradients of an object's tensors show at the calls that made them.
            followed = tensor and not held and self._follows_activations and _has_gradient(leaf)
            if followed and (kind == "output" or self._sink.wants(name)):
                yield name, leaf

    def _inside(self, call: Call, final: bool, obj: object) -> Inside:
        """An object that is handed from call to call, such as a cache, grows with each token. It
        is read until it is first returned."""
        weak = bool(type(obj).__weakrefoffset__)
        if call.recomputed or (weak and obj in self._returned):
            return "nothing"
        if final and weak:
            self._returned[obj] = True
        return "data" if final else "arrays"

    def _add(self, call: Call, kind: str, name: str, leaf: Any, facts: dict[str, Any]) -> None:
        maker = call if kind == "output" else call.outer
        facts = {**facts, "random": self._draws.of(maker)}
        if isinstance(leaf, torch.Tensor):
            self._feed(call, dtype := dtype_name(leaf.dtype))
            if call.outermost if kind == "input" else call.notes[self].maybe_coarse:
                self._feed(call, graph_precision(leaf))
            lowest, _, facts["kinked"] = since_boundary(leaf, mark=True)
            lowest = coarser(dtype, lowest)
            if maker is not None:
                lowest = coarser(lowest, hidden_precision(maker.member.module()))
                progress = maker.notes[self]
                lowest = coarser(lowest, progress.lowest)
                facts["selects"] = progress.selects or _selects(maker.member, maker.model)
                facts["stateful"] = progress.stateful
            if lowest != dtype or self.thread.precision != dtype:
                facts["computed_in"] = lowest if leaf.is_floating_point() else None
        site = call.site.with_facts(**facts)
        self._sink.add(kind, site, name, leaf, self.thread.precision, call.number)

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

    def record_compiled(self, model: Model) -> None:
        """Record the weights of a model that a compiled function is about to use."""
        model.compiled.add("")
        root = next(iter(model.members.values()))
        site = Site(model.name, "", root.module_type)
        call = Call(
            model, root, site, 0, compiled=True, method="forward", notes={self: _Progress()}
        )
        self._record_weights(call, root, descend=True)

    def _record_weights(
        self, call: Call, member: Member, *, descend: bool = False, only_buffers: bool = False
    ) -> None:
        model = call.model
        for weight, tensor in member.tensors():
            if only_buffers and not weight.buffer:
                continue
            # Early recorders may never have come by a weight that a bypassing call uses.
            own = (
                weight.site(model).with_facts(extended=True) if call.method else weight.site(model)
            )
            fed = model.precision if weight.buffer else model.trained.get(weight.key)
            if weight.key not in model.recorded:
                model.recorded.add(weight.key)
                site = own.with_facts(trainable=tensor.requires_grad and not weight.buffer)
                self._sink.add("parameter", site, weight.key, weight.lasting(tensor), fed)
            if not only_buffers:
                self._feed(call, model.trained.get(weight.key))
                dtype, so_far = dtype_name(tensor.dtype), self.thread.precision
                if _surely_used(call, member, weight):
                    self._feed(call, dtype)
                elif coarser(so_far, dtype) != so_far:
                    call.notes[self].maybe_coarse = True
            if tensor.requires_grad and self._sink.wants(weight.key):
                receiver = partial(self._parameter_gradient, model, own, weight.key)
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


def _keeps_tensors(module: torch.nn.Module) -> bool:
    """Whether a module can carry values from one call to the next."""
    held = vars(module)
    return bool(compat.own_buffers(module)) or any(
        isinstance(item, torch.Tensor)
        for name in held.keys() - compat.MODULE_BOOKKEEPING
        for item in (held[name][:1] if type(held[name]) in (list, tuple) else (held[name],))
    )


def _selects(member: Member, model: Model) -> bool:
    """A child that is not called through `__call__` counts as its parent's own code."""
    hidden = (child for child in member.children if child.path not in model.calls)
    return member.selects or any(child.selects for child in hidden)
