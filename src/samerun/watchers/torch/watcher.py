"""The watcher for PyTorch: it sets up the stream of module calls and chooses its listeners."""

from contextlib import ExitStack
from typing import Any

import torch

from samerun.adapters.objects import is_torch_module
from samerun.core.globs import Globs
from samerun.core.protocols import Sink, Watcher, WatchOptions
from samerun.watchers.torch import intercept
from samerun.watchers.torch.calls import CallStream
from samerun.watchers.torch.compile_alone import CompileAlone
from samerun.watchers.torch.compiled import CompiledFunctions
from samerun.watchers.torch.dither import Dither
from samerun.watchers.torch.draws import Draws
from samerun.watchers.torch.gradients import Gradients
from samerun.watchers.torch.model import Model
from samerun.watchers.torch.modules import ModuleRecorder
from samerun.watchers.torch.operations import Operations
from samerun.watchers.torch.replay import ReplayListener
from samerun.watchers.torch.replayed_weights import ReplayedWeights
from samerun.watchers.torch.training import Training
from samerun.watchers.torch.watched import WatchedModels
from samerun.watchers.torch.weights import Weights
from samerun.watchers.torch.widen import Widen


class TorchWatcher(Watcher):
    finds_models = True

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        super().__init__(sink, options)
        self._models, self._gradients, draws = WatchedModels(), Gradients(sink), Draws()
        eager = options.eager or options.widen  # the compiler has an autocast of its own
        self._stream = stream = CallStream(sink, self._models, eager=eager, depth=options.depth)
        self._undo = undo = ExitStack()
        if options.widen:
            stream.add(Widen(undo))
        if options.widen and options.replay is not None:
            stream.add(ReplayedWeights(options.replay))
        if options.compile_inside is not None:
            stream.add(CompileAlone(options.compile_inside, undo))
        self._operations = None
        if options.ops:
            self._operations = Operations(sink, stream, Globs(options.ops), undo)
            stream.add(self._operations)
        self._weights, self._asked = Weights(sink, self._models), list[Model]()
        self._recorder = recorder = ModuleRecorder(
            sink, self._gradients, draws, activation_gradients=options.replay is None
        )
        for listener in (draws, self._weights, recorder):
            stream.add(listener)
        if options.replay is not None:
            stream.add(
                ReplayListener(
                    sink, options.replay, stream, recorder, self._gradients, self._models
                )
            )
        if options.dither is not None:
            stream.add(Dither(options.dither))
        if eager:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        Training(sink, stream, self._weights, undo)
        self._functions = CompiledFunctions(sink, stream, self._models, recorder)
        if not eager:
            undo.enter_context(self._functions.watching())
        undo.callback(stream.close)
        undo.callback(self._weights.release)
        undo.callback(intercept.release)
        intercept.intercept(stream.handle)

    @staticmethod
    def recognises(model: object) -> bool:
        return is_torch_module(type(model))

    def watch(self, model: Any, name: str | None) -> None:
        self._asked.append(watched := self._models.watch(model, name))
        if self.options.replay is not None:
            self.options.replay.check_weights(watched.name, watched.weight_shapes())

    def watch_everything(self) -> None:
        self._models.automatic = True

    def never_called(self) -> dict[str, object]:
        return {m.name: m.root() for m in self._models.models() if not m.ever_called}

    def watched(self) -> dict[str, object]:
        return {m.name: root for m in self._asked if (root := m.root()) is not None}

    def finish(self) -> None:
        self._stream.quietly(self._weights.finish)

    def end_step(self) -> None:
        with self._stream.lock:
            self._stream.quietly(self._weights.end_step)
            self._stream.end_step()
            self._gradients.end_step()
            self._recorder.end_step()
            self._functions.end_step()
            if self._operations is not None:
                self._operations.end_step()

    def close(self) -> None:
        self._undo.close()
        self._gradients.close()

    def disown(self) -> None:
        self._gradients.closed = True
        self._undo.close()


WATCHER = TorchWatcher
