"""Recording the runs of one session."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samerun.adapters.nests import leaves
from samerun.core.precision import coarser, mantissa_bits
from samerun.core.protocols import Sink, Site
from samerun.watchers._shared import join

if TYPE_CHECKING:
    from samerun.watchers.onnxruntime.graph import Call
    from samerun.watchers.onnxruntime.inside import Inside


@dataclass
class OnnxModel:
    """What a run's setup says of a session."""

    providers: list[str]
    graph_optimization_level: str
    producer: str | None
    opsets: dict[str, int] | None


class WatchedSession:
    """Holds no reference to the user's session."""

    def __init__(self, sink: Sink, name: str, session: Any) -> None:
        self._sink, self.name, self.ran = sink, name, False
        self._calls: Counter[str] = Counter()
        self._precision: str | None = None
        self._inside: Inside | None = None
        self._problem: str | None = None
        try:
            from samerun.watchers.onnxruntime.inside import Inside

            self._inside = Inside(session, sink.wants)
        except ModuleNotFoundError as error:
            self._problem = f"{error.name} is not installed (pip install 'samerun[onnx]')"
        except Exception as error:
            self._problem = _first_line(error)

    def end_step(self) -> None:
        """Start the next step."""
        self._calls.clear()

    def record(self, session: Any, feed: dict[str, Any] | None, results: dict[str, Any]) -> None:
        """Record a run that has returned `results`. `feed` is None where it cannot be read."""
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        given = {item.name: feed[item.name] for item in inputs if feed and item.name in feed}
        if not self.ran:
            self.ran = True
            self._sink.first_call(self.name, self._described(session), given)
        tensors = self._inner_tensors(given) if feed is not None else {}
        site, number = Site(self.name, "", "InferenceSession"), self._next_call("")
        self._precision = None
        for name, value in given.items():
            self._add("input", site, f"input.{name}", value, number)
        if self._inside is not None:
            root = self._inside.graph.root
            site = site.with_facts(selects=root.selects)
            self._add_inside(root, number, tensors)
        for name, value in results.items():
            error = self._optimiser_error(name, value, tensors.get(name))
            self._add(
                "output", site.with_facts(compiler_error=error), f"output.{name}", value, number
            )

    def _inner_tensors(self, feed: dict[str, Any]) -> dict[str, Any]:
        problem = self._problem
        if self._inside is not None:
            try:
                tensors = self._inside.run(feed)
            except Exception as error:
                problem = _first_line(error)
            else:
                for what in self._inside.unseen:
                    self._sink.not_covered(f"Not recorded in {self.name}: {what}.")
                return tensors
        self._sink.not_covered(f"The inner tensors of {self.name} were not recorded: {problem}.")
        return {}

    def _add_inside(self, call: Call, number: int, tensors: dict[str, Any]) -> None:
        assert self._inside is not None
        for weight in () if number else self._inside.weights.get(call.path, ()):
            kind = call.module_type if weight.module == call.path else None
            buffer = mantissa_bits(weight.array.dtype.name) is None
            facts = {"quantised": weight.stored_as}
            site = Site(self.name, weight.module, kind, None, buffer, facts)
            self._sink.add("parameter", site, weight.name, weight.array)
        for child in call.children:
            site, own = (
                Site(self.name, child.path, child.module_type, call.path),
                self._next_call(child.path),
            )
            if not tensors:
                self._sink.unobserved(self.name, child.path, "not_called")
            given = self._worth_recording(child.inputs, tensors)
            for at, value in enumerate(given):
                made = site.with_facts(selects=call.selects)
                self._add("input", made, f"{child.path}.input.{at}", value, own)
            self._add_inside(child, own, tensors)
            results = self._worth_recording(child.outputs, tensors)
            for at, value in enumerate(results):
                name = join(child.path, "output", str(at) * (len(results) > 1))
                self._add("output", site.with_facts(selects=child.selects), name, value, own)

    def _worth_recording(self, names: list[str], tensors: dict[str, Any]) -> list[Any]:
        """Leave out the shapes and indices that a graph with dynamic axes computes."""
        assert self._inside is not None
        found = ((name, tensors[name]) for name in names if name in tensors)
        return [
            v for name, v in found if name in self._inside.graph.data or getattr(v, "ndim", 2) > 1
        ]

    def _add(self, kind: str, site: Site, prefix: str, value: Any, number: int) -> None:
        strings = getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U")
        for name, leaf in leaves(prefix, value.tolist() if strings else value):
            if hasattr(leaf, "dtype"):
                self._precision = coarser(self._precision, leaf.dtype.name)
            self._sink.add(kind, site, name, leaf, self._precision, number)

    def _next_call(self, path: str) -> int:
        self._calls[path] += 1
        return self._calls[path] - 1

    def _optimiser_error(self, name: str, optimised: Any, plain: Any) -> float | None:
        """Return how far the user's result is from the unoptimised one, and say so if it is far."""
        import numpy as np

        from samerun.comparison.policy.limits import default_limit

        if not (isinstance(optimised, np.ndarray) and isinstance(plain, np.ndarray)):
            return None
        floats = mantissa_bits(plain.dtype.name) is not None
        if np.array_equal(optimised, plain, equal_nan=floats):
            return None
        error = 1.0
        if floats and optimised.shape == plain.shape:
            with np.errstate(all="ignore"):
                one, other = optimised.astype(np.float64), plain.astype(np.float64)
                alike = (one == other) | (np.isnan(one) & np.isnan(other))
                norm = np.linalg.norm(other[np.isfinite(other)])
                error = float(np.linalg.norm((one - other)[~alike]) / norm)
            error = error if math.isfinite(error) else 1.0
        if not floats or error > default_limit(
            coarser(plain.dtype.name, self._precision), "output"
        ):
            self._sink.not_covered(
                f"ONNX Runtime's graph optimiser changes {name} of {self.name} by more than "
                "rounding. The inner tensors are those of the graph before it was optimised."
            )
        return error

    def _described(self, session: Any) -> OnnxModel:
        inside, level = self._inside, session.get_session_options().graph_optimization_level.name
        producer, opsets = (inside.producer, inside.opsets) if inside else (None, None)
        return OnnxModel(list(session.get_providers()), level, producer, opsets)


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200].rstrip(".")
