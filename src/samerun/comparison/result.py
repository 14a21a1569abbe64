"""The outcome of a comparison, as frozen data. Text and JSON are views of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from samerun.comparison.correspondence import Correspondence
from samerun.core import views
from samerun.core.entry import Kind
from samerun.core.inquiry import Inquiry
from samerun.core.operation import Divergence, SourceLine
from samerun.setup.changes import Change

Verdict = Literal["identical", "close", "different", "inconclusive"]
Status = Literal["close", "different", "missing", "extra", "unchecked"]
Cause = Literal["input", "parameter", "forward", "backward", "update", "structure"]
Reason = Literal[
    "values",
    "bits",
    "nonfinite",
    "shape",
    "dtype",
    "constant",
    "noise",
    "padding",
    "not_replayed",
    "gap",
    "near_limit",
    "absent",
    "no_step",
    "cut_short",
    "horizon",
    "tie",
]
Measure = Literal["whole", "row", "element", "scale", "row_scale", "update", "term"]
CulpritReason = Literal[
    "settings", "gradient", "state", "rule", "outside", "loss", "recompute", "random", "overflow",
    "tie", "compiler", "permuted",
]  # fmt: skip
Value = bool | int | float | str | None

STATUSES = ("identical", "close", "different", "missing", "extra", "unchecked")
DIFFERENCES = frozenset({"different", "missing", "extra"})


class Side(msgspec.Struct, frozen=True, gc=False):
    """What one run holds for a finding. `value` is the worst element, a constant or a gap's
    cause."""

    dtype: str | None
    shape: tuple[int, ...]
    value: Value = None


class Excess(msgspec.Struct, frozen=True, gc=False):
    """A measure of an error, and its limit. `row` is the place of the worst row."""

    measure: Measure
    value: float
    limit: float
    row: tuple[int, ...] | None = None


class Finding(msgspec.Struct, frozen=True, gc=False):
    """An entry that is not identical. Figures that could not be measured are None.

    Attributes:
        rank, step, kind, model, name, call: Which entry it is.
        status: `close`, `different`, `missing`, `extra` or `unchecked`.
        reason: What kind of difference it is, such as `values` or `shape`.
        max_abs, index: The worst element's error, and its place.
        rel_l2: The norm of the error over the norm of the reference.

    Example:
        >>> for path, loss in [("runs/a", 0.25), ("runs/b", 0.5)]:
        ...     with samerun.record(path):
        ...         samerun.log("loss", loss)
        >>> found = samerun.compare("runs/a", "runs/b").first
        >>> found.name, found.status, found.max_abs
        ('loss', 'different', 0.25)
    """

    rank: int
    step: int
    kind: Kind
    model: str | None
    name: str
    call: int
    module: str | None
    status: Status
    reason: Reason
    reference: Side | None
    candidate: Side | None
    max_abs: float | None = None
    index: tuple[int, ...] | None = None
    rel_l2: float | None = None
    rel_max: float | None = None
    """The worst element's error over the reference's largest magnitude."""
    cosine: float | None = None
    mismatches: int | None = None
    """Elements outside `rtol` and `atol` or, without those, elements that are not equal."""
    limit: float | None = None
    """What the default tolerance allows for `rel_l2`."""
    estimated: bool = False
    scale: float | None = None
    """The factor between the tensors, where the error is a change of scale."""
    excess: Excess | None = None
    """The measure that is furthest over its limit, if one is."""


@dataclass(frozen=True, slots=True)
class Culprit:
    """Where the difference starts.

    `finding` is the entry that shows it. `inputs` and `weights` say how those of the module
    compared, and are None where it has none, or they were not recorded.

    Attributes:
        step, rank, model, module: Where it is. The root module's path is empty.
        cause: `input`, `parameter`, `forward`, `backward`, `update` or `structure`.
        reason: A finer cause, such as `settings` for an update, or None.
        lines: Where both runs have its operations: up to three lines a side, likeliest first.

    Example:
        >>> import torch
        >>> for path, slope in [("runs/a", 0.1), ("runs/b", 0.2)]:
        ...     model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LeakyReLU(slope))
        ...     with samerun.record(path) as run:
        ...         _ = run.watch(model)(-torch.ones(4))
        >>> culprit = samerun.compare("runs/a", "runs/b").culprit
        >>> culprit.module, culprit.cause
        ('1', 'forward')
    """

    step: int
    rank: int
    model: str
    module: str
    cause: Cause
    module_type: str | None
    finding: Finding
    inputs: str | None = None
    weights: str | None = None
    reason: CulpritReason | None = None
    draws: tuple[bool, bool] = (False, False)
    """Whether the module's code drew random numbers, in the reference and in the candidate."""
    lines: tuple[SourceLine, ...] = ()
    divergence: Divergence | None = None
    candidate_module: str | None = None
    """The candidate's name for the module. None where the candidate only logs."""
    optimiser_error: float | None = None
    """Where a graph optimiser is to blame: the relative error that it gives the output."""


@dataclass(frozen=True, slots=True)
class Loss:
    """The relative error that a quantised module adds to the error that it was given."""

    model: str
    module: str
    error: float
    estimated: bool = False


@dataclass(frozen=True, slots=True)
class Horizon:
    """The first entry at which rounding and a fault can no longer be told apart. All before it is
    cleared."""

    finding: Finding
    reason: Literal["near_limit", "flipped", "drifted"]


@dataclass(frozen=True, slots=True)
class Region:
    """Where a tensor's error sits: at `index`, with None for an axis along which it spreads."""

    index: tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Hint:
    """The candidate's tensor matches once its axes are permuted, it is divided by `factor`, or
    its slices along the axis `shuffled` are put in another order."""

    axes: tuple[int, ...] | None = None
    factor: float | None = None
    shuffled: int | None = None


@dataclass(frozen=True, slots=True)
class Unseen:
    """A part of a model that at least one run did not observe. It does not sway the verdict."""

    model: str
    name: str
    reason: str
    run: Literal["reference", "candidate", "both"]


@dataclass(frozen=True, slots=True)
class Comparison:
    """The answer of `compare`. docs/comparing.md describes each field.

    Attributes:
        verdict: `identical`, `close`, `different` or `inconclusive`.
        culprit: The module where the difference starts, if it starts in a watched model.
        first: The first finding that is a difference.
        first_inexact: The first finding of any status.
        counts: How many entries have each status.
        findings: Every entry that is not identical, in execution order.
        setup: What differs between the objects and environments of the runs.
        not_covered: Sentences on what the verdict says nothing about.
        horizon: Where rounding and a fault can no longer be told apart, if anywhere.

    Example:
        >>> for path, loss in [("runs/a", 0.25), ("runs/b", 0.5)]:
        ...     with samerun.record(path):
        ...         samerun.log("loss", loss)
        >>> result = samerun.compare("runs/a", "runs/b")
        >>> result.verdict, result.exit_status, result.counts["different"]
        ('different', 1, 1)
    """

    verdict: Verdict
    culprit: Culprit | None
    first: Finding | None
    first_inexact: Finding | None
    counts: dict[str, int]
    findings: tuple[Finding, ...] = field(repr=False)
    setup: tuple[Change, ...] = field(default=(), repr=False)
    reference: str = ""
    candidate: str = ""
    exact: bool = False
    rtol: float | None = None
    atol: float | None = None
    before: dict[str, int] = field(default_factory=dict)
    """Entries per status that come before the culprit or, without one, before `first`."""
    region: Region | None = None
    replayed: bool = False
    faults: tuple[Culprit, ...] = field(default=(), repr=False)
    """In a replay, every module that differs on its own."""
    mixed_precision: bool = False
    hint: Hint | None = None
    suggested_rename: dict[str, str] = field(default_factory=dict)
    start: int = 0
    """The first step compared, where a run was resumed from a checkpoint."""
    later_steps: int = 0
    """The steps of a run that a comparison with a file leaves out."""
    commands: dict[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """The script and arguments of each run that `samerun record` made."""
    cut_short: dict[str, str] = field(default_factory=dict)
    unobserved: tuple[Unseen, ...] = field(default=(), repr=False)
    ignore: tuple[str, ...] = ()
    rename: dict[str, Any] = field(default_factory=dict, repr=False)
    world_sizes: dict[str, int] = field(default_factory=dict)
    gathered: bool = False
    """Whether each run's ranks were compared as one process."""
    across_ranks: bool = False
    """Whether these are the replicas of one run."""
    stopped: bool = False
    """Whether what follows the first difference was left out."""
    not_covered: list[str] = field(default_factory=list)
    horizon: Horizon | None = None
    noise: tuple[str, ...] = ()
    """The noise runs that were given."""
    children: tuple[int, ...] = ()
    """The ranks that stand for child processes."""
    causes: tuple[str, ...] = ()
    """From `samerun check`: what it has confirmed to make the program differ from itself."""
    alignment: Correspondence | None = field(default=None, repr=False)
    """With `align`: what was paired, and how."""
    suggests_align: bool = False
    """Whether a plain comparison paired so little that the runs seem not to be twins."""
    commit: str | None = None
    """From `explain` with `bisect`: the first commit that changes more than rounding."""
    inquiry: Inquiry | None = field(default=None, repr=False)
    shared_faults: tuple[str, ...] = ()
    """From `samerun diff`: where and what each fault is that `health` finds in both runs."""
    precision: str | None = None
    """From `precision`: the lowest dtype that the command computes in."""
    losses: tuple[Loss, ...] = field(default=(), repr=False)
    """The quantised modules, by the error that each adds, largest first."""
    not_torch: tuple[str, ...] = ()
    """The sides that have a model of another framework, which cannot be replayed or dithered."""

    @property
    def exit_status(self) -> int:
        """0 for `identical` and `close`, 1 for `different`, 2 for `inconclusive`."""
        return {"different": 1, "inconclusive": 2}.get(self.verdict, 0)

    def to_json(self) -> str:
        """Return strict JSON with the same keys as the attributes. NaN and infinity become null."""
        return msgspec.json.encode(self).decode()

    __str__ = views.as_text
    _repr_html_ = views.as_html
    save = views.save


class Mismatch(AssertionError):
    """Two runs were expected to be the same. `comparison` says how they are not.

    Args:
        comparison: The result, whose report becomes the error's message.

    Example:
        >>> try:
        ...     samerun.assert_same([1, 2], [1, 3])
        ... except samerun.Mismatch as mismatch:
        ...     print(mismatch.comparison.first.name)
        1
    """

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison)
        self.comparison = comparison
