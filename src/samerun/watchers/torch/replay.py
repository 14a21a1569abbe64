"""Overwriting each module boundary with the reference's tensor, once it has been measured.

In a coarse dtype each outermost call also runs once beforehand as a trial, with the reference's
tensors rounded another way. How far a site moves between the two shows its own rounding.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samerun.adapters.nests import is_data, is_distributed, leaves, map_leaves
from samerun.adapters.randomness import GlobalRandomness
from samerun.adapters.torch.arrays import dtype_name, from_numpy
from samerun.adapters.torch.modules import argument_names, join
from samerun.core.precision import coarser, mantissa_bits
from samerun.core.protocols import ReplaySource, Sink
from samerun.watchers.torch.calls import Call, CallStream, Listener
from samerun.watchers.torch.gradients import Gradients
from samerun.watchers.torch.modules import ModuleRecorder
from samerun.watchers.torch.watched import WatchedModels

_MARKS = "samerun_inputs"


@dataclass
class _Mark:
    """Says that a tensor is, unchanged, this input of this call."""

    call: Call
    name: str
    passed_through: bool = False


def _marks(tensor: torch.Tensor) -> list[_Mark]:
    """Marks lie on a tensor's node, so an operation in place removes them."""
    node: Any = tensor.grad_fn
    return [] if node is None else list(node.metadata.get(_MARKS, ()))


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, forward: Any, backward: Any) -> Any:
        context.backward = backward
        context.set_materialize_grads(False)
        return forward(own)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return None if gradient is None else context.backward(gradient), None, None


class ReplayListener(Listener):
    """Overwrites inputs, outputs and their gradients. Never weights."""

    def __init__(
        self, sink: Sink, source: ReplaySource, stream: CallStream, recorder: ModuleRecorder,
        gradients: Gradients, models: WatchedModels,
    ) -> None:  # fmt: skip
        self._sink, self._source, self._stream, self._recorder = sink, source, stream, recorder
        self._gradients, self._models = gradients, models
        self._dither = 0.0
        self._noise = torch.Generator()

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if call.outermost and not call.recomputed:
            self._try_out(call, proceed, (args, kwargs))
        return self._on_replayed_inputs(call, proceed, args, kwargs)

    def _on_replayed_inputs(self, call: Call, proceed: Any, args: Any, kwargs: Any) -> Any:
        def replayed(name: str, value: Any) -> Any:
            return self._replayed(call, "input", join(call.member.path, f"input.{name}"), value)

        names = argument_names(call.module, len(args))
        return proceed(
            *map(replayed, names, args), **{k: replayed(k, v) for k, v in kwargs.items()}
        )

    def returned(self, call: Call, result: Any) -> Any:
        if not call.builds_graph:
            return result
        prefix = join(call.member.path, "output")
        names = [
            name for name, leaf in leaves(prefix, result) if getattr(leaf, "requires_grad", False)
        ]
        # Logits that feed the same module's loss get no gradient from outside it.
        for name in names if len(names) > 1 else ():
            self._sink.unobserved(call.model.name, name, "inner_gradient")
        return self._replayed(call, "output", prefix, result)

    def _replayed(self, call: Call, kind: str, prefix: str, value: Any) -> Any:
        """Return a nest with the reference's tensors, in containers of the same types."""
        replacements: dict[int, deque[torch.Tensor]] = {}
        for name, leaf in leaves(prefix, value):
            if type(leaf) in (torch.Tensor, nn.Parameter) and leaf.layout == torch.strided:
                replacements.setdefault(id(leaf), deque()).append(
                    self._overwritten(call, kind, name, leaf)
                )
            elif getattr(leaf, "requires_grad", False):  # such as a DTensor
                self._sink.unobserved(call.model.name, name, "inner_gradient")
        if not replacements:
            return value
        return map_leaves(
            lambda leaf: replacements[id(leaf)].popleft() if replacements.get(id(leaf)) else leaf,
            value,
        )

    def _overwritten(self, call: Call, kind: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        backward_kind = "gradient" if kind == "output" else "input_gradient"
        receive = self._recorder.receiver(call, backward_kind, name)
        marks = _marks(tensor)
        mark = _Mark(call, name)
        # For a module that returns its input, the reference holds that tensor's whole gradient,
        # with the shares of its other users. Passing that back would count them twice.
        for own in (m for m in marks if kind == "output" and m.call is call):
            own.passed_through = mark.passed_through = True
            for entry in (own.name, name):
                self._sink.unobserved(call.model.name, entry, "inner_gradient")

        def backward(gradient: torch.Tensor) -> torch.Tensor:
            if self._gradients.closed or mark.passed_through:
                return gradient
            receive(gradient)
            return self._reference(call, backward_kind, name, gradient)

        replaced: torch.Tensor = _Overwrite.apply(
            tensor, lambda own: self._reference(call, kind, name, own), backward
        )
        node: Any = replaced.grad_fn
        if node is not None:
            node.metadata[_MARKS] = [*marks, mark] if kind == "input" else marks
        return replaced

    def _reference(self, call: Call, kind: str, name: str, own: torch.Tensor) -> torch.Tensor:
        """Return the reference's tensor in the dtype and layout of `own` or, failing that, a
        copy."""
        array = self._source.tensor(kind, call.model.name, name, call.number)
        source = None if array is None else from_numpy(array, "cpu")
        if (
            source is None
            or source.shape != own.shape
            or source.is_floating_point() != own.is_floating_point()
        ):
            return own.clone()
        if source.is_floating_point() and (self._dither or source.dtype != own.dtype):
            source = source if source.dtype == torch.float64 else source.float()
            finite = source.isfinite()
            if self._dither:
                source = source * torch.empty_like(source).uniform_(
                    1 - self._dither, 1 + self._dither, generator=self._noise
                )
            largest = min(torch.finfo(own.dtype).max, torch.finfo(source.dtype).max)
            source = torch.where(
                finite, source.clamp(-largest, largest), source
            )  # masks stay finite
        return torch.empty_like(own).copy_(source)

    def _try_out(self, call: Call, proceed: Any, given: tuple[Any, Any]) -> None:
        module = call.module
        devices = [d for d in ("cuda", "cpu") if torch.is_autocast_enabled(d)]
        precision = dtype_name(torch.get_autocast_dtype(devices[0])) if devices else None
        for parameter in module.parameters():
            precision = coarser(precision, dtype_name(parameter.dtype))
        bits = mantissa_bits(precision) or 52
        # A cache object would be filled twice.
        if bits >= 23 or not all(is_data(leaf) for _, leaf in leaves("", given)):
            return
        if any(w.sharded or is_distributed(tensor) for w, tensor in call.model.tensors()):
            return  # it would repeat the model's collectives
        randomness, fed = GlobalRandomness(), self._recorder.thread.precision
        states = randomness.state_dict()
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        progress = [(m, copy.copy(m.calls), set(m.recorded)) for m in self._models.models()]
        self._dither = 0.5 ** (bits + 1)
        try:
            with self._source.trial():
                self._trial(call, proceed, map_leaves(_detached, given))
        finally:
            self._dither, self._recorder.thread.precision = 0.0, fed
            randomness.load_state_dict(states)
            for buffer, before in buffers:
                buffer.data.copy_(before)
            for model, calls, recorded in progress:
                model.calls, model.recorded = calls, recorded

    def _trial(self, call: Call, proceed: Any, given: tuple[Any, Any]) -> None:
        result = self._stream.finish(call, self._on_replayed_inputs(call, proceed, *given))
        ends = [t for _, t in leaves("", result) if getattr(t, "requires_grad", False)]
        weights = {w.key: t for w, t in call.model.tensors() if t.requires_grad}
        inputs = [t for _, t in leaves("", given) if getattr(t, "requires_grad", False)]
        if ends and (weights or inputs):
            # Reentrant checkpoints refuse this, and their gradients keep the default limits.
            with suppress(RuntimeError):
                seeds = [torch.zeros_like(end) for end in ends]
                found = torch.autograd.grad(
                    ends, [*weights.values(), *inputs], seeds, allow_unused=True
                )
                for key, gradient in zip(weights, found, strict=False):
                    self._sink.add("parameter_gradient", call.site, key, gradient)


def _detached(leaf: Any) -> Any:
    return (
        leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf
    )
