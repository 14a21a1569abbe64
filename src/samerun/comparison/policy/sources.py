"""Following error through a step: what each call has been given when it makes an entry.

A call is given its inputs and weights, then its children's outputs, and in the backward pass the
gradients that reach it. Each of its own entries may come from any of those that came before.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.comparison.align.alignment import Alignment, Pair
from samerun.core.entry import Entry

Module = tuple[str | None, str | None]
_MOST_CALLS = 200_000
_TERMS = 5


class Error(NamedTuple):
    """The relative error that a value carries, and the unit roundoff of its precision."""

    whole: float = 0.0
    row: float = 0.0
    scale: float = 0.0
    unit: float = 0.0

    def __or__(self, other: Error) -> Error:
        """Return the larger of each figure."""
        a, b, c, d = self
        e, f, g, h = other
        if a >= e and b >= f and c >= g and d >= h:
            return self
        return Error(a if a > e else e, b if b > f else f, c if c > g else g, d if d > h else h)


NONE = Error()


@dataclass(slots=True, eq=False)
class Code:
    """One call of a module, or the script around the models."""

    given: Error = NONE
    forward: float = 0.0
    """The largest error in its forward pass."""
    parent: Code | None = None
    has_children: bool = False
    kinked: bool = False
    latest: Pair | None = None
    """The last float tensor that it was given in the forward pass."""
    first: Entry | None = None
    terms: list[tuple[Pair, Error]] = field(default_factory=list)
    """In a port: the first and the last few float tensors that it was given."""


class Sources:
    """Tracks one rank. `maker` says who made an entry, and `passed` who gets it."""

    def __init__(self) -> None:
        self._weights: dict[Module, dict[str, Error]] = defaultdict(dict)
        self._earlier: dict[Module, Error] = {}
        """What each module's calls have had so far, for those that keep state."""
        self.trained_apart = False
        """Whether training has moved a weight differently in the two runs."""
        self._sizes: dict[Module, float] = {}
        self.script, self.everything, self.most_ever = Code(), NONE, NONE
        self.next_step()

    def next_step(self) -> None:
        """Forget the step's calls. The script may carry its results into the next."""
        self.carried, self.most_ever = self.script.forward, self.most_ever | self.everything
        self.script, self.everything, self.gradients = Code(), NONE, NONE
        self.outputs_are_fresh = False
        """Whether a model has given outputs since the last backward pass."""
        self._calls: dict[tuple[str | None, str | None, int], Code] = {}
        self._current: dict[Module, Code] = {}
        self._open: dict[Code, None] = {}
        self._called: set[Module] = set()
        self._unseen: set[Module] = set()
        self._lent: dict[Module, Error] = {}
        self.hidden: Counter[Module] = Counter()
        """How many modules ran unseen inside each one."""
        self._terms: dict[Module, float] = defaultdict(float)
        self._siblings: dict[tuple[str, Module], float] = defaultdict(float)
        self._modules: dict[Module, Error] = {}
        self._kinked: set[Module] = set()

    def preview(self, aligned: Alignment) -> None:
        """Note what later entries of the step tell about earlier ones."""
        unobserved = {*aligned.reference.unobserved, *aligned.candidate.unobserved}
        self._unseen |= {(item.model, item.name) for item in unobserved}
        for pair in aligned.pairs:
            entry = pair.entry
            if entry.kind == "output":
                self._called.add((entry.model, entry.module))
            elif (
                entry.kind in ("parameter", "parameter_gradient", "optimizer_gradient")
                and entry.digest
            ):
                key = entry.kind, self._holder(entry)
                if not entry.buffer:
                    self._siblings[key] = max(self._siblings[key], entry.digest.norm)
        for item in unobserved:
            if item.reason in ("not_called", "compiled"):
                self.hidden[self.seen_around((item.model, item.name.rpartition(".")[0]))] += 1

    def _holder(self, entry: Entry) -> Module:
        """Return the module that holds a weight. Under `depth` its entry names one around that."""
        inner = entry.model, entry.name.rpartition(".")[0]
        return inner if inner in self._unseen else (entry.model, entry.module)

    def seen_around(self, module: Module) -> Module:
        """Return the innermost module around this one, or itself, whose calls were seen."""
        model, path = module
        while path and (model, path) not in self._called:
            path = path.rpartition(".")[0]
        return model, path

    def weight_has(self, entry: Entry, error: Error) -> None:
        """Note a weight's error, for every module that uses it."""
        for owner in (entry.module, *(name.rpartition(".")[0] for name in entry.tied)):
            self._weights[entry.model, owner][entry.name] = error
            if (seen := self.seen_around((entry.model, owner)))[1] != owner:
                self._lent[seen] = self._lent.get(seen, NONE) | error._replace(unit=0.0)
        if not entry.buffer:
            self.everything |= error._replace(unit=0.0)

    def weights_of(self, module: Module) -> Error:
        """Return the error of a module's own weights, and of those that it uses unseen."""
        found = self._lent.get(module, NONE)
        for error in self._weights.get(module, {}).values():
            found |= error
        return found

    def earlier(self, module: Module) -> Error:
        """Return the most that a module's calls have had before, in any step."""
        return self._earlier.get(module, NONE)

    def activation_size(self, module: Module) -> float:
        """Return the root mean square of the last input that a module got."""
        return self._sizes.get(module, 0.0)

    def within_reach(self) -> Error:
        """Return the error of what the script, and the calls in progress, have been given."""
        found = self.script.given
        for call in self._open:
            found |= call.given
        return found

    def call_of(self, entry: Entry) -> Code:
        """Return the call whose boundary an entry lies on."""
        key, module = (entry.model, entry.module, entry.call), (entry.model, entry.module)
        if (call := self._calls.get(key)) is None:
            if len(self._calls) > _MOST_CALLS:
                self._calls = {
                    k: c for k, c in self._calls.items() if c.given.whole or c in self._open
                }
            parent = None
            if entry.caller is not None:
                parent = self._current.setdefault((entry.model, entry.caller), Code())
                parent.has_children = True
            started = self._current.get(module)  # by a child, if the call has no recorded input
            adopt = entry.kind == "output" and started is not None and started.parent is None
            call = self._calls[key] = started if adopt and started else Code()
            call.parent = parent or next(reversed(self._open), self.script)
            self._current[module] = call
            if entry.kind == "input":
                self._open[call] = None
        return call

    def maker(self, entry: Entry) -> tuple[Code, Module | None, Error]:
        """Return the code that made an activation or its gradient, that code's module, and the
        error that it has been given."""
        call = self.call_of(entry)
        inner = entry.kind in ("output", "input_gradient")
        code = call if inner else call.parent or self.script
        module = (entry.model, entry.module if inner else entry.caller)
        given = code.given
        if entry.kind == "gradient":  # the call may use its own output too
            given |= call.given._replace(unit=0.0)
        if module[1] is None:
            carried = Error(self.carried, self.carried, self.carried)
            return (
                code,
                None,
                given | self.script.given | (carried if entry.kind == "input" else NONE),
            )
        if entry.stateful:
            outer = code.parent.given if code.parent else NONE
            given |= (self.earlier(module) | outer)._replace(unit=0.0)
        if entry.extended:
            given |= self.everything._replace(unit=0.0)
        return code, module, given

    def passed(self, pair: Pair, error: Error, unit: float) -> None:
        """Hand an activation or its gradient on. `unit` is that of the code that made it."""
        entry = pair.entry
        call, module = self.call_of(entry), (entry.model, entry.module)
        outer, forward = call.parent or self.script, entry.kind in ("input", "output")
        maker, taker = (outer, call) if entry.kind in ("input", "gradient") else (call, outer)
        kinked = entry.kinked or bool(pair.candidate and pair.candidate.kinked)
        if unit > maker.given.unit and maker is not self.script:
            maker.given = maker.given._replace(unit=unit)
        maker.kinked |= kinked
        outermost = entry.caller is None and taker is outer
        for code in (taker, self.script) if outermost and outer is not self.script else (taker,):
            code.given |= error
            if forward:
                code.forward = max(code.forward, error.whole)
                if error.unit:
                    code.latest, code.first = pair, code.first or entry
                if error.unit and pair.ported:
                    code.terms.append((pair, error))
                    del code.terms[1:-_TERMS]
        if forward:
            self.everything |= error
            self._earlier[module] = self._earlier.get(module, NONE) | error
            if entry.kind == "input" and error.unit:
                self._sizes[module] = typical_element(entry)
            elif entry.kind == "output":
                self._open.pop(call, None)
                self.outputs_are_fresh |= outermost
                if call.kinked:
                    self._kinked.add(module)
        else:
            self.gradients |= error
            self.outputs_are_fresh = False
            if entry.kind == "gradient" and entry.digest:
                self._terms[module] = math.hypot(self._terms[module], entry.digest.norm)
        self._modules[module] = self._modules.get(module, NONE) | call.given

    def ran_unpaired(self, entry: Entry, unit: float) -> None:
        """Count a call that only one run made, or saw, as part of its caller's own code."""
        if entry.kind == "output" and (outer := self.call_of(entry).parent) is not None:
            weights = self.weights_of((entry.model, entry.module))
            outer.given |= weights._replace(unit=max(unit, weights.unit))
            outer.kinked |= entry.kinked

    def of_weight_gradient(self, entry: Entry) -> tuple[Error, list[Module]]:
        """Return the error behind a weight's gradient, and the seen modules that use the weight."""
        owners = (entry.module, *(name.rpartition(".")[0] for name in entry.tied))
        users = [self.seen_around((entry.model, owner)) for owner in owners]
        given = NONE
        for user in users:
            call = self._current.get(user)
            given |= self._modules.get(user, self.everything | self.gradients)
            given |= (call.given if call else NONE) | self.weights_of(user)
        return given, users

    def is_kinked(self, module: Module) -> bool:
        """Whether a module's own code has a gradient that jumps."""
        return module in self._kinked

    def natural_norm(self, entry: Entry) -> float:
        """Return the size of the terms that a weight or its gradient is made of. A bias before a
        normalisation has a gradient of zero in theory, so its own norm is no measure."""
        module = self._holder(entry)
        kind = entry.kind if entry.kind.endswith("gradient") else "parameter"
        call, terms = self._current.get(module), self._terms.get(module)
        if kind != "parameter_gradient" or not terms or call is None or call.has_children:
            vector = max(entry.shape, default=1) == entry.size
            return self._siblings[kind, module] if vector else 0.0
        if max(entry.shape, default=1) == entry.size or call.first is None:
            return terms
        return terms * typical_element(call.first) * math.sqrt(entry.size / max(entry.shape))


def typical_element(entry: Entry) -> float:
    """Return the root mean square of a tensor."""
    return entry.digest.norm / math.sqrt(entry.size) if entry.digest and entry.size else 0.0
