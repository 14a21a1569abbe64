"""The loss, gradient norms and update sizes of a run, in a bounded number of columns."""

import math
from collections import defaultdict
from collections.abc import Sequence

from samerun.comparison.measure.sketches import distance
from samerun.core.entry import Entry
from samerun.symptoms.result import TOTAL, History
from samerun.symptoms.steps import SortedStep, number_in

COLUMNS = 300

Row = list[float | None]


def row_name(model: str | None, module: str | None) -> str:
    """Name a module's row. The usual single model is left out of the name."""
    if not module:
        return model or "model"
    return module if model == "model" else f"{model}: {module}"


class HistoryBuilder:
    """Reads the steps `numbers` of one rank in order."""

    def __init__(self, rank: int, numbers: Sequence[int]) -> None:
        self._rank, self._width = rank, max(math.ceil(len(numbers) / COLUMNS), 1)
        self._columns = {number: at // self._width for at, number in enumerate(numbers)}
        self._starts = tuple(numbers[:: self._width])
        self._loss = self._row()
        self._gradients: dict[str, Row] = defaultdict(self._row)
        self._updates: dict[str, Row] = defaultdict(self._row)
        self._earlier: tuple[int, list[Entry]] = (0, [])

    def _row(self) -> Row:
        return [None] * len(self._starts)

    def read(self, step: SortedStep) -> None:
        """Take the next step."""
        column = self._columns[step.number]
        for entry in step.of["parameter"] if not self._gradients else ():
            if entry.trainable:  # in the model's order, and with those that never get a gradient
                self._gradients[row_name(entry.model, entry.module)] = self._row()
        if losses := step.losses or _logged_losses(step):
            _raise(self._loss, column, sum(losses) / len(losses))
        norms: dict[str, float] = defaultdict(float)
        for entry in {(e.model, e.name): e for e in step.of["parameter_gradient"]}.values():
            # A step that a GradScaler skips is a gap, and no NaN.
            if entry.digest is not None and not step.of["skipped"]:
                norm = math.nan if entry.digest.nonfinite else entry.digest.norm
                for name in (row_name(entry.model, entry.module), TOTAL):
                    norms[name] = math.hypot(norms[name], norm / (step.loss_scale or 1))
        highest = {name: _raise(self._gradients[name], column, n) for name, n in norms.items()}
        # Sketches cost a read, so a column takes only the steps that set its largest gradient.
        if step.of["update"]:
            if highest.get(TOTAL, self._updates[TOTAL][column] is None):
                self._add_updates(column, step.of["optimizer_weight"], step.of["update"])
            self._earlier = column, []
        else:  # a hand-written update, or an early release: the next step's weights show it
            self._add_updates(*self._earlier, step.of["parameter"])
            self._earlier = column, step.of["parameter"] if highest.get(TOTAL) else []

    def _add_updates(self, column: int, before: list[Entry], after: list[Entry]) -> None:
        known = {(e.model, e.name): e for e in reversed(before) if not e.buffer}
        changes, sizes = defaultdict[str, float](float), defaultdict[str, float](float)
        for new in {(e.model, e.name): e for e in after}.values() if known else ():
            old = known.get((new.model, new.name))
            if old and old.digest and new.digest and old.shape == new.shape:
                same = old.digest.hash == new.digest.hash
                change = math.nan if new.digest.nonfinite else 0.0 if same else distance(old, new)
                for name in (row_name(new.model, new.module), TOTAL):
                    changes[name] = math.hypot(changes[name], change)
                    sizes[name] = math.hypot(sizes[name], max(old.digest.norm, new.digest.norm))
        for name, change in changes.items():
            _raise(self._updates[name], column, change / (sizes[name] or 1))

    def finish(self) -> History:
        """Return the history of the steps so far."""
        return History(
            self._rank, self._starts, tuple(self._loss), dict(self._gradients), dict(self._updates)
        )


def _logged_losses(step: SortedStep) -> list[float]:
    """Without a recorded `backward`, chart what the script logged as `loss`."""
    return [number_in(e) for e in step.of["value"] if e.name == "loss" and e.inline and e.size == 1]


def _raise(row: Row, column: int, value: float) -> bool:
    """Put a figure into a column unless that holds a larger one, and return whether it went in."""
    known = row[column]
    if known is not None and (math.isnan(known) or value <= known):
        return False
    row[column] = value if math.isfinite(value) else math.nan
    return True
