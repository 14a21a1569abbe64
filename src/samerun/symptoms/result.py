"""What `health` finds, as frozen data. Text, JSON and the page are views of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import msgspec

from samerun.core import views
from samerun.core.operation import SourceLine

SymptomKind = Literal["nonfinite", "not_optimized", "lost_update", "no_gradient", "spike"]
KINDS: tuple[SymptomKind, ...] = get_args(SymptomKind)
Severity = Literal["fault", "note"]
Phase = Literal["forward", "backward", "update"]
PHASES: tuple[Phase, ...] = get_args(Phase)


@dataclass(frozen=True, slots=True)
class Growth:
    """How the largest magnitude rose towards an overflow: that of the tensor `name` from step to
    step or, where `name` is None, from tensor to tensor within the pass."""

    name: str | None
    places: tuple[str, ...]
    peaks: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Symptom:
    """One thing that is wrong with a run, or that may be.

    Attributes:
        kind: `nonfinite`, `not_optimized`, `lost_update`, `no_gradient` or `spike`.
        severity: `fault`, or `note` for something that healthy runs also show.
        step, phase: When it first shows. The phase is `forward`, `backward` or `update`.
        model, module: Where. The path is empty for the root module, and for the script's own code.
        reason: A finer kind, such as `overflow`.
        seen, cure: What was seen, and what usually cures it.
        lines: The lines of source that made it, likeliest first, if the run has operations.
        steps: In how many steps it shows.
        ranks: The ranks that show it.
        names: The tensors or weights that show it.
        growth: How the values grew towards an overflow.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", float("nan"))
        >>> (symptom,) = samerun.health("runs/a").symptoms
        >>> symptom.kind, symptom.severity, symptom.step
        ('nonfinite', 'fault', 0)
    """

    kind: SymptomKind
    severity: Severity
    step: int
    module: str
    phase: Phase
    reason: str
    seen: str
    cure: str
    model: str | None = None
    module_type: str | None = None
    rank: int = 0
    """The lowest of `ranks`."""
    ranks: tuple[int, ...] = ()
    call: int = 0
    position: int = 0
    """The place in its step of the entry that shows it."""
    steps: int = 1
    names: tuple[str, ...] = ()
    lines: tuple[SourceLine, ...] = ()
    operation: str | None = None
    """A sentence on the operation at the first line, and on the values that it was given."""
    growth: tuple[Growth, ...] = ()
    kept: bool = False
    """Whether the run holds the call's inputs and weights in full, for `samerun isolate`."""


@dataclass(frozen=True, slots=True)
class History:
    """The lowest rank that trained, in at most a few hundred columns of steps. A column holds the
    largest figure of its steps, NaN if one is not finite, and None if there is none."""

    rank: int = 0
    steps: tuple[int, ...] = ()
    """The first step of each column."""
    loss: tuple[float | None, ...] = ()
    gradient_norms: dict[str, list[float | None]] = field(default_factory=dict)
    """By module, without a GradScaler's scale. The whole run's stands under `TOTAL`."""
    update_sizes: dict[str, list[float | None]] = field(default_factory=dict)
    """By module: the norm of the weights' change over the norm of the weights."""


TOTAL = ""


@dataclass(frozen=True, slots=True)
class Health:
    """The answer of `health`. docs/health.md describes each field.

    Attributes:
        symptoms: Faults first, and then in the order of the run.
        checked: The kinds of symptom that were looked for.
        not_checked: For each of the others, why it could not be.
        not_covered: Sentences on what else the answer says nothing about.
        cut_short: Why the run did not finish, if it did not.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", 0.25)
        >>> result = samerun.health("runs/a")
        >>> result.symptoms, result.checked, result.exit_status
        ((), ('nonfinite',), 0)
    """

    symptoms: tuple[Symptom, ...]
    checked: tuple[SymptomKind, ...]
    not_checked: dict[str, str] = field(default_factory=dict)
    not_covered: list[str] = field(default_factory=list)
    run: str | None = None
    """The run's folder, unless that was temporary."""
    command: tuple[str, ...] = ()
    rerun: str | None = None
    """For a folder that `samerun record` made, a command that `health` can run to name lines."""
    steps: int = 0
    world_size: int = 1
    children: tuple[int, ...] = ()
    """The ranks that stand for child processes."""
    skipped_steps: int = 0
    """The steps that a GradScaler skipped."""
    cut_short: str | None = None
    output: str = field(default="", repr=False)
    """The last output of a command that failed."""
    history: History = field(default_factory=History, repr=False, compare=False)

    @property
    def faults(self) -> tuple[Symptom, ...]:
        """The symptoms that healthy runs do not show."""
        return tuple(symptom for symptom in self.symptoms if symptom.severity == "fault")

    @property
    def exit_status(self) -> int:
        """1 if there is a fault, 2 if nothing could be checked, and otherwise 0."""
        return 1 if self.faults else 0 if self.checked else 2

    def to_json(self) -> str:
        """Return strict JSON with the same keys as the attributes, apart from `history`."""
        fields = msgspec.to_builtins(replace(self, history=History()))
        del fields["history"]
        return msgspec.json.encode(fields).decode()

    __str__ = views.as_text
    _repr_html_ = views.as_html
    save = views.save
