"""Seeing gradients without changing the autograd graph.

Full backward hooks raise on in-place operations, and aliasing a module's inputs changes the order
in which gradients are summed, and so their bits. This file only listens: to tensors for the
gradient that reaches them, and to the nodes whose edges lead to a module's input for the share that
the module alone passes back. No listener holds a node or an activation, so graphs are freed as
usual.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from samerun.adapters.torch import compat
from samerun.adapters.torch.compat import in_backward, unnoticed
from samerun.adapters.torch.views import View
from samerun.core.protocols import Sink

Receiver = Callable[[torch.Tensor], None]
Edge = tuple[Any, int]


def _edge(tensor: torch.Tensor) -> Edge:
    return (id(tensor), -1) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class Input:
    """Where a module's input stood in the graph before the module ran."""

    def __init__(self, tensor: torch.Tensor, receiver: Receiver) -> None:
        self.receiver, self.edge, self.view = receiver, _edge(tensor), View.of(tensor)
        self.base_edge = _edge(compat.view_base(tensor)) if self.view else None
        self.device = tensor.device


@dataclass(eq=False)
class _Share:
    """The sum of what a module's nodes pass back to one input."""

    receiver: Receiver
    start: int
    device: torch.device
    expected: int = 0
    arrived: int = 0
    total: torch.Tensor | None = None


@dataclass
class _Pass:
    """What waits for the end of a backward pass."""

    shares: dict[_Share, None] = field(default_factory=dict)
    parameters: dict[int, Callable[[], None]] = field(default_factory=dict)


class Gradients:
    """Attaches listeners, and calls their receivers in backward order."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._lock = threading.RLock()
        self._pass: _Pass | None = None
        self.closed = False
        self._on_leaves: list[RemovableHandle] = []
        self._on_parameters: dict[int, RemovableHandle] = {}
        """By the parameter's id: `swap_tensors` refuses a tensor that has a weak reference."""

    def follow_output(self, tensor: torch.Tensor, receiver: Receiver) -> None:
        """Give `receiver` the gradient that reaches `tensor` as it is now."""
        view, number = View.of(tensor), compat.next_node_number()

        def direct(gradient: torch.Tensor) -> None:
            if view is None or not view.overwritten():
                self._settle(number, gradient.device)
                receiver(gradient)

        def through_base(gradient: torch.Tensor) -> None:
            if view is not None and view.overwritten():
                self._settle(number, gradient.device)
                receiver(view.select(gradient))

        self._listen(tensor, direct)
        if view is not None:
            self._listen(compat.view_base(tensor), through_base)

    def follow_inputs(
        self, inputs: Sequence[Input], outputs: Sequence[torch.Tensor], start: int
    ) -> None:
        """Give each input's receiver what the nodes made since `start` pass back to it."""
        ends = {_edge(output): output for output in outputs}
        targets: dict[Edge, list[tuple[_Share, View | None]]] = {}
        for item in inputs:
            if item.edge in ends:  # returned as it came, so the module has no node of its own
                self._listen(ends[item.edge], item.receiver)
                continue
            share = _Share(item.receiver, start, item.device)
            targets.setdefault(item.edge, []).append((share, None))
            if item.base_edge and item.view and item.view.overwritten():
                targets.setdefault(item.base_edge, []).append((share, item.view))
        pending = [node for node, index in ends if index >= 0] if targets else []
        seen = set(pending)
        while pending:
            node = pending.pop()
            if compat.node_number(node) < start:
                continue
            taps = []
            for slot, (child, index) in enumerate(node.next_functions):
                if child is None:
                    continue
                leaf = child.variable if type(child).__name__ == "AccumulateGrad" else None
                edge = (child, index) if leaf is None else (id(leaf), -1)
                for share, view in targets.get(edge, ()):
                    share.expected += 1
                    taps.append((slot, share, view))
                if leaf is None and edge not in targets and child not in seen:
                    seen.add(child)
                    pending.append(child)
            if taps:
                node.register_hook(self._guarded(self._tap, taps))

    def follow_parameter(
        self, parameter: torch.Tensor, receiver: Callable[[torch.Tensor, int], None]
    ) -> None:
        """Give `receiver` the parameter's `.grad` after each backward pass, and its position."""
        if not (parameter.requires_grad and parameter.is_leaf):
            return
        known = self._on_parameters.get(id(parameter))
        hooks = getattr(parameter, compat.ACCUMULATION_HOOKS)
        followed = known is not None and hooks is not None and known.hooks_dict_ref() is hooks
        if hooks is not None and len(hooks) == int(followed):
            # A swap keeps this dictionary but detaches it from autograd, and assigning it attaches
            # it again. With the user's hooks in it, that would bring those back to life too.
            setattr(parameter, compat.ACCUMULATION_HOOKS, hooks)
        if followed:
            return

        def accumulated(tensor: torch.Tensor) -> None:
            position = self._sink.reserve()

            def deliver() -> None:
                if tensor.grad is not None:
                    receiver(tensor.grad, position)

            # Later there may be more to add, or an all-reduce. But another such hook may be an
            # optimizer that steps during backward and clears the gradient.
            if len(getattr(tensor, compat.ACCUMULATION_HOOKS)) > 1 or self._pass is None:
                deliver()
            else:
                self._pass.parameters[id(tensor)] = deliver

        hook = self._guarded(accumulated)
        self._on_parameters[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)
        _move_to_front(getattr(parameter, compat.ACCUMULATION_HOOKS))

    def end_step(self) -> None:
        """Drop the listeners on leaves, which would outlive their graph."""
        with self._lock:
            self.abandon_pass()
            for handle in self._on_leaves:
                handle.remove()
            self._on_leaves.clear()
            for key, handle in list(self._on_parameters.items()):
                if handle.hooks_dict_ref() is None:
                    del self._on_parameters[key]

    def abandon_pass(self) -> None:
        """Forget a backward pass that raised, whose end will never be announced."""
        if not in_backward():
            self._pass = None

    def close(self) -> None:
        """Stop listening. Listeners on graphs that are still alive do nothing from now on."""
        self.closed = True
        self.end_step()
        for handle in list(self._on_parameters.values()):
            handle.remove()

    def _listen(self, tensor: torch.Tensor, receiver: Receiver) -> None:
        def heard(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                receiver(gradient)

        handle = tensor.register_hook(self._guarded(heard))
        _move_to_front(compat.gradient_hooks(tensor))
        if tensor.grad_fn is None:
            self._on_leaves.append(handle)

    def _tap(
        self, taps: list[tuple[int, _Share, View | None]], passed: Sequence[Any], _: object
    ) -> None:
        for slot, share, view in taps:
            share.arrived += 1
            last = share.arrived == share.expected
            if (gradient := passed[slot]) is not None:
                gradient = gradient.detach() if view is None else view.select(gradient)
                if share.total is not None:
                    share.total = share.total + gradient
                else:
                    share.total = gradient if last else gradient.clone()
            if last:
                self._deliver(share)
            elif self._pass is not None:
                self._pass.shares[share] = None

    def _deliver(self, share: _Share) -> None:
        total, share.total, share.arrived = share.total, None, 0
        if self._pass is not None:
            self._pass.shares.pop(share, None)
        if total is not None:
            share.receiver(total)

    def _settle(self, number: int, device: torch.device) -> None:
        """Deliver the shares of modules that backward has left. Some of their nodes never run."""
        for share in list(self._pass.shares) if self._pass else ():
            if share.start >= number and share.device == device:
                self._deliver(share)

    def _end_pass(self) -> None:
        ended, self._pass = self._pass or _Pass(), None
        for share in ended.shares:
            self._deliver(share)
        with self._sink.unchanging():
            for deliver in ended.parameters.values():
                deliver()

    def _guarded(self, listener: Callable[..., None], *first: Any) -> Callable[..., None]:
        """Wrap a listener so that it never raises into the user's backward pass."""

        def hook(*arguments: Any) -> None:
            if self.closed:
                return
            callback = compat.set_compiler_callback(None)  # backward may run in compiled code
            try:
                with self._lock, unnoticed(), torch.no_grad():
                    if self._pass is None and listener != self._end_pass:
                        self._pass = _Pass()
                        # Queued from the queue, to run after the all-reduce that DDP adds to it.
                        queue = compat.after_backward
                        queue(partial(queue, self._guarded(self._end_pass)))
                    listener(*first, *arguments)
            except Exception as error:
                self._sink.fault(error)
            finally:
                compat.set_compiler_callback(callback)

        compat.never_compile(hook)
        unserializable_hook(hook)
        return hook


def _move_to_front(hooks: Any) -> None:
    """Run the newest hook first, so an outer module hears a gradient before an inner one does."""
    # Autograd reads the dictionary's raw order, which move_to_end does not change.
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
