"""Setups and their changes, as text."""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from samerun.core.description import Setup, Table, link_target
from samerun.core.text import plain
from samerun.setup.changes import Change

_CHANGES_SHOWN = 4
_DIFF_LINES = 6


def shown(value: Any) -> str:
    """Give a described value on one line. Another table appears as `@id`."""
    if (target := link_target(value)) is not None:
        return f"@{target}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(shown, value)) + "]"
    return str(value) if value != "" else "''"


def source_diff(change: Change, context: int = 0) -> list[str] | None:
    """Return the lines that differ, or None where the values are not text of several lines."""
    sides = change.reference, change.candidate
    if not all(isinstance(side, str) for side in sides) or not any("\n" in side for side in sides):
        return None
    lines = difflib.unified_diff(
        sides[0].splitlines(), sides[1].splitlines(), n=context, lineterm=""
    )
    return [
        line for line in itertools.islice(lines, 2, None) if context or not line.startswith("@@")
    ]


def render_changes(changes: Sequence[Change]) -> Iterator[str]:
    """Yield the likeliest changes, indented."""
    listed = changes[:_CHANGES_SHOWN]
    paths = [plain(change.path.removeprefix("model."), 70) for change in listed]
    room = _DIFF_LINES
    for change, path in zip(listed, paths, strict=True):
        lines = source_diff(change)
        if lines is None:
            values = (plain(shown(side), 50) for side in (change.reference, change.candidate))
            yield f"  {path.ljust(max(map(len, paths)))}   {' -> '.join(values)}"
            continue
        # The repository's diff repeats what the lines above it say.
        taken = lines[
            : room if change is listed[0] or not change.path.startswith("environment.") else 0
        ]
        yield f"  {path} changed" + (f" ({len(lines)} lines)" if len(taken) < len(lines) else "")
        yield from (f"    {line[0]} {plain(line[1:].strip(), 100)}" for line in taken)
        room -= len(taken)
    if len(changes) > len(listed):
        yield f"  and {len(changes) - len(listed):,} more; --json lists them all"


def render_setup(setup: Setup) -> Iterator[str]:
    """Yield every table, grouped by kind."""
    for kind, tables in itertools.groupby(setup.tables, key=lambda table: table.kind):
        yield kind
        for table in tables:
            yield from _table(table)


def rows(table: Table) -> Iterator[tuple[str, Any]]:
    """Yield a table's names and values, leaving out an attribute that repeats an argument."""
    yield from table.arguments.items()
    for name, value in table.attributes.items():
        if name not in table.arguments:
            yield name, value
        elif table.arguments[name] != value:
            yield f"{name} (later)", value
    for name in table.unread:
        yield name, "<unread: a property>"


def _table(table: Table) -> Iterator[str]:
    yield plain(f"  {table.id}: {table.type}{' (approximate)' if table.approximate else ''}")
    for name, value in rows(table):
        if isinstance(value, str) and "\n" in value:
            yield f"    {plain(name)}:"
            lines = value.splitlines()
            yield from (f"      {plain(line.expandtabs())}" for line in lines[:40])
            yield from [f"      ... {len(lines) - 40} more lines"] if len(lines) > 40 else []
        elif link_target(value) != f"{table.id}.{name}":  # its own table says as much
            yield f"    {plain(name)} = {plain(shown(value), 4000)}"
