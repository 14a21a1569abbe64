"""The watched models, and which of them a module belongs to.

Under a transformation a module is a copy of the user's object, and a trained Equinox model is a new
one. So a module is recognised by how it is built and, among those built alike, by its weights.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from samerun.core.dtypes import Array
from samerun.core.protocols import Sink, Site
from samerun.watchers._shared import join, model_name

SAMPLE = 128


class Weight(NamedTuple):
    """One array of a model. `module` is the path of the module that holds it."""

    name: str
    module: str
    shape: tuple[int, ...]
    buffer: bool = False
    tied: tuple[str, ...] = ()
    optional: bool = False
    """It may be a Python number outside `jax.jit`, so a module is recognised without it."""


Signature = tuple[str | None, frozenset[str]]
"""A module's class, and the names of the trainable weights in and below it."""


@dataclass(eq=False)
class Outline:
    """How a module is built. Paths start from that module, whose own is empty."""

    types: dict[str, str | None] = field(default_factory=dict)
    """The class of each module that can be called, or None where only a call will show it."""
    weights: list[Weight] = field(default_factory=list)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """The signature of each module."""
        below: dict[str, set[str]] = {path: set() for path in ("", *self.types)}
        for name in self.shapes:
            parts = name.split(".")
            for depth in range(len(parts)):
                below.get(".".join(parts[:depth]), set()).add(".".join(parts[depth:]))
        return {path: (self.types.get(path), frozenset(names)) for path, names in below.items()}

    @cached_property
    def paths(self) -> dict[Signature, list[str]]:
        """The modules that have each signature."""
        found = defaultdict(list)
        for path, signature in self.signatures.items():
            found[signature].append(path)
        return dict(found)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each trainable weight, by each of its names."""
        trained = (weight for weight in self.weights if not (weight.buffer or weight.optional))
        return {name: w.shape for w in trained for name in (w.name, *w.tied)}

    @cached_property
    def first_names(self) -> dict[str, str]:
        """By each further name of a shared weight: its first."""
        return {name: weight.name for weight in self.weights for name in weight.tied}

    @cached_property
    def stateful(self) -> set[str]:
        """The modules that hold buffers, and so can carry values from one call to the next."""
        return {weight.module for weight in self.weights if weight.buffer}

    def places_for(self, part: Outline) -> Iterator[str]:
        """Yield the paths of the modules that are built as `part` is. A stack of layers holds
        each one's weights behind a leading axis."""
        for path in self.paths.get(part.signatures[""], ()):
            own = ((self.shapes[join(path, name)], shape) for name, shape in part.shapes.items())
            if all(whole[len(whole) - len(shape) :] == shape for whole, shape in own):
                yield path


@lru_cache(maxsize=1024)
def _places(size: int) -> Array:
    # Steps of a large prime visit every element of a small tensor, and spread over a large one.
    return np.arange(SAMPLE) * 2_654_435_761 % size


def sample(array: Array, size: int) -> Array:
    """Return a row of elements, always from the same places, for each `size` elements."""
    if not size:
        return np.zeros((1, SAMPLE))
    return array.reshape(-1, size)[:, _places(size)].real.astype(np.float64)


@dataclass(eq=False)
class Model:
    """A watched model, and what the current step has seen of it."""

    name: str
    outline: Outline
    root: Any = None
    """The object that was given to `watch`, if one was."""
    samples: dict[str, tuple[int, Array]] = field(default_factory=dict)
    """Each weight's size and sample, as last seen."""
    types: dict[str, str] = field(default_factory=dict)
    ran: bool = False
    described: bool = False
    update_due: bool = False
    """It has had gradients, and no update has been seen since."""
    trained_in: str | None = None
    """The lowest precision of the gradients that it has had."""
    held: dict[str, Array] = field(default_factory=dict)
    """Its weights, while it runs."""
    calls: Counter[str] = field(default_factory=Counter)
    recorded: set[str] = field(default_factory=set)

    def site(self, weight: Weight) -> Site:
        """Return where the entries of a weight belong."""
        kind = self.types.get(weight.module) or self.outline.types.get(weight.module)
        facts = {"tied": weight.tied} if weight.tied else None
        return Site(self.name, weight.module, kind, None, weight.buffer, facts)

    def remember(self, name: str, array: Array, size: int) -> bool:
        """Keep a sample of a weight, and return whether that has changed."""
        before, self.samples[name] = self.samples.get(name), (size, now := sample(array, size))
        return before is None or before[1].tobytes() != now.tobytes()

    def distance(self, name: str, array: Array, size: int) -> tuple[float, bool]:
        """Return how far an array is from a weight, relative to that weight's norm, and whether
        that tells models apart. Fresh biases and scales are constant, and do not."""
        name = self.outline.first_names.get(name, name)
        if name in self.held and size and not self.held[name].size % size:
            known = sample(self.held[name], size)
        elif name in self.samples and self.samples[name][0] == size:
            known = self.samples[name][1]
        else:
            return 1.0, False
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(known - sample(array, size)[0], axis=1)
            nearest = known[errors.argmin()]
            found = float(errors.min() and errors.min() / np.linalg.norm(nearest))
            return (found, bool(np.ptp(nearest))) if math.isfinite(found) else (1.0, False)


class Match(NamedTuple):
    """A module of a model that another may be."""

    model: Model
    path: str
    distance: float
    related: bool
    """Most of its weights are nearer to that module's than zero is. Two that were drawn apart are
    1.4 norms from each other, and a step of training moves one far less."""


def match(model: Model, path: str, part: Outline, arrays: list[Array]) -> Match:
    """Measure how well a module's weights match those of a module of `model`."""
    summed, votes = 0.0, 0
    for weight, array in zip(part.weights, arrays, strict=True):
        if not weight.buffer:
            size = math.prod(weight.shape)
            found, telling = model.distance(join(path, weight.name), array, size)
            summed += size * found
            votes += telling * (size if found < 1 else -size)
    return Match(model, path, summed, votes >= 0)


class Models:
    """The watched models. With `automatic`, an unknown outermost module joins them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.all: list[Model] = []
        self.automatic = False

    def add(self, outline: Outline, name: str | None = None, root: Any = None) -> Model:
        """Add a model. If `root` is already watched, only a given name is new."""
        known = next((m for m in self.all if root is not None and m.root is root), None)
        others = {model.name for model in self.all if model is not known}
        if known is not None:
            known.name = model_name(self._sink, name or known.name, others)
            return known
        if name is None and outline.types.get("") and not outline.shapes:
            name = outline.types[""]  # as for a torch module without parameters
            name = None if name in others else name
        self.all.append(model := Model(model_name(self._sink, name, others), outline, root))
        self._sink.newer_model(model.name)
        return model

    def places_for(self, part: Outline) -> list[tuple[Model, str]]:
        """Return each module of a watched model that is built as `part` is."""
        return [(model, path) for model in self.all for path in model.outline.places_for(part)]
