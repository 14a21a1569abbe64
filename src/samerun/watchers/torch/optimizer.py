"""Recording an optimizer's step as a call: what it was given, and what it did to each weight.

No weight is copied. Its change is the difference of two recorded tensors, and a small sample of
elements ties that to the gradient and the state that caused it.
"""

from __future__ import annotations

import json
import math
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun.adapters.nests import leaves
from samerun.adapters.registry import adapter_of
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.weights import Named, Weights, sample

SAMPLE = 128
_KERNEL_CHOICES = frozenset({"fused", "foreach", "capturable", "differentiable"})
_NOT_SETTINGS = _KERNEL_CHOICES | {"params", "param_names"}
_LOWER_PRECISION = {"Muon": "bfloat16"}
"""torch's optimizers that compute in less than their weights' precision."""


@dataclass
class _Given:
    """What the optimizer was given for one parameter, and the positions of its later entries."""

    named: Named
    group: int
    rows: dict[str, torch.Tensor]
    settings_at: int
    state_at: int


@dataclass
class _Step:
    optimizer: Optimizer
    frame: FrameType
    """That of torch's wrapper around `step`, which tells a nested step from one that raised."""
    given: list[_Given] | None = None
    settings: list[dict[str, Any]] = field(default_factory=list)


class OptimizerRecorder:
    """`before` and `after` are called around every `Optimizer.step`."""

    def __init__(self, sink: Sink, weights: Weights) -> None:
        self._sink, self._weights = sink, weights
        self._thread = threading.local()
        self._names = WeakIdKeyDictionary()
        self._numbered = 0
        self.steps = 0

    def before(self, optimizer: Optimizer, frame: FrameType) -> bool:
        """Begin a step. Return False if it is part of another, as `super().step()` is."""
        running = getattr(self._thread, "step", None)
        if running and any(f is running.frame for f, _ in traceback.walk_stack(frame)):
            return False
        self._thread.step, self._weights.in_search = _Step(optimizer, frame), False
        return True

    def evaluating(self) -> None:
        """The closure is about to run. If it has run before, this is a search, as L-BFGS makes."""
        if (step := getattr(self._thread, "step", None)) is not None and step.given:
            self._weights.searching([given.named.tensor for given in step.given])

    def read_inputs(self) -> None:
        """Record what the step is given. With a closure, that is known once it has run."""
        step = getattr(self._thread, "step", None)
        if step is None or step.given is not None:
            return
        optimizer, step.given = step.optimizer, []
        self._sink.begin(training=True)
        self._weights.trained()
        self.steps += 1
        # A fused kernel unscales the gradients itself, and skips the step if they overflowed.
        if (overflowed := vars(optimizer).get("found_inf")) is not None and bool(overflowed):
            self.skipped()
            return
        scale = vars(optimizer).get("grad_scale")
        step.settings = [_settings(optimizer, group) for group in optimizer.param_groups]
        with self._sink.unchanging():
            step.given = list(self._inputs(optimizer, scale))

    def _inputs(self, optimizer: Optimizer, scale: torch.Tensor | None) -> Iterator[_Given]:
        for group, named in self._parameters(optimizer):
            if not self._sink.wants(named.key):
                continue
            weight, gradient = named.tensor, named.tensor.grad
            if scale is not None and gradient is not None:
                gradient = gradient / scale.to(gradient.device)
            self._weights.record(named, "optimizer_weight")
            settings_at = self._sink.reserve()
            for name, leaf in leaves(named.key, gradient):
                self._sink.add("optimizer_gradient", named.site, name, leaf)
            rows = {"before": sample(weight, SAMPLE)}
            rows["after"] = rows["gradient"] = torch.zeros_like(rows["before"])
            if gradient is not None:
                rows["gradient"] = sample(gradient, SAMPLE)
            rows |= _state(optimizer.state.get(weight, {}), rows["before"])
            yield _Given(named, group, rows, settings_at, self._sink.reserve())

    def after(self, frame: FrameType) -> None:
        """Record what the step did."""
        step = getattr(self._thread, "step", None)
        if step is None or step.frame is not frame:
            return
        self._thread.step, optimizer = None, step.optimizer
        if step.given is None:
            name = type(optimizer).__name__
            self._sink.not_covered(f"{name} stepped without calling its closure.", training=True)
            return
        texts = []
        for before, group in zip(step.settings, optimizer.param_groups, strict=False):
            now = _settings(optimizer, group)  # what the step itself writes there is state
            texts.append(json.dumps({k: v for k, v in before.items() if now.get(k) == v}))
        lowest = next(
            filter(None, (_LOWER_PRECISION.get(c.__name__) for c in type(optimizer).__mro__)), None
        )
        with self._sink.unchanging():
            self._outputs(step.given, texts, lowest)
        self._weights.in_search = False

    def _outputs(self, inputs: list[_Given], texts: list[str], lowest: str | None) -> None:
        for given in inputs:
            site, key, weight = given.named
            self._sink.add("settings", site, key, texts[given.group], position=given.settings_at)
            given.rows["after"] = sample(weight, SAMPLE)
            dtype = torch.promote_types(given.rows["before"].dtype, torch.float32)
            # Adam counts its steps on the host, and a plain copy from there waits for the GPU.
            device, later = weight.device, weight.is_cuda
            table = torch.stack(
                [r.to(device, dtype, non_blocking=later) for r in given.rows.values()]
            )
            shard = adapter_of(weight).local_part(weight)[1]
            place = f"{list(weight.shape)}" + (f" from {shard.offset}" if shard else "")
            labels = place, *list(given.rows)[3:]
            labelled = site.with_facts(labels=labels, stateful=self._weights.in_search)
            self._sink.add("optimizer_state", labelled, key, table, position=given.state_at)
            self._weights.record(Named(site.with_facts(computed_in=lowest), key, weight), "update")

    def skipped(self) -> None:
        """Record that a GradScaler found an overflow, so that an optimizer changed nothing."""
        self._sink.add("skipped", Site(), "optimizer step", "skipped by the GradScaler")

    def _parameters(self, optimizer: Optimizer) -> Iterator[tuple[int, Named]]:
        """Yield each parameter's group and name, in an order that regrouping does not change."""
        groups = {id(p): n for n, g in enumerate(optimizer.param_groups) for p in g["params"]}
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._weights.optimized |= groups.keys()
        known = self._weights.index()
        if bare := [p for p in parameters if id(p) not in known]:
            self._weights.claim(bare)
            known = self._weights.index()
        yield from ((groups[key], named) for key, named in known.items() if key in groups)
        bare = [p for p in bare if id(p) not in known and not torch.nn.parameter.is_lazy(p)]
        if bare and optimizer not in self._names:
            self._names[optimizer] = (
                f"optimizer_{self._numbered}" if self._numbered else "optimizer"
            )
            self._numbered += 1
        for number, weight in enumerate(sorted(bare, key=lambda p: (p.shape, str(p.dtype)))):
            site = Site(self._names[optimizer], "", type(optimizer).__name__)
            yield groups[id(weight)], Named(site, f"parameter_{number}", weight)


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's settings. Keys that the optimizer does not declare, such as a scheduler's
    notes, start with a question mark."""
    found: dict[str, Any] = {"class": type(optimizer).__name__}
    for key, value in group.items():
        if key not in _NOT_SETTINGS:
            found[str(key) if key in optimizer.defaults else f"?{key}"] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:16]]
    if hasattr(value, "tolist") and math.prod(value.shape) <= 16:
        return _plain(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _state(state: Any, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return a row for each tensor and number in a parameter's state."""
    rows = {}
    for name, leaf in sorted(islice(leaves("state", state), 16), key=lambda item: item[0]):
        if isinstance(leaf, torch.Tensor):
            rows[name] = sample(leaf, SAMPLE)
        elif isinstance(leaf, bool | int | float):
            rows[name] = torch.full_like(like, leaf, dtype=torch.float32)
    return rows
