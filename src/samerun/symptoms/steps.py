"""One rank's step, sorted once for all the checks."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from samerun.comparison.measure.masks import MASK_BELOW, MASK_OVER_REST
from samerun.core.dtypes import Array, from_bytes
from samerun.core.entry import Entry
from samerun.symptoms.cures import CURES
from samerun.symptoms.result import Phase, Severity, Symptom, SymptomKind

Site = tuple[str, str | None, str]
"""An entry's kind, model and name, which stay the same from step to step."""
WeightKey = tuple[str | None, str]


class SortedStep:
    """A step's entries, or a stretch of a very long step's.

    Attributes:
        of: The entries of each kind, in execution order.
        nonfinite: The entries that hold a NaN or an infinity.
    """

    def __init__(self, rank: int, number: int, entries: list[Entry], whole: bool = True) -> None:
        self.rank, self.number, self.entries, self.whole = rank, number, entries, whole
        self.of: dict[str, list[Entry]] = defaultdict(list)
        self.nonfinite: list[Entry] = []
        for entry in entries:
            self.of[entry.kind].append(entry)
            if entry.digest is not None and entry.digest.nonfinite:
                self.nonfinite.append(entry)

    @cached_property
    def loss_scale(self) -> float | None:
        """The factor by which a GradScaler multiplied the loss, if one did."""
        return next((number_in(e) for e in self.of["loss_scale"] if e.inline), None)

    @cached_property
    def losses(self) -> list[float]:
        """The scalars that `backward` was called on, without a GradScaler's scale."""
        return [number_in(e) / (self.loss_scale or 1) for e in self.of["loss"] if e.inline]

    @property
    def has_backward(self) -> bool:
        """Whether a backward pass was seen."""
        return bool(self.of["loss"] or self.of["gradient"] or self.of["parameter_gradient"])


def inline_array(entry: Entry) -> Array:
    """Return the values that an entry holds itself. Those need no file, so this works while the
    step is still being recorded."""
    assert entry.inline is not None and entry.dtype is not None
    return from_bytes(entry.inline, entry.dtype, entry.shape, 0, len(entry.inline))


def number_in(entry: Entry) -> float:
    """Return the value of an entry that is a single number."""
    return float(inline_array(entry).real.reshape(-1)[0])


def site_of(entry: Entry) -> Site:
    """Return what identifies an entry across steps and calls."""
    return entry.kind, entry.model, entry.name


def magnitude(entry: Entry) -> float:
    """Return the largest finite magnitude in a tensor, leaving out a mask such as -1e9."""
    if (digest := entry.digest) is None:
        return 0.0
    low, high = digest.low, abs(digest.high)
    if -low <= high or (low <= MASK_BELOW and -low > MASK_OVER_REST * high):
        return high
    return -low


def is_within(module: str | None, ancestor: str) -> bool:
    """Whether a module's path is `ancestor`, or lies below it."""
    return module is not None and (not ancestor or f"{module}.".startswith(f"{ancestor}."))


def symptom_at(
    entry: Entry, kind: SymptomKind, severity: Severity, phase: Phase, reason: str, seen: str,
    **changes: Any,
) -> Symptom:  # fmt: skip
    """Return a symptom with the place of `entry`, and the cure for its reason."""
    place = {
        "step": entry.step, "module": entry.module or "", "model": entry.model,
        "module_type": entry.module_type, "rank": entry.rank, "ranks": (entry.rank,),
        "call": entry.call, "position": entry.position, "names": (entry.name,),
    }  # fmt: skip
    return Symptom(
        kind=kind, severity=severity, phase=phase, reason=reason, seen=seen,
        cure=CURES[kind, reason], **{**place, **changes},
    )  # fmt: skip


_LABELS = {
    "gradient": "the gradient of {}",
    "input_gradient": "the gradient of {}",
    "parameter_gradient": "the gradient of {}",
    "optimizer_gradient": "the optimizer's gradient of {}",
    "optimizer_state": "the optimizer's state for {}",
    "value": "the logged {}",
    "loss": "the {}",
}


def label(entry: Entry) -> str:
    """Name an entry within a sentence, as in "the gradient of fc.output"."""
    name = f"{entry.model}.{entry.name}" if entry.model and not entry.module else entry.name
    return _LABELS.get(entry.kind, "{}").format(name)
