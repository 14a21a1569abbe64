"""Recording optax's update as a call: what it was given, and what it did to each weight.

A transformation's `update` gives the gradients, the state and the settings. `apply_updates` gives
the weights before and after.
"""

from __future__ import annotations

import functools
import inspect
import json
import math
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from samerun.adapters.jax.taps import Value, tap, why_unreachable
from samerun.core.dtypes import Array
from samerun.core.protocols import Sink, Site
from samerun.watchers._shared import guarded, replaced
from samerun.watchers.jax.models import SAMPLE, Model, Models, Weight, sample
from samerun.watchers.jax.trees import is_inexact, is_numeric, named_leaves

_MOST_STAGES = 64


class _Given(NamedTuple):
    """What a transformation was given. Gradients and states go by the name of their leaf."""

    settings: str
    gradients: dict[str, Array]
    states: dict[str, dict[str, Array]]


class _Thread(threading.local):
    updating = False


class OptaxWatcher:
    """Wraps optax's functions from `install` until `undo` is closed."""

    def __init__(self, sink: Sink, models: Models, undo: ExitStack) -> None:
        self._sink, self._models, self._undo = sink, models, undo
        self._thread = _Thread()
        self._installed: set[str] = set()
        self._given: list[_Given] = []
        self._open = True
        undo.callback(setattr, self, "_open", False)

    def install(self) -> None:
        """Wrap the functions of the libraries that have been imported by now."""
        for name in {"optax", "equinox"} & sys.modules.keys() - self._installed:
            if not hasattr(library := sys.modules[name], "apply_updates"):
                continue  # it is still being imported
            self._installed.add(name)
            wrapper = self._applying(library.apply_updates)
            self._undo.enter_context(replaced(library, "apply_updates", wrapper))
            if name == "optax":
                # A transformation is a named tuple, which the program may have made long ago.
                update = property(lambda transformation: self._updating(transformation[1]))
                self._undo.enter_context(replaced(library.GradientTransformation, "update", update))

    def _updating(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def update(*args: Any, **kwargs: Any) -> Any:
            if self._thread.updating or not self._open or len(args) < 2 or why_unreachable():
                return plain(*args, **kwargs)
            guarded(self._sink, self._tap_inputs)(plain, *args[:2])
            self._thread.updating = True
            try:
                return plain(*args, **kwargs)
            finally:
                self._thread.updating = False

        return update

    def _applying(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def apply_updates(*args: Any, **kwargs: Any) -> Any:
            result = plain(*args, **kwargs)
            if self._open and not self._thread.updating:
                given = inspect.signature(plain).bind(*args, **kwargs).arguments.values()
                guarded(self._sink, self._tap_result)(*given, result)
            return result

        return apply_updates

    def _tap_inputs(self, update: Callable[..., Any], gradients: Any, state: Any) -> None:
        given, settings = _arrays(gradients), _settings(update)
        rows = list(_state_rows(state, given))
        # torch clips before its optimizer, so no gradient from before clipping pairs with its own.
        shown = {} if any("clip" in stage for stage in settings["class"].split()) else given
        names, text = list(shown), json.dumps({f"optax.{k}": v for k, v in settings.items()})

        def receive(values: list[Value]) -> None:
            states: dict[str, dict[str, Array]] = defaultdict(dict)
            for (leaf, row), value in zip(labels, values[len(names) :], strict=True):
                states[leaf][row] = np.resize(value.replica().real, SAMPLE).astype(np.float64)
            arrays = {name: v.replica() for name, v in zip(names, values, strict=False)}
            self._given = [*self._given[-7:], _Given(text, arrays, {n: states[n] for n in leaves})]

        labels, leaves = [row[:2] for row in rows], ["", *given]
        tap(self._receiver(receive), [*shown.values(), *(_sampled(row[2]) for row in rows)])

    def _tap_result(self, before: Any, updates: Any, after: Any) -> None:
        if reason := why_unreachable():
            self._sink.not_covered(f"An update was not recorded: {reason}.", training=True)
            return
        old, new, moved = _arrays(before), _arrays(after), _arrays(updates)
        shapes = {name: value.shape for name, value in new.items() if name in old and name in moved}
        values = [*(_sampled(old[name]) for name in shapes), *(new[name] for name in shapes)]
        tap(self._receiver(functools.partial(self._record, shapes)), values)

    def _receiver(self, action: Callable[[list[Value]], None]) -> Callable[[list[Value]], None]:
        safely = guarded(self._sink, action)
        return lambda values: safely(values) if self._open else None

    def _record(self, shapes: dict[str, tuple[int, ...]], values: list[Value]) -> None:
        given = next((g for g in self._given[::-1] if shapes.keys() <= g.states.keys()), None)
        self._given = [other for other in self._given if other is not given]
        self._sink.begin(training=True)
        index = self._index()
        for (leaf, shape), old, new in zip(
            shapes.items(), values, values[len(shapes) :], strict=False
        ):
            array, size = new.replica(), math.prod(shape)
            before = old.replica().real.astype(np.float64).reshape(-1, SAMPLE)[0]
            model, weight = _owner(index, leaf, shape, before)
            site, name = Site("optimizer", "", "optax"), leaf or "parameter"
            if model is not None and weight is not None:
                site, name, model.update_due = model.site(weight), weight.name, False
                model.remember(name, array, size)
            if given is not None:
                self._add_inputs(given, leaf, site, name, before, array, size)
            self._sink.add("update", site, name, array)
        self._sink.optimizer_stepped(self)

    def _add_inputs(
        self,
        given: _Given,
        leaf: str,
        site: Site,
        name: str,
        before: Array,
        after: Array,
        size: int,
    ) -> None:
        self._sink.add("settings", site, name, given.settings)
        gradient = given.gradients.get(leaf)
        if gradient is not None:
            self._sink.add("optimizer_gradient", site, name, gradient)
        state = given.states[leaf]
        # Moments that are still zero are no state, as in an optimizer that makes them at need.
        state = {**state, **given.states[""]} if state else {}
        state = dict(sorted(state.items())) if any(row.any() for row in state.values()) else {}
        sampled = np.zeros(SAMPLE) if gradient is None else sample(gradient, size)[0]
        table = np.stack([before, sample(after, size)[0], sampled, *state.values()])
        labelled = site.with_facts(labels=(str(list(after.shape)), *state))
        dtype = np.float64 if after.dtype == np.float64 else np.float32
        self._sink.add("optimizer_state", labelled, name, table.astype(dtype))

    def _index(self) -> dict[str, list[tuple[Model, Weight]]]:
        found = defaultdict(list)
        for model in self._models.all:
            for weight in model.outline.weights if model.ran else ():
                for name in (weight.name, *weight.tied):
                    for ending in _endings(name):
                        found[ending].append((model, weight))
        return found


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _owner(
    index: dict[str, list[tuple[Model, Weight]]], leaf: str, shape: tuple[int, ...], before: Array
) -> tuple[Model, Weight] | tuple[None, None]:
    """Find the weight that a leaf is. The optimizer's tree may start above or below the model."""

    def distance(place: tuple[Model, Weight]) -> float:
        known = place[0].samples.get(place[1].name)
        return float(np.nan_to_num(np.abs(known[1][0] - before)).sum()) if known else math.inf

    for name in dict.fromkeys([leaf, leaf.removesuffix(".value")]):  # a box around the array
        for ending in _endings(name):
            places = [
                (model, weight)
                for model, weight in index.get(ending, ())
                if weight.shape == shape
                and (ending == name or ending in (weight.name, *weight.tied))
            ]
            if places:
                return min(places, key=distance)
    return None, None


def _arrays(tree: Any) -> dict[str, Any]:
    return {n: leaf for n, leaf in named_leaves("", tree) if is_numeric(leaf) and is_inexact(leaf)}


def _sampled(value: Any) -> Any:
    """Return, in the traced program, the elements that `sample` would pick."""
    if not value.size:
        return np.zeros(SAMPLE, value.dtype)
    return value.reshape(-1)[np.arange(SAMPLE) * 2_654_435_761 % value.size]


def _state_rows(state: Any, gradients: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the leaf, the name and the value of each state. A count is for all leaves, as ""."""
    for name, value in named_leaves("state", state):
        if is_numeric(value) and value.dtype.name[:3] != "key":
            leaf = next((ending for ending in _endings(name) if ending in gradients), "")
            if leaf or value.size == 1:
                yield leaf, name.removesuffix(f".{leaf}") if leaf else name, value


def _settings(update: Callable[..., Any]) -> dict[str, Any]:
    """Return the stages of a transformation, and the numbers that they were made with. optax keeps
    those in closures."""
    found: dict[str, Any] = {}
    stages: list[str] = []
    counts: Counter[str] = Counter()
    pending, seen = [update], set[object]()
    while pending and len(seen) < _MOST_STAGES:
        function = inspect.unwrap(pending.pop())
        if function in seen or not inspect.isfunction(function):
            continue
        seen.add(function)
        stage, inner = function.__qualname__.partition(".")[0], []
        if stage not in ("chain", "with_extra_args_support"):
            stages.append(stage)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            held = cell.cell_contents
            if isinstance(held, bool | int | float) and function.__module__.startswith("optax"):
                key = f"{stage}.{name}"
                found[f"{key}_{counts[key]}" if counts[key] else key] = held
                counts[key] += 1
            elif function.__module__.startswith("optax"):
                items = held.values() if isinstance(held, dict) else [held]
                items = held if type(held) in (tuple, list) else items
                inner += [
                    item[1] if hasattr(item, "_fields") and len(item) == 2 else item
                    for item in items
                ]
        pending += reversed([item for item in inner if inspect.isfunction(item)])
    return {"class": " ".join(stages), **found}
