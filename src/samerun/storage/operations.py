"""The files that hold a run's operations. Lines, stacks and digests are stored once in each."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct, structs

from samerun.core.entry import Count
from samerun.core.errors import FormatError
from samerun.core.operation import Line, Operation, Value
from samerun.storage.documents import read_document, write_document

T = TypeVar("T")

FOLDER = "operations"
PART_OPERATIONS = 5_000
_PART = re.compile(r"step(\d{1,18})-(\d{1,9})\.json")
_LINES = ("line", "made_at", "forward_line")
_STACKS = ("stack", "construction")
_VALUES = ("operands", "results", "inner")


class _Stored(Struct, omit_defaults=True, kw_only=True):
    """An `Operation`, with indices into its part's tables."""

    name: str
    phase: Literal["forward", "backward"] = "forward"
    number: Count = 0
    position: Count = 0
    model: str | None = None
    module: str | None = None
    call: Count = 0
    arguments: str = ""
    node: str = ""
    forward: Count | None = None
    stack: Count = 0
    construction: Count = 0
    line: Count | None = None
    made_at: Count | None = None
    forward_line: Count | None = None
    operands: tuple[Count, ...] = ()
    results: tuple[Count, ...] = ()
    inner: tuple[Count, ...] = ()


class _Part(Struct):
    lines: list[Line]
    stacks: list[tuple[Count, ...]]
    values: list[Value]
    operations: list[_Stored]


def write_operations(home: Path, step: int, index: int, operations: Sequence[Operation]) -> None:
    """Write the `index`th part of a step's operations into a rank's folder."""
    lines, stacks, values = dict[Line, int](), dict[tuple[int, ...], int](), dict[Value, int]()
    stored = []
    for operation in operations:
        fields = structs.asdict(operation)
        del fields["rank"], fields["step"]
        for name in _STACKS:
            fields[name] = _index(stacks, tuple(_index(lines, line) for line in fields[name]))
        fields |= {name: _index(lines, fields[name]) for name in _LINES if fields[name]}
        fields |= {name: tuple(_index(values, v) for v in fields[name]) for name in _VALUES}
        stored.append(_Stored(**fields))
    (home / FOLDER).mkdir(exist_ok=True)
    part = _Part(list(lines), list(stacks), list(values), stored)
    write_document(home / FOLDER / f"step{step}-{index}.json", part)


def list_operations(home: Path) -> dict[int, list[Path]]:
    """Return the files of each step of a rank that has operations."""
    folder, steps = home / FOLDER, dict[int, list[Path]]()
    matches = filter(None, map(_PART.fullmatch, os.listdir(folder) if folder.is_dir() else ()))
    for step, _, name in sorted((int(m[1]), int(m[2]), m[0]) for m in matches):
        steps.setdefault(step, []).append(folder / name)
    return steps


def read_operations(path: Path, rank: int, step: int) -> list[Operation]:
    """Read one of the files that `list_operations` names."""
    part, operations = read_document(path, _Part), []
    try:
        stacks = [tuple(part.lines[at] for at in stack) for stack in part.stacks]
        for stored in part.operations:
            fields = structs.asdict(stored)
            fields |= {n: stacks[fields[n]] for n in _STACKS}
            fields |= {n: part.lines[fields[n]] for n in _LINES if fields[n] is not None}
            fields |= {n: tuple(part.values[at] for at in fields[n]) for n in _VALUES}
            operations.append(Operation(rank=rank, step=step, **fields))
    except IndexError as error:
        raise FormatError(f"{path} is damaged: an operation names what it lacks") from error
    return operations


def _index(table: dict[T, int], item: T) -> int:
    return table.setdefault(item, len(table))
