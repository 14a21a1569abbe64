"""Hearing what a training loop does around its models: backward passes, optimizers and loaders."""

import functools
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, compress, starmap
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import since_boundary
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.calls import CallStream
from samerun.watchers.torch.optimizer import OptimizerRecorder
from samerun.watchers.torch.patching import outside_graphs, replaced
from samerun.watchers.torch.weights import Weights


class Training:
    """Wraps torch's training functions until `undo` is closed."""

    def __init__(self, sink: Sink, stream: CallStream, weights: Weights, undo: ExitStack) -> None:
        self._sink, self._stream, self._weights = sink, stream, weights
        self._optimizers = OptimizerRecorder(sink, weights)
        self._open, self._searched, self._steps_before = True, False, 0
        self._schedulers: list[Any] | None = None
        undo.callback(setattr, self, "_open", False)
        for hook in (self._before_step, self._after_step):
            compat.never_compile(hook)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        for register in (
            nn.modules.module.register_module_parameter_registration_hook,
            nn.modules.module.register_module_module_registration_hook,
        ):
            undo.callback(register(self._born).remove)
        self._wrap(undo, torch.autograd, "backward", before=self._backward)
        self._wrap(undo, nn.Module, "__setstate__", after=lambda module, *_: self._born(module))
        self._wrap(undo, compat.LoaderIterator, "__init__", before=self._loader_started)
        self._wrap(undo, torch.amp.GradScaler, "scale", after=self._scaled)
        self._wrap(undo, torch.amp.GradScaler, "step", self._scaler_steps, self._scaler_stepped)

    def _wrap(
        self, undo: ExitStack, owner: object, name: str, before: Any = None, after: Any = None
    ) -> None:
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if before is not None and self._open:
                outside_graphs(self._quietly, before, *args, *kwargs.values())
            result = plain(*args, **kwargs)
            if after is not None and self._open:
                outside_graphs(self._quietly, after, *args, *kwargs.values())
            return result

        undo.enter_context(replaced(owner, name, wrapper))

    def _quietly(self, action: Callable[..., Any], *arguments: Any) -> Any:
        if compat.is_tracing():
            return None
        with torch.no_grad():
            return self._stream.quietly(action, *arguments)

    def _born(self, module: nn.Module, *_: object) -> None:
        if not is_dynamo_compiling():
            self._weights.notice([module])

    def _loader_started(self, _: object, loader: Any) -> None:
        self._sink.notice("loader", loader.stands_for() if "stands_for" in vars(loader) else loader)

    def _backward(self, tensors: Any, *others: object) -> None:
        if compat.in_backward():  # a reentrant checkpoint's own pass
            return
        self._sink.begin(training=True)
        self._weights.trained()
        for loss in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(loss, torch.Tensor) and loss.numel() == 1:
                lowest, _, kinked = since_boundary(loss, mark=False)
                site = Site(facts={"computed_in": lowest, "kinked": kinked})
                self._sink.add("loss", site, "loss", loss.detach().reshape(()))

    def _scaled(self, scaler: Any, *_: object) -> None:
        if scaler.is_enabled() and (scale := compat.loss_scale(scaler)) is not None:
            self._sink.add("loss_scale", Site(), "loss scale", scale)

    def _scaler_steps(self, *_: object) -> None:
        self._steps_before = self._optimizers.steps

    def _scaler_stepped(self, scaler: Any, *_: object) -> None:
        if scaler.is_enabled() and self._optimizers.steps == self._steps_before:
            self._optimizers.skipped()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        return outside_graphs(self._begin_step, optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        outside_graphs(self._end_step, optimizer)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._quietly(self._optimizers.before, optimizer, _frame_of_step()):
            return None
        if not self._searched:  # for the models that were made before the recording
            self._searched = True
            found = _instances(nn.Module, LRScheduler)
            self._weights.notice(obj for obj in found if isinstance(obj, nn.Module))
            self._schedulers = [obj for obj in found if not isinstance(obj, nn.Module)]
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._quietly(self._optimizers.read_inputs)
            return None

        def evaluate(*given: Any, **named: Any) -> Any:
            outside_graphs(self._quietly, self._optimizers.evaluating)
            loss = closure(*given, **named)
            outside_graphs(self._quietly, self._optimizers.read_inputs)
            return loss

        compat.never_compile(evaluate)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _end_step(self, optimizer: Optimizer) -> None:
        self._quietly(self._optimizers.after, _frame_of_step())
        if not compat.in_backward():
            self._sink.optimizer_stepped(optimizer)
            self._quietly(self._describe, optimizer)

    def _describe(self, optimizer: Optimizer) -> None:
        """An optimizer has no link to its schedulers, so they are searched for."""
        known, self._schedulers = self._schedulers, None
        if self._sink.notice("optimizer", optimizer):
            known = _instances(LRScheduler) if known is None else known
            found = [s for s in known if vars(s).get("optimizer") is optimizer]
            inner = {id(child) for s in found for child in compat.inner_schedulers(s)}
            for scheduler in sorted(found, key=lambda s: type(s).__name__):
                if id(scheduler) not in inner:
                    self._sink.notice("scheduler", scheduler)


def _frame_of_step() -> FrameType:
    """Return the frame of the wrapper that torch puts around every `step`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") != Optimizer.__module__:
        frame = frame.f_back
    return frame


def _instances(*bases: type) -> list[Any]:
    kinds, pending = set(), list(bases)
    while pending:
        kinds.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    # In one call that runs no Python, so no other thread runs while every object is held. One that
    # was building a tuple would fail with a SystemError.
    # The list is emptied in that call too, or it would go on holding this thread's tuples.
    held: list[Any] = []
    fill: Any = map(held.extend, starmap(gc.get_objects, [()]))
    empty: Any = starmap(held.clear, [()])
    objects = chain(filter(None, fill), held, filter(None, empty))
    return list(compress(objects, map(kinds.__contains__, map(type, held))))
