"""Turning the values that taps deliver into entries, as the program really runs.

A traced function may be reused for another layer, or inside another model. So a module's place, its
caller and the number of its call are settled here, each time, and not when it is traced.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from samerun.adapters.jax.compat import jax
from samerun.adapters.jax.gradients import Boundary, Receiver
from samerun.adapters.jax.taps import Value
from samerun.core.dtypes import Array
from samerun.core.precision import coarser
from samerun.core.protocols import Sink, Site
from samerun.watchers._shared import guarded, is_within, join
from samerun.watchers.jax.models import Match, Model, Models, Outline, Weight, match
from samerun.watchers.jax.trees import is_numeric


@dataclass(frozen=True)
class Leaves:
    """The leaves of a call's inputs or outputs. Arrays come later, through a tap."""

    NOT_DATA: ClassVar[object] = object()
    TAPPED: ClassVar[object] = object()
    items: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def split(cls, items: Iterable[tuple[str, Any]]) -> tuple[Leaves, list[Any]]:
        """Return the leaves without their arrays, and those arrays."""
        items = list(items)
        kept = tuple((name, cls.TAPPED if is_numeric(leaf) else leaf) for name, leaf in items)
        return cls(kept), [leaf for _, leaf in items if is_numeric(leaf)]

    @property
    def tapped(self) -> list[str]:
        """The names of the arrays."""
        return [name for name, leaf in self.items if leaf is self.TAPPED]


@dataclass(eq=False)
class Anchor:
    """A module that was not found inside a running one. Its parts' paths start from it."""

    outline: Outline
    known: tuple[Model, str] | None
    hint: str | None
    refresh: Callable[[Model], None] | None
    """Samples a watched object again, in a library whose objects change in place."""
    place: tuple[Model, str] | None = None
    """What it turned out to be when it last ran."""


@dataclass(eq=False)
class Call:
    """A call of a module in the program's text, which may run any number of times."""

    anchor: Anchor
    path: str
    module_type: str
    method: str
    boundary: Boundary
    is_anchor: bool = False
    inputs: Leaves = Leaves()
    outputs: Leaves = Leaves()
    changed: list[str] = field(default_factory=list)
    """The buffers whose new values follow its outputs."""
    runs: list[Run | None] = field(default_factory=list)
    """Its runs that a backward pass may come back to. None stands for one that was no model's."""
    step: int = -1


class Run(NamedTuple):
    """One run of a call."""

    call: Call
    model: Model
    site: Site
    number: int
    due: dict[str, list[tuple[str, Weight]]] | None
    """For a model's outermost call: the kinds and weights still to record, by their module."""

    @property
    def path(self) -> str:
        return self.site.module or ""


class Recorder:
    """`enter`, `exit`, `abandon` and what `gradients` returns are the receivers of taps."""

    def __init__(self, sink: Sink, models: Models) -> None:
        self._sink, self._models = sink, models
        self._running: list[Run] = []
        self._step = 0
        self._precision: str | None = None
        """The lowest precision so far in the outermost call."""
        self._lowest: str | None = None
        """The lowest in the step."""
        self.closed = False
        self.enter, self.exit = self._receiver(self._enter), self._receiver(self._exit)

    def close(self) -> None:
        """Ignore what a function that was compiled ahead of time still sends."""
        self.closed = True
        self._models.all.clear()

    def end_step(self) -> None:
        """List the modules that the step has not called, and start the next."""
        for model in self._models.all:
            for path in model.outline.types if model.calls else ():
                if path not in model.calls and path:
                    self._sink.unobserved(model.name, path, "not_called")
            model.calls.clear()
            model.recorded.clear()
        self._step, self._lowest = self._step + 1, None

    def finish(self) -> None:
        """List the updates that may have followed the last gradients."""
        for model in self._models.all:
            if model.update_due:
                self._sink.not_covered(
                    f"No optax update of {model.name} was seen after its last gradients. Any other "
                    "update shows only in the weights of the next call."
                )

    def abandon(self, call: Call, _: object) -> None:
        """The call has raised."""
        self._leave(call)

    def gradients(self, call: Call, kind: str) -> Receiver:
        """Return the receiver of one kind of a call's gradients. A backward pass meets the runs of
        a loop last first, and a second pass over the same runs meets them again."""
        waiting: list[Run | None] = []
        runs, seen = call.runs, 0

        def receive(values: dict[int, Value]) -> None:
            nonlocal runs, seen
            if runs is not call.runs or not (waiting or runs[seen:]):
                runs, seen, waiting[:] = call.runs, 0, []
            waiting.extend(runs[seen:])
            seen = len(runs)
            if waiting and (run := waiting.pop()) is not None:
                self._add_gradients(run, kind, values)

        return self._receiver(receive)

    def _receiver(self, action: Callable[..., None]) -> Callable[..., None]:
        safely = guarded(self._sink, action)
        return lambda *arguments: None if self.closed else safely(*arguments)

    def _enter(self, call: Call, values: list[Value]) -> None:
        self._leave(call)  # its last run may have failed inside compiled code
        count = len(call.inputs.tapped)
        weights = [value.replica() for value in values[count:]]
        if call.is_anchor:
            call.anchor.place = self._place(call, weights)
        run = self._start(call, weights)
        if run is not None:
            self._add_leaves(run, "input", call.inputs, values)
            self._add_weights(run, below=False)

    def _exit(self, call: Call, values: list[Value]) -> None:
        run = next((run for run in reversed(self._running) if run.call is call), None)
        # A start that depends on nothing in a loop may have been moved out of it.
        run = run or (self._start(call, []) if call.anchor.place else None)
        if run is None:
            return
        try:
            self._add_weights(run, below=True)
            self._add_leaves(run, "output", call.outputs, values)
            if run.due is not None:
                self._add_changed(run, values[len(call.outputs.tapped) :])
        finally:
            self._leave(call)

    def _leave(self, call: Call) -> None:
        while any(run.call is call for run in self._running):
            if (run := self._running.pop()).due is not None:
                run.model.held = {}
            if run.call is call:
                return

    def _start(self, call: Call, weights: list[Array]) -> Run | None:
        run = None
        if call.anchor.place is not None:
            model, path = call.anchor.place[0], join(call.anchor.place[1], call.path)
            if not self._running:
                self._sink.root_called()
                self._sink.begin()
                self._precision = _matmul_precision()
            outer = self._running[-1] if self._running else None
            caller = outer.path if outer and outer.model is model else None
            outermost = call.is_anchor and all(r.model is not model for r in self._running)
            due = self._hold(model, path, call.anchor.outline, weights) if outermost else None
            number = model.calls[key := join(path, call.method)]
            model.calls[key] += 1
            model.ran, model.types[path] = True, call.module_type
            # No graph shows whether a module's gradient jumps, as ReLU's does, so each one's may.
            facts = {"kinked": True}
            site = Site(model.name, path, call.module_type, caller, False, facts)
            self._running.append(run := Run(call, model, site, number, due))
        # An eager call starts before its marks are placed, so the latest run is always kept.
        if call.step != self._step or not call.boundary.differentiated:
            call.step, call.runs = self._step, []
        call.runs.append(run)
        return run

    def _place(self, call: Call, weights: list[Array]) -> tuple[Model, str] | None:
        """Return the model and path of an anchor, or None if it is no watched model's."""
        anchor = call.anchor
        if anchor.known is not None:
            return anchor.known
        outer = self._running[-1] if self._running else None
        best = self._best_match(anchor, weights, outer)
        if best is not None and not best.related and anchor.refresh is not None:
            for model in self._models.all:
                anchor.refresh(model)
            best = self._best_match(anchor, weights, outer)
        if best is not None and (best.related or best.model.update_due or best.model.held):
            return best.model, best.path
        if self._models.automatic and anchor.outline.shapes:
            return self._models.add(anchor.outline), ""
        if outer is not None:
            self._sink.unobserved(outer.model.name, call.module_type, "outside")
        elif best is not None and not best.path:
            self._sink.not_covered(
                f"A {call.module_type} that is built like {best.model.name}, with unrelated "
                "weights, ran unwatched."
            )
        return None

    def _best_match(self, anchor: Anchor, weights: list[Array], outer: Run | None) -> Match | None:
        def rank(found: Match) -> tuple[Any, ...]:
            model, path = found[:2]
            running = any(run.model is model and run.path == path for run in self._running)
            inside = outer is not None and outer.model is model and is_within(path, outer.path)
            fresh = model.calls[path] if outer else bool(path)
            return (
                not found.related,
                running,
                found.distance,
                not inside,
                fresh,
                path != anchor.hint,
            )

        places = self._models.places_for(anchor.outline)
        if not anchor.outline.shapes:  # nothing tells it from a module of another model
            places = [(m, path) for m, path in places if (outer.model is m if outer else not path)]
            if outer is not None and anchor.hint is not None:
                places = [(outer.model, anchor.hint)]
        found = (match(model, path, anchor.outline, weights) for model, path in places)
        return min(found, key=rank, default=None)

    def _hold(
        self, model: Model, path: str, outline: Outline, arrays: list[Array]
    ) -> dict[str, list[tuple[str, Weight]]]:
        """Keep a model's weights while it runs, and return those that are new in this step."""
        if not path:
            model.outline = outline
        due = defaultdict(list)
        for weight, array in zip(_under(path, outline), arrays, strict=True):
            model.held[weight.name] = array
            changed = model.remember(weight.name, array, math.prod(weight.shape))
            if weight.name not in model.recorded:
                due[weight.module].append(("parameter", weight))
            elif changed and not weight.buffer:
                due[weight.module].append(("weight", weight))
            model.recorded.add(weight.name)
        return due

    def _add_weights(self, run: Run, *, below: bool) -> None:
        """Record a module's own weights or, at its end, those of parts that it has not called."""
        model = run.model
        due = next((r.due for r in self._running if r.model is model and r.due is not None), {})
        paths = [run.path]
        if below:
            paths = [p for p in due if is_within(p, run.path)] if due else []
        for kind, weight in (item for path in paths for item in due.pop(path, ())):
            site, array = model.site(weight), model.held[weight.name]
            fed = self._lowest if weight.buffer else model.trained_in
            self._sink.add(kind, site, weight.name, array, fed)
            if not weight.buffer:
                self._feed(model.trained_in)

    def _add_changed(self, run: Run, values: list[Value]) -> None:
        weights = {w.name: w for w in _under(run.path, run.call.anchor.outline)}
        for name, value in zip(run.call.changed, values, strict=True):
            site = run.model.site(weight := weights[join(run.path, name)])
            self._sink.add("weight", site, weight.name, value.replica(), self._lowest)

    def _add_leaves(self, run: Run, kind: str, leaves: Leaves, values: list[Value]) -> None:
        arrays = iter(values)
        maker = run.path if kind == "output" else run.site.caller
        site = run.site.with_facts(stateful=maker in run.model.outline.stateful)
        for name, leaf in leaves.items:
            name = join(run.path, name)
            if leaf is Leaves.TAPPED:
                leaf = next(arrays).array
                self._feed(leaf.dtype.name)
            if leaf is not None and leaf is not Leaves.NOT_DATA:
                self._sink.add(kind, site, name, leaf, self._precision, run.number)
            elif self._sink.wants(name):
                self._sink.unobserved(run.model.name, name, "none" if leaf is None else "not_data")

    def _add_gradients(self, run: Run, kind: str, values: dict[int, Value]) -> None:
        model, lowest = run.model, self._lowest
        if kind != "parameter_gradient":
            names = (run.call.outputs if kind == "gradient" else run.call.inputs).tapped
            for at, value in values.items():
                site = run.site.with_facts(computed_in=_if_lower(lowest, value.array))
                self._sink.add(
                    kind, site, join(run.path, names[at]), value.array, lowest, run.number
                )
        elif run.due is not None:
            self._sink.begin(training=True)
            model.update_due, model.trained_in = True, coarser(model.trained_in, lowest)
            weights = list(_under(run.path, run.call.anchor.outline))
            for at, value in reversed(values.items()):
                site = model.site(weights[at])
                site = site.with_facts(computed_in=_if_lower(lowest, value.array))
                self._sink.add(kind, site, weights[at].name, value.replica(), lowest)

    def _feed(self, precision: str | None) -> None:
        self._precision = coarser(self._precision, precision)
        self._lowest = coarser(self._lowest, self._precision)


def _under(path: str, outline: Outline) -> Iterator[Weight]:
    for weight in outline.weights:
        yield weight._replace(
            name=join(path, weight.name),
            module=join(path, weight.module),
            tied=tuple(join(path, name) for name in weight.tied),
        )


def _if_lower(precision: str | None, array: Array) -> str | None:
    return precision if coarser(precision, array.dtype.name) != array.dtype.name else None


def _matmul_precision() -> str | None:
    """By default, accelerators multiply float32 matrices in less."""
    if jax.config.jax_default_matmul_precision in ("highest", "float32"):
        return None
    return {"gpu": "tfloat32", "tpu": "bfloat16"}.get(jax.default_backend())
