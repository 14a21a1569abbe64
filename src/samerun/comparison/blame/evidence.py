"""What two runs' operations add to a culprit: its lines, and the code that ran in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.result import Comparison, Culprit, Finding
from samerun.core.operation import Operation
from samerun.core.run import Run
from samerun.setup.changes import Focus

if TYPE_CHECKING:
    from samerun.comparison.blame.lines import Evidence


def with_lines(
    culprit: Culprit,
    pair: Outcome,
    runs: Sequence[Run],
    findings: Sequence[Finding],
    twins: bool,
) -> tuple[Culprit, Focus]:
    """Return the culprit with its lines, if both runs have its operations, and what the ranking
    of setup changes needs to know of it."""
    entries = pair.reference, pair.candidate
    dtypes = {(e.dtype, e.precision, e.computed_in) for e in entries if e}
    focus = Focus(culprit.model, culprit.module, culprit.cause, culprit.reason, len(dtypes) > 1)
    if culprit.cause == "structure" or not all(r.coverage and r.coverage.ops for r in runs):
        return culprit, focus
    from samerun.comparison.blame.lines import Evidence, find_lines

    sides = []
    modules = culprit.module, culprit.module if twins else culprit.candidate_module
    for run, entry, module in zip(runs, entries, modules, strict=True):
        known = entry or pair.entry
        operations = run.read_operations(known.rank, known.step)
        if culprit.cause in ("input", "update") and known.step:  # a step ends at the next call
            earlier = run.read_operations(known.rank, known.step - 1)
            operations = [*(one for one in earlier if one.module is None), *operations]
        inside = culprit.cause in ("forward", "backward") and culprit.reason != "loss"
        sides.append(Evidence(operations, entry, module if inside else None))
    if not all(_covers(side) for side in sides):
        return culprit, focus
    found = culprit.finding
    lines, divergence = find_lines(
        sides[0], sides[1], found.rel_l2, _drift(found, findings), "gradient" in found.kind, twins
    )
    ran = (one for side in sides for one in side.operations if _is_inside(one, side.module))
    running = {line for operation in ran for line in operation.stack}
    focus = focus._replace(
        ran=frozenset(line.function.rpartition(".")[2] for line in running),
        blamed=tuple(line.text for line in lines if line.side == "candidate" and line.text),
        arguments=divergence.arguments if divergence else None,
    )
    return replace(culprit, lines=lines, divergence=divergence), focus


def compiled_in(comparison: Comparison) -> set[str]:
    """Return the sides, of `reference`, `candidate` and `both`, that ran compiled code."""
    return {item.run for item in comparison.unobserved if item.reason == "compiled"}


def with_compiler(comparison: Comparison) -> Comparison:
    """Blame the compiler where one command, with one setup, was compiled in one run only."""
    culprit, commands = comparison.culprit, list(comparison.commands.values())
    one_program = len(commands) == 2 and commands[0] == commands[1] and not comparison.setup
    if not (culprit and one_program and culprit.cause in ("forward", "backward")):
        return comparison
    inside = any(
        item.reason == "compiled" and item.run != "both" and item.model == culprit.model
        and (not culprit.module or f"{item.name}.".startswith(f"{culprit.module}."))
        for item in comparison.unobserved
    )  # fmt: skip
    return (
        replace(comparison, culprit=replace(culprit, reason="compiler")) if inside else comparison
    )


def _covers(side: Evidence) -> bool:
    """A module that only passes a child's result on has no operation of its own."""
    return any(_is_inside(operation, side.module) for operation in side.operations)


def _is_inside(operation: Operation, module: str | None) -> bool:
    if module is None or operation.module is None:
        return module is None
    return not module or f"{operation.module}.".startswith(f"{module}.")


def _drift(found: Finding, findings: Sequence[Finding]) -> float:
    """Return how far apart the activations were just before `found`."""
    errors = []
    for earlier in findings:
        if earlier is found:
            break
        alike = earlier.kind in ("input", "output", "gradient") and earlier.status == "close"
        if alike and (earlier.step, earlier.rank) == (found.step, found.rank):
            errors.append(earlier.rel_l2 or 0.0)
    return max(errors[-4:], default=0.0)
