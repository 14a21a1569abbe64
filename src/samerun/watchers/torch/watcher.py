"""The watcher for PyTorch: it sets up the stream of module calls and chooses its listeners."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from samerun.adapters.objects import is_torch_module
from samerun.adapters.torch import compat
from samerun.core.protocols import Sink, Watcher, WatchOptions
from samerun.watchers.torch import intercept
from samerun.watchers.torch.calls import CallStream
from samerun.watchers.torch.gradients import Gradients
from samerun.watchers.torch.modules import ModuleRecorder
from samerun.watchers.torch.replay import ReplayListener
from samerun.watchers.torch.training import noticing_loaders, schedulers_of
from samerun.watchers.torch.watched import WatchedModels


class TorchWatcher(Watcher):
    finds_models = True

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        super().__init__(sink, options)
        self._models, self._gradients = WatchedModels(), Gradients(sink)
        self._stream = stream = CallStream(sink, self._models, eager=options.eager)
        self._recorder = recorder = ModuleRecorder(
            sink, self._gradients, activation_gradients=options.replay is None
        )
        stream.add(recorder)
        if options.replay is not None:
            stream.add(
                ReplayListener(
                    sink, options.replay, stream, recorder, self._gradients, self._models
                )
            )
        self._undo = ExitStack()
        if options.eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        self._undo.callback(register_optimizer_step_post_hook(self._optimizer_stepped).remove)
        self._undo.enter_context(noticing_loaders(partial(sink.notice, "loader")))
        self._undo.callback(self._gradients.close)
        self._undo.callback(intercept.release)
        intercept.intercept(stream.handle)

    @staticmethod
    def recognises(model: object) -> bool:
        return is_torch_module(type(model))

    def watch(self, model: Any, name: str | None) -> None:
        watched = self._models.watch(model, name)
        if self.options.replay is not None:
            self.options.replay.check_weights(watched.name, watched.weight_shapes())

    def watch_everything(self) -> None:
        self._models.automatic = True

    def lowest_precision(self) -> str | None:
        return self._recorder.precision

    def never_called(self) -> dict[str, object]:
        return {m.name: m.root() for m in self._models.models() if not m.ever_called}

    def end_step(self) -> None:
        with self._stream.lock:
            self._stream.end_step()
            self._gradients.end_step()
            self._recorder.precision = None

    def close(self) -> None:
        self._undo.close()

    def disown(self) -> None:
        self._gradients.closed = True
        intercept.release()

    def _optimizer_stepped(self, optimizer: object, *_: object) -> None:
        if not torch.compiler.is_compiling() and not compat.in_backward():
            self.sink.optimizer_stepped(optimizer)
            with compat.unnoticed():
                if self.sink.notice("optimizer", optimizer):
                    for scheduler in schedulers_of(optimizer):
                        self.sink.notice("scheduler", scheduler)


WATCHER = TorchWatcher
