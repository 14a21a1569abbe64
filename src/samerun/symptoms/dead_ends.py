"""Why a trainable weight got no gradient in a step, from the calls around it."""

from collections import defaultdict
from typing import Literal

from samerun.core.dtypes import family
from samerun.core.entry import Entry
from samerun.symptoms.steps import SortedStep

Cause = Literal["not_called", "not_used", "side_output", "bypassed", "cut"]
Module = tuple[str | None, str | None]


class DeadEnds:
    """The calls of one step that has a backward pass, and which of them it reached."""

    def __init__(self, step: SortedStep) -> None:
        self._reached = {(e.model, e.name, e.call) for e in step.of["gradient"]}
        self._learning = {(e.model, e.module) for e in step.of["parameter_gradient"]}
        self._outputs: dict[Module, list[Entry]] = defaultdict(list)
        self._inner: dict[Module, list[Entry]] = defaultdict(list)
        for entry in self._without_evaluation(step.of["output"]):
            self._outputs[entry.model, entry.module].append(entry)
            if entry.caller is not None:
                self._inner[entry.model, entry.caller].append(entry)

    def _without_evaluation(self, outputs: list[Entry]) -> list[Entry]:
        """Leave out a model's passes that no backward pass followed, if it has others."""
        passes: list[list[Entry]] = []
        open_passes: dict[str | None, list[Entry]] = {}
        for entry in outputs:
            own = open_passes.get(entry.model)
            ended = own and own[-1].caller is None
            if not own or (ended and (own[-1].module, own[-1].call) != (entry.module, entry.call)):
                own = open_passes[entry.model] = []
                passes.append(own)
            own.append(entry)
        trained = [any(map(self._is_reached, own)) for own in passes]
        # A script may call a model's parts one after the other, and each is then a pass.
        roots = {_root(own) for own, yes in zip(passes, trained, strict=True) if yes}
        kept = (
            own for own, yes in zip(passes, trained, strict=True) if yes or _root(own) not in roots
        )
        return [entry for own in kept for entry in own]

    def cause(self, weight: Entry) -> tuple[Cause, str]:
        """Return why a weight got no gradient, and the outermost module that got none with it."""
        module = weight.model, weight.module
        outputs = [entry for entry in self._outputs.get(module, ()) if entry.size]
        if not outputs:
            return "not_called", weight.module or ""
        if self._is_live(module) or module in self._learning:
            # A pretrained model keeps weights for other tasks, such as a mask token.
            alone = module not in self._inner and module not in self._learning
            return "bypassed" if alone else "not_used", weight.module or ""
        last = outputs[-1]
        while last.caller is not None and not self._is_live((last.model, last.caller)):
            if not (above := self._outputs.get((last.model, last.caller))):
                break
            last = above[-1]
        return "side_output" if self._is_side_output(last) else "cut", last.module or ""

    def _is_reached(self, output: Entry) -> bool:
        return (output.model, output.name, output.call) in self._reached

    def _is_live(self, module: Module) -> bool:
        entries = (*self._outputs.get(module, ()), *self._inner.get(module, ()))
        return any(map(self._is_reached, entries))

    def _is_side_output(self, output: Entry) -> bool:
        """Whether its caller returns it beside what the loss uses, as BERT does its pooler's."""
        caller = output.model, output.caller
        returned = self._outputs.get(caller, [])
        spare = [
            e for e in returned if not self._is_reached(e) and family(e.dtype or "") == "float"
        ]
        if not spare or not self._is_live(caller):
            return False
        own = {e.digest.hash for e in self._outputs[output.model, output.module] if e.digest}
        if any(e.digest and e.digest.hash in own for e in spare):
            return True
        # It may have been through more code. A cut, though, has live modules after it.
        later = (e for e in self._inner[caller] if e.position > output.position)
        return not any(map(self._is_reached, later))


def _root(outputs: list[Entry]) -> Module:
    return outputs[-1].model, outputs[-1].module
