"""The watcher for ONNX Runtime. The user's session runs as it would, and gives the outputs."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from samerun.adapters.registry import loaded_type
from samerun.core.protocols import Sink, Watcher, WatchOptions
from samerun.watchers._shared import (
    guarded,
    list_ignored_options,
    model_name,
    refuse_replay,
    replaced,
)
from samerun.watchers.onnxruntime.session import WatchedSession

_RECORDED = ("run", "run_with_ort_values", "run_with_iobinding")
_LISTED = ("run_async", "run_with_ortvaluevector")


class OnnxRuntimeWatcher(Watcher):
    finds_models = True

    def __init__(self, sink: Sink, options: WatchOptions) -> None:
        super().__init__(sink, options)
        self._sessions: weakref.WeakKeyDictionary[Any, WatchedSession] = weakref.WeakKeyDictionary()
        self._all: list[WatchedSession] = []
        """Those that have run and are gone are left out."""
        self._names: set[str] = set()
        self._lock = threading.RLock()
        self._automatic, self._open = False, True
        self._undo = ExitStack()
        kind = sys.modules["onnxruntime"].InferenceSession
        for name in filter(functools.partial(hasattr, kind), (*_RECORDED, *_LISTED)):
            self._undo.enter_context(replaced(kind, name, self._wrapper(name, getattr(kind, name))))

    @staticmethod
    def recognises(model: object) -> bool:
        return isinstance(model, loaded_type("onnxruntime", "InferenceSession"))

    def watch(self, model: Any, name: str | None) -> None:
        refuse_replay(self.options)
        self._add(model, name)

    def watch_everything(self) -> None:
        self._automatic = True

    def never_called(self) -> dict[str, object]:
        return {watched.name: None for watched in self._all if not watched.ran}

    def end_step(self) -> None:
        for watched in list(self._sessions.values()):
            watched.end_step()

    def close(self) -> None:
        self.disown()
        self._sessions.clear()
        self._all.clear()

    def disown(self) -> None:
        self._open = False
        self._undo.close()

    def _add(self, session: Any, name: str | None) -> WatchedSession:
        with self._lock:
            if (known := self._sessions.get(session)) is not None:
                self._names.discard(known.name)
                known.name = model_name(self.sink, name or known.name, self._names)
            else:
                name = model_name(self.sink, name, self._names)
                known = self._sessions[session] = WatchedSession(self.sink, name, session)
                self._all = [*(other for other in self._all if not other.ran), known]
                self.sink.newer_model(name)
                list_ignored_options(self.sink, self.options, name)
            self._names.add(known.name)
            return known

    def _wrapper(self, method: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        signature, record = inspect.signature(plain), guarded(self.sink, self._record)

        @functools.wraps(plain)
        def run(session: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._open or not (self._automatic or session in self._sessions):
                return plain(session, *args, **kwargs)
            self.sink.root_called()
            results = plain(session, *args, **kwargs)
            arguments = list(signature.bind(session, *args, **kwargs).arguments.values())
            with self._lock:
                record(session, method, arguments[1:], results)
            return results

        return run

    def _record(self, session: Any, method: str, arguments: list[Any], results: Any) -> None:
        self.sink.begin()
        watched = self._sessions.get(session) or self._add(session, None)
        if method in _LISTED:
            self.sink.not_covered(f"Calls of {method} on {watched.name} were not recorded.")
        elif method == "run_with_iobinding":
            self.sink.not_covered(
                f"{watched.name} ran with an IOBinding, which hides its inputs, so only its "
                "weights and outputs were recorded."
            )
            outputs = arguments[0].copy_outputs_to_cpu()
            watched.record(session, None, {str(at): value for at, value in enumerate(outputs)})
        else:
            names = arguments[0] or [output.name for output in session.get_outputs()]
            feed = {name: _on_host(value) for name, value in arguments[1].items()}
            watched.record(session, feed, dict(zip(names, map(_on_host, results), strict=True)))


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, loaded_type("onnxruntime", "OrtValue")) else value


WATCHER = OnnxRuntimeWatcher
