"""A setup's tables as rows of text and links."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from samerun.core.description import ENVIRONMENT, Setup, Table, link_target
from samerun.core.text import plain
from samerun.report.setup_text import rows

_LINES = 300
_WIDTH = 2000
_USERS = 8


class Span(NamedTuple):
    """A piece of text, which leads to the table at the anchor `link` if that is set."""

    text: str
    link: str | None = None


@dataclass(frozen=True)
class ShownTable:
    """One object. Anchors are numbered, so that no user's name becomes one."""

    anchor: str
    id: str
    type: str
    kind: str
    approximate: bool
    rows: list[tuple[str, list[Span]]]
    used_by: list[Span]

    @property
    def long(self) -> bool:
        """Whether it needs the page's whole width."""
        return any(
            len(span.text) > 300 or "\n" in span.text for _, row in self.rows for span in row
        )


class Split(NamedTuple):
    """One link in the chain from a part of a dataset back to the whole."""

    dataset: Span
    share: str
    length: str
    seed: str
    stratify: list[Span]
    indices: str


def anchors(setup: Setup) -> dict[str, str]:
    """Return the anchor of each table's id."""
    return {table.id: f"t{number}" for number, table in enumerate(setup.tables)}


def object_tables(setup: Setup) -> list[ShownTable]:
    """Return every table, with links in both directions."""
    known = anchors(setup)
    users: dict[str | None, dict[Span, None]] = {}
    shown = []
    for number, table in enumerate(setup.tables):
        listed = _flattened(table) if table.id == ENVIRONMENT else rows(table)
        cells = [(plain(name), _cell(value, known)) for name, value in listed]
        name = Span(plain(table.id), f"t{number}")
        for link in {span.link for _, spans in cells for span in spans}:
            users.setdefault(link, {})[name] = None
        shown.append(
            ShownTable(
                f"t{number}", name.text, plain(table.type), table.kind, table.approximate, cells, []
            )
        )
    for one in shown:
        found = list(users.get(one.anchor, ()))
        one.used_by.extend(found[:_USERS])
        if len(found) > _USERS:
            one.used_by.append(Span(f"and {len(found) - _USERS:,} more"))
    return shown


def lineages(setup: Setup) -> list[list[Split]]:
    """Return, for each part that was not split again, the chain from the whole down to it."""
    known, tables = anchors(setup), {table.id: table for table in setup.tables}
    parents = {
        table.id: parent
        for table in setup.tables
        if (parent := link_target(table.arguments.get("parent"))) in tables
        and {"indices", "length", "stratify"} <= table.arguments.keys()
    }
    chains, inner = [], set(parents.values())
    for id in (id for id in parents if id not in inner):
        chain = [id]
        while (parent := parents.get(chain[-1])) and parent not in chain:
            chain.append(parent)
        chains.append([_split(tables[id], known, id in parents) for id in reversed(chain)])
    return chains


def _split(table: Table, known: dict[str, str], is_part: bool) -> Split:
    name, held = Span(plain(table.id), known[table.id]), table.arguments
    if not is_part:
        return Split(name, f"the whole {plain(table.name)}", "", "", [], "")
    share, length, seed, indices = (
        plain(str(held.get(key, "the remainder")))
        for key in ("fraction", "length", "seed", "indices")
    )
    return Split(name, share, length, seed, _cell(held["stratify"], known), indices)


def _flattened(table: Table) -> Iterator[tuple[str, Any]]:
    for name, value in rows(table):
        if isinstance(value, dict) and value and link_target(value) is None:
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value


def _cell(value: Any, known: dict[str, str]) -> list[Span]:
    if isinstance(value, str) and "\n" in value:
        lines = value.splitlines()
        kept = [plain(line.expandtabs(4), 400) for line in lines[:_LINES]]
        return [
            Span(
                "\n".join(
                    kept + [f"... {len(lines) - _LINES:,} more lines"] * (len(lines) > _LINES)
                )
            )
        ]
    merged: list[Span] = []
    room = 10 * _WIDTH
    for span in _spans(value, known):
        if (room := room - len(span.text)) < 0:
            return [*merged, Span(" ...")]
        if merged and span.link is merged[-1].link is None:
            span = Span(merged.pop().text + span.text)
        merged.append(span)
    return merged


def _spans(value: Any, known: dict[str, str]) -> Iterator[Span]:
    if (target := link_target(value)) is not None:
        yield Span(plain(target), known.get(target))
    elif isinstance(value, dict | list | tuple):
        keyed = isinstance(value, dict)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield Span("{" if keyed else "[")
        for number, (key, item) in enumerate(items):
            yield Span(", " * bool(number) + (f"{plain(str(key))}: " if keyed else ""))
            yield from _spans(item, known)
        yield Span("}" if keyed else "]")
    else:
        yield Span(plain(str(value), _WIDTH) or "''")
