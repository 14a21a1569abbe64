"""Leading a symptom to its line of source, through the operations of its step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samerun.core.entry import Entry
from samerun.core.operation import Operation, SourceLine, Value
from samerun.core.run import Run
from samerun.core.text import short
from samerun.symptoms.cures import CURES
from samerun.symptoms.result import Symptom

SIDE = "candidate"
"""A run with no reference is the one under test."""
MOST_LINES = 3
IN_SCRIPT = frozenset({"data", "loss", "logged", "clipping", "outside"})
"""The reasons of a NaN that is born outside any module."""
_POLES = ("div", "log", "rsqrt", "reciprocal", "pow", "atanh", "erfinv", "tan", "xlogy", "digamma")
"""Operators that give an infinity for a small operand. For any other, one is an overflow."""


def can_have_lines(symptom: Symptom) -> bool:
    """Whether an operation in the user's code makes this symptom."""
    if symptom.kind == "nonfinite":
        return symptom.reason not in ("weight", "optimizer")
    return symptom.kind == "spike" or symptom.reason in ("cut", "bypassed")


def steps_of_lines(run: Run, symptom: Symptom) -> list[int]:
    """Return the steps whose operations it takes. Under `samerun record` a step begins at the
    model's call, so the script has prepared it in the step before."""
    before = [number for number in run.steps[symptom.rank] if number < symptom.step][-1:]
    return [*before * (symptom.reason in ("data", "outside")), symptom.step]


def with_lines(run: Run, symptoms: Sequence[Symptom]) -> Iterator[Symptom]:
    """Yield the symptoms, with lines where the run has their operations. Each step is read once if
    they come in the order of the run."""
    place, operations, entries = None, list[Operation](), dict[int, Entry]()
    for symptom in symptoms:
        if not can_have_lines(symptom):
            yield symptom
            continue
        if place != (place := (symptom.rank, steps_of_lines(run, symptom))):
            operations = [o for step in place[1] for o in run.read_operations(symptom.rank, step)]
            step = run.read_step(symptom.rank, symptom.step).entries if operations else []
            entries = {entry.position: entry for entry in step}
        entry = entries.get(symptom.position)
        if entry is None or entry.digest is None:
            yield symptom
        elif symptom.kind == "no_gradient":
            yield replace(symptom, lines=source_lines(_cut(operations, symptom, entry.digest.hash)))
        elif symptom.kind == "spike":
            own = _own(operations, symptom, symptom.reason == "data" or _is_from_loss(entry))
            own = [o for o in own if o.phase == symptom.phase and o.operands and o.results]
            yield replace(symptom, lines=source_lines(sorted(own, key=_gain)[-1:]))
        else:
            in_script = symptom.reason in IN_SCRIPT or _is_from_loss(entry)
            yield _with_birth(symptom, _own(operations, symptom, in_script), entry.digest.hash)


def source_lines(operations: Sequence[Operation], side: str = SIDE) -> tuple[SourceLine, ...]:
    """Return the lines of these operations, each once. A custom `backward` is followed by the line
    that called its `forward`."""
    found: dict[tuple[str, int], SourceLine] = {}
    for operation in operations:
        for line in filter(None, (operation.line, operation.forward_line)):
            name = operation.node or operation.name
            found.setdefault(
                (line.file, line.line), SourceLine(side, line.file, line.line, name, line.text)
            )
    return tuple(found.values())[:MOST_LINES]


def _is_from_loss(entry: Entry) -> bool:
    return entry.kind == "gradient" and entry.caller is None


def _own(operations: list[Operation], symptom: Symptom, in_script: bool) -> list[Operation]:
    """Return the operations of the symptom's own code, up to the entry that shows it."""
    code = (None, None) if in_script else (symptom.model, symptom.module)
    end = symptom.step, symptom.position
    return [o for o in operations if (o.model, o.module) == code and (o.step, o.position) <= end]


def _with_birth(symptom: Symptom, operations: list[Operation], hash: str) -> Symptom:
    chain = _chain(operations, hash)
    if not chain:
        return symptom
    birth, others = chain[-1], []
    if _writes_mask(birth):  # the fault lies where the mask turns into something else
        birth = next((o for o in reversed(chain) if not all(map(_is_mask, _flawed(o)))), birth)
        others = [chain[-1]]
    symptom = replace(symptom, lines=source_lines([birth, *others]), operation=_deed(birth))
    if symptom.reason in ("computed", "derivative") and birth is not chain[-1]:
        return replace(symptom, reason="masked", cure=CURES["nonfinite", "masked"])
    if symptom.reason in ("computed", "derivative") and _overflows(birth):
        return replace(symptom, reason="overflow", cure=CURES["nonfinite", "overflow"])
    return symptom


def _chain(operations: list[Operation], hash: str) -> list[Operation]:
    """Return the operations that non-finite values went through, from the last to the first."""
    flawed = [operation for operation in operations if _flawed(operation)]
    makers = [o for o in flawed if any(value.digest.hash == hash for value in o.results)]
    chain = (makers or flawed)[-1:]
    at = flawed.index(chain[0]) if chain else 0
    # Walking back, the first to have made a wanted value is the one that it came from.
    for operation in reversed(flawed[:at]):
        given = [value for value in chain[-1].operands if value.digest.nonfinite]
        wanted = {v.digest.hash for v in [v for v in given if not _is_mask(v)] or given}
        if any(value.digest.hash in wanted for value in operation.results):
            chain.append(operation)
    return chain


def _flawed(operation: Operation) -> list[Value]:
    return [value for value in operation.results if value.digest.nonfinite]


def _is_mask(value: Value) -> bool:
    kinds = value.digest.nonfinite_kinds
    return kinds is not None and not (kinds[0] or kinds[1])


def _writes_mask(operation: Operation) -> bool:
    """Whether its -inf is a constant, or came into the module, and was not computed."""
    given = "inf" in operation.arguments or any(v.digest.nonfinite for v in operation.operands)
    return given and all(map(_is_mask, _flawed(operation)))


def _overflows(operation: Operation) -> bool:
    kinds = [value.digest.nonfinite_kinds or (0, 0, 0) for value in _flawed(operation)]
    has_zero = any(v.digest.low <= 0 <= v.digest.high for v in operation.operands)
    squares = operation.name == "pow" and "exponent=-" not in operation.arguments
    pole = operation.name.startswith(_POLES) and not squares and has_zero
    given = "inf" in operation.arguments or any(v.digest.nonfinite for v in operation.operands)
    return any(above or below for _, above, below in kinds) and not (pole or given)


def _deed(operation: Operation) -> str:
    name = f"{operation.name}, in {operation.node}" if operation.node else operation.name
    ranges = [
        short(d.low) if d.low == d.high else f"{short(d.low)} to {short(d.high)}"
        for d in (value.digest for value in operation.operands[:3] if value.size)
    ]
    given = f", on values of {' and of '.join(ranges)}" if ranges else ""
    return f"The operation is {name}{given}."


def _gain(operation: Operation) -> float:
    given = max(value.digest.peak for value in operation.operands)
    return max(value.digest.peak for value in operation.results) / (given or math.inf)


def _cut(operations: list[Operation], symptom: Symptom, weight: str) -> list[Operation]:
    """Follow a weight forward, to the first use of its results that autograd does not follow."""
    makers: dict[str, Operation | None] = {}
    detached: dict[str, Operation] = {}
    last: list[Operation] = []
    for operation in operations:
        if operation.phase != "forward":
            continue
        if not makers and (operation.model, operation.module) == (symptom.model, symptom.module):
            makers[weight] = None
        used = [value for value in operation.operands if value.digest.hash in makers]
        if used and operation.name == "detach":  # autograd does this too, for what it saves
            detached[used[0].digest.hash] = operation
        elif loose := [value.digest.hash for value in used if not value.tracked]:
            found = (detached.get(loose[0]), makers[loose[0]], operation)
            return [each for each in found if each is not None]
        elif used:
            makers |= {value.digest.hash: operation for value in operation.results}
            last = [operation]
    ends = (detached.get(value.digest.hash) for operation in last for value in operation.results)
    return [*filter(None, ends), *last]
