"""Which modules lose far more precision than their dtype explains.

The candidate is the program as it is. The reference is its replay in float32, in which each module
has the candidate's own inputs and weights.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from samerun.comparison.policy.limits import unit_roundoff
from samerun.comparison.result import STATUSES, Comparison, Culprit, Finding, Side
from samerun.core.dtypes import family
from samerun.core.entry import GRADIENT_KINDS, Entry
from samerun.core.operation import Operation
from samerun.core.precision import coarser, mantissa_bits
from samerun.core.run import Run
from samerun.core.text import count
from samerun.symptoms.births import BACKWARD, FORWARD, Birth, call_of, maker_of
from samerun.symptoms.lines import source_lines
from samerun.symptoms.precision_flow import ErrorFlow, Node
from samerun.symptoms.steps import SortedStep
from samerun.symptoms.thresholds import THRESHOLDS

Module = tuple[str, str]
_JUDGED = (*FORWARD, *BACKWARD, "loss")


@dataclass
class _Worst:
    """A module's largest error so far."""

    finding: Finding
    module_type: str | None
    operations: list[Operation]

    @property
    def order(self) -> tuple[bool, bool, float]:
        """A loss in the forward pass comes first, as it spoils the module's gradients too."""
        found = self.finding
        return found.status == "different", found.kind not in GRADIENT_KINDS, _error(found)


def judge_precision(comparison: Comparison, wide: Run, half: Run) -> Comparison:
    """Turn the plain comparison of the two runs into the answer of `precision`. Its `findings`
    have each module's largest error, worst first."""
    findings: dict[tuple[int, int], list[Finding]] = defaultdict(list)
    for found in comparison.findings:
        findings[found.rank, found.step].append(found)
    judge = _Judge()
    for rank, numbers in half.steps.items():
        for number in (n for n in numbers if wide.has_step(rank, n)):
            judge.read(wide, half, rank, number, findings[rank, number])
    ranked = sorted(judge.worst.items(), key=lambda item: item[1].order, reverse=True)
    faults = tuple(_culprit(*item) for item in ranked if item[1].finding.status == "different")
    listed = tuple(worst.finding for _, worst in ranked)
    unjudged = bool(comparison.cut_short or judge.unpaired or not judge.modules)
    verdict = "close" if judge.dtype else "identical"
    return replace(
        comparison, verdict="different" if faults else "inconclusive" if unjudged else verdict,  # type: ignore[arg-type]
        culprit=next(iter(faults), None), faults=faults, findings=listed,
        first=faults[0].finding if faults else None, first_inexact=next(iter(listed), None),
        counts=dict.fromkeys(STATUSES, 0) | Counter(found.status for found in listed)
        | {"identical": len(judge.modules - judge.worst.keys())},
        setup=(), before={}, region=None, hint=None, horizon=None, suggested_rename={},
        precision=judge.dtype or "float32", not_covered=list(judge.not_covered(half)),
    )  # fmt: skip


def lowest_precision(run: Run) -> str | None:
    """Return the lowest precision under float32 that a run computes in, if there is one."""
    dtypes = {
        dtype
        for _, _, step in run.iter_steps()
        for entry in step.entries
        for dtype in (entry.dtype, entry.computed_in, entry.precision)
    }
    dtypes |= {value.dtype for operation in run.operations for value in operation.results}
    lowest = None
    for dtype in dtypes & {"float16", "bfloat16"}:
        lowest = coarser(lowest, dtype)
    return lowest


class _Judge:
    def __init__(self) -> None:
        self.worst: dict[Module, _Worst] = {}
        self.modules: set[Module] = set()
        self.dtype: str | None = None
        self.unpaired: set[str] = set()
        self._excused: set[str] = set()
        self._cast: set[str] = set()

    def read(self, wide: Run, half: Run, rank: int, number: int, findings: list[Finding]) -> None:
        """Judge one step of one rank."""
        self.dtype = self.dtype or lowest_precision(half)
        step = SortedStep(rank, number, half.read_step(rank, number).entries)
        self.modules |= {(e.model or "", e.module or "") for e in step.of["output"]}
        if self.dtype is None:
            return
        self._cast |= {e.name for e in step.of["parameter"] if e.buffer and _is_half(e.dtype)}
        operations = (run.read_operations(rank, number) for run in (half, wide))
        flow = ErrorFlow(next(operations), next(operations), unit_roundoff(self.dtype))
        entries = {(e.kind, e.model, e.name, e.call): e for e in step.entries}
        for found in findings:
            entry = entries.get((found.kind, found.model, found.name, found.call))
            # A GradScaler's overflow is no loss of precision.
            if found.kind in _JUDGED and not (found.kind in BACKWARD and step.of["skipped"]):
                self._at_boundary(step, flow, found, entry)
        for origin, user in flow.losses:
            if user.phase == "forward" and user.model is not None:
                self._inside(step, flow, origin, user)

    def _at_boundary(
        self, step: SortedStep, flow: ErrorFlow, found: Finding, entry: Entry | None
    ) -> None:
        if entry is None or entry.digest is None or found.reference is None:
            self.unpaired |= {found.name} if found.kind == "output" else set()
            return
        if found.reason == "not_replayed" or family(entry.dtype or "") != "float":
            return
        if found.rel_l2 is None and found.reason != "nonfinite":
            return
        call = call_of(step, Birth(entry, code := maker_of(entry)))
        model, module = call[:2] if call and code else (call[0] if call else None, "")
        node = flow.maker_of(entry.digest.hash, entry.position)
        backward = found.kind in BACKWARD
        limit = flow.limit * (THRESHOLDS.gradient_loss if backward else 1)
        lost = _error(found) > limit and found.reason != "noise"
        other_data = code is None and entry.kind == "input" and not (node and node.origin)
        if lost and (other_data or (node.excused if node else entry.selects or entry.random)):
            self._excused.add(module or model or "")
            return
        if (
            lost
            and backward
            and (found.status != "different" or (module or model) in self._excused)
        ):
            return
        if backward and not lost:
            return
        found = structs.replace(found, status="different" if lost else "close", limit=limit)
        origin = node and (node.origin or node)
        blamed = flow.blamed(origin) if origin and lost else []
        self._note(step, (model or "", module), structs.replace(found, excess=None), blamed)

    def _inside(self, step: SortedStep, flow: ErrorFlow, origin: Node, user: Operation) -> None:
        """A table that the script has built counts for the module that uses it."""
        owner = origin.operation if origin.operation.model is not None else user
        module, value, error = owner.module or "", origin.value, origin.error or 0.0
        found = Finding(
            step.rank, step.number, "output", owner.model, f"the result of {origin.operation.name}",
            owner.call, module, "different", "values" if math.isfinite(error) else "nonfinite",
            Side("float32", value.shape), Side(value.dtype, value.shape),
            rel_l2=error if math.isfinite(error) else None, limit=flow.limit, estimated=True,
        )  # fmt: skip
        known = self.worst.get((owner.model or "", module))
        # A measured boundary says more than an estimate, unless it hides most of the loss.
        if known is None or known.order < (True, True, error / 2):
            self._note(step, (owner.model or "", module), found, flow.blamed(origin))

    def _note(
        self, step: SortedStep, module: Module, found: Finding, operations: list[Operation]
    ) -> None:
        types = (e.module_type for e in step.of["output"] if (e.model, e.module) == module)
        worst = _Worst(found, None, operations)
        if module not in self.worst or self.worst[module].order < worst.order:
            self.worst[module] = replace(worst, module_type=next(types, None))

    def not_covered(self, half: Run) -> Iterator[str]:
        """Yield what the verdict says nothing about."""
        if self.dtype is not None:
            steps = count(max(map(len, half.steps.values())), "step")
            yield f"Only {steps} ran. Values that grow later in training can lose more."
        if self.unpaired:
            yield f"In float32 the program made other calls, such as {min(self.unpaired)}."
        if self._excused:
            yield (
                f"{count(len(self._excused), 'module')}, such as {min(self._excused)}, had other "
                "random numbers, other data or another discrete choice in float32."
            )
        if self._cast:
            yield (
                f"{count(len(self._cast), 'buffer')} in half precision, such as {min(self._cast)}. "
                "Like a weight, a buffer that was only cast has its rounded values in both runs."
            )
        if half.coverage is not None:
            yield from (s for s in half.coverage.gaps if not s.startswith("It was stopped"))


def _culprit(module: Module, worst: _Worst) -> Culprit:
    found = worst.finding
    return Culprit(
        found.step, found.rank, *module, "backward" if found.kind in BACKWARD else "forward",
        worst.module_type, found, "identical", "identical",
        reason="overflow" if found.reason == "nonfinite" else None,
        lines=source_lines(worst.operations),
    )  # fmt: skip


def _error(found: Finding) -> float:
    return math.inf if found.reason == "nonfinite" else found.rel_l2 or 0.0


def _is_half(dtype: str | None) -> bool:
    return (mantissa_bits(dtype) or 52) < 23
