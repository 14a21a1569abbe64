"""Weights that get no gradient, and weights whose gradient no optimizer takes."""

from collections.abc import Iterator
from dataclasses import dataclass

from samerun.core.entry import Entry
from samerun.core.text import count
from samerun.symptoms.dead_ends import Cause, DeadEnds
from samerun.symptoms.result import Severity, Symptom
from samerun.symptoms.steps import SortedStep, WeightKey, symptom_at

_CAUSES = {
    "not_called": "Its module was never seen to run on any data.",
    "not_used": "Its module runs and gets gradients, and does not seem to use it.",
    "side_output": "The result of {} is returned beside others, and the loss does not use it.",
    "bypassed": "Its module runs, and gradients reach that module's output.",
    "cut": "{} runs, and no gradient reaches its output.",
}


@dataclass(slots=True)
class _Weight:
    """What the steps so far have shown of one parameter."""

    hash: str
    trainable: Entry | None = None
    """As the first step with a backward pass used it, while it required a gradient."""
    gradient: Entry | None = None
    gradient_steps: int = 0
    nonzero: bool = False
    given: Entry | None = None
    """Its first gradient as an optimizer saw it, which may be None. Set if one holds it."""
    given_nonzero: bool = False
    changed: bool = False
    unchanged_after_gradient: bool = False
    cause: tuple[Cause, str] = ("not_called", "")


class Learning:
    """Reads the steps of one rank in order."""

    def __init__(self) -> None:
        self._weights: dict[WeightKey, _Weight] = {}
        self.backward_steps = self.optimizer_steps = 0
        self._skips = False

    @property
    def has_trainable(self) -> bool:
        """Whether any weight is known to require a gradient."""
        return any(weight.trainable for weight in self._weights.values())

    def read(self, step: SortedStep) -> None:
        """Take the next step."""
        weights, backward = self._weights, step.has_backward
        self.backward_steps += backward
        self.optimizer_steps += bool(step.of["update"])
        self._skips |= bool(step.of["skipped"] or step.of["loss_scale"])
        for entry in step.of["parameter"]:
            if entry.digest is None or entry.buffer or not entry.size:
                continue
            if (weight := weights.get((entry.model, entry.name))) is None:
                weight = weights[entry.model, entry.name] = _Weight(entry.digest.hash)
            if not weight.given_nonzero:
                _see_again(weight, entry)
            if weight.trainable is None and entry.trainable and backward:
                weight.trainable = entry
        for weight, entry in self._known(step, "parameter_gradient"):
            weight.gradient = weight.gradient or entry
            weight.gradient_steps += 1
            weight.nonzero = weight.nonzero or _is_nonzero(entry)
        for weight, entry in self._known(step, "optimizer_gradient"):
            weight.given = weight.given or entry
            weight.given_nonzero = weight.given_nonzero or _is_nonzero(entry)
        for kind in ("weight", "final_weight"):
            for weight, entry in self._known(step, kind):
                _see_again(weight, entry)
        if backward and step.whole:
            self._explain(step)

    def _known(self, step: SortedStep, kind: str) -> Iterator[tuple[_Weight, Entry]]:
        for entry in step.of[kind]:
            key = entry.model, entry.name
            if key not in self._weights:  # a large sparse gradient is recorded in parts
                key = entry.model, entry.name.rpartition(".")[0]
            if key in self._weights:
                yield self._weights[key], entry

    def _explain(self, step: SortedStep) -> None:
        waiting = [
            w for w in self._weights.values() if not w.gradient and w.cause[0] == "not_called"
        ]
        called = {(e.model, e.module) for e in step.of["output"]} if waiting else set()
        ends = None
        for weight in waiting:
            if (entry := weight.trainable) and (entry.model, entry.module) in called:
                ends = ends or DeadEnds(step)
                weight.cause = ends.cause(entry)

    def finish(self) -> Iterator[Symptom]:
        """Yield a symptom for each weight that has one."""
        weights = self._weights.values()
        any_given = any(weight.given_nonzero for weight in weights)
        learning = {w.gradient.model for w in weights if w.gradient}
        for weight in weights:
            gradient, first = weight.gradient, weight.trainable
            if weight.given_nonzero:
                continue
            if gradient is None:
                # With no optimizer to say what is meant to learn, the rest of the model does.
                meant = weight.given or (
                    not self.optimizer_steps and first and first.model in learning
                )
                if first and not weight.changed:  # a running average needs no gradient
                    yield from self._without_gradient(weight, first, bool(meant))
            elif weight.given is None:
                if weight.unchanged_after_gradient and not weight.changed:
                    yield from self._not_optimized(weight, gradient)
            elif weight.nonzero:
                seen = "It gets gradients in the backward pass, and the optimizer never sees one."
                severity: Severity = "note" if any_given else "fault"
                yield symptom_at(
                    weight.given, "no_gradient", severity, "update", "cleared", seen,
                    steps=self.optimizer_steps,
                )  # fmt: skip
            else:
                seen = f"Its gradient is all zeros in {self._all(self.backward_steps)}."
                yield symptom_at(
                    gradient, "no_gradient", "note", "backward", "zero", seen,
                    steps=self.backward_steps,
                )  # fmt: skip

    def _without_gradient(self, weight: _Weight, first: Entry, meant: bool) -> Iterator[Symptom]:
        cause, module = weight.cause
        if cause == "not_called" and not meant:
            return
        fault = meant and cause in ("cut", "bypassed")
        seen = (
            f"It is trainable, and gets no gradient in {self._all(self.backward_steps)}. "
            + _CAUSES[cause].format(module or first.model)
        )
        yield symptom_at(
            first, "no_gradient", "fault" if fault else "note", "backward",
            cause if cause in ("cut", "bypassed") else "unused", seen, steps=self.backward_steps,
        )  # fmt: skip

    def _not_optimized(self, weight: _Weight, gradient: Entry) -> Iterator[Symptom]:
        steps = min(weight.gradient_steps, self.backward_steps)
        seen = f"It gets gradients in {count(steps, 'step')} and never changes."
        if self.optimizer_steps:
            seen += " No optimizer that stepped holds it."
            yield symptom_at(
                gradient, "not_optimized", "fault", "update", "left_out", seen, steps=steps
            )
        elif not self._skips:
            seen += " No optimizer stepped."
            yield symptom_at(
                gradient, "not_optimized", "note", "update", "no_step", seen, steps=steps
            )

    @staticmethod
    def _all(steps: int) -> str:
        return "the one step that trains" if steps == 1 else f"the {steps:,} steps that train"


def _see_again(weight: _Weight, entry: Entry) -> None:
    if entry.digest is not None:
        weight.changed |= entry.digest.hash != weight.hash
        weight.unchanged_after_gradient = weight.gradient is not None


def _is_nonzero(gradient: Entry) -> bool:
    """A gradient that could not be captured is given the benefit of the doubt."""
    return bool(gradient.digest.norm) if gradient.digest else gradient.gap is not None
