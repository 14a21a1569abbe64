"""A setup as a reader wants it: each optimizer once, and no table that only names a function."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from samerun.core.description import LINK, Setup, Table, link_target


def tidied(setup: Setup) -> Setup:
    """Return the same facts in fewer tables."""
    copies = _copies_of_optimizers(setup)
    replaced: dict[str, Any] = {id: {LINK: original} for id, original in copies.items()}
    for table in setup.tables:
        bare = table.kind == "function" and table.arguments.keys() == {"import_path"}
        if bare and not table.attributes and table.id not in setup.roots:
            replaced[table.id] = table.arguments["import_path"]
    tables = [
        structs.replace(
            table,
            arguments=_relinked(_by_setting(table), replaced),
            attributes=_without_own_methods(table, _relinked(table.attributes, replaced)),
        )
        for table in setup.tables
        if table.id not in replaced
    ]
    return Setup(tables, setup.roots)


def _copies_of_optimizers(setup: Setup) -> dict[str, str]:
    """A recording describes an optimizer, and then its schedulers, each of which holds it too.
    Return the id of each such copy, with that of the original."""
    tables = {table.id: table for table in setup.tables}
    copies: dict[str, str] = {}
    earlier: list[Table] = []
    for root in (tables[id] for id in setup.roots if id in tables):
        held = (t for t in setup.tables if t.kind == "optimizer" and t.id.startswith(f"{root.id}."))
        for table in held if earlier else ():
            same = (_same_tables(table.id, one.id, tables, {}) for one in reversed(earlier))
            copies |= next(filter(None, same), {})
        earlier += [root] * (root.kind == "optimizer")
    return copies


def _same_tables(
    copy: str, original: str, tables: Mapping[str, Table], pairs: dict[str, str]
) -> dict[str, str] | None:
    """Return the pairs of ids, those of linked tables too, if both hold the same."""

    def same(one: Any, other: Any) -> bool:
        ours, theirs = link_target(one), link_target(other)
        if ours in tables and theirs in tables and ours and theirs and ours != theirs:
            return pairs.get(ours) == theirs or bool(_same_tables(ours, theirs, tables, pairs))
        if isinstance(one, dict) and isinstance(other, dict):
            return one.keys() == other.keys() and all(same(one[k], other[k]) for k in one)
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return len(one) == len(other) and all(map(same, one, other))
        return bool(one == other)

    pairs[copy] = original
    one, other = tables[copy], tables[original]
    return pairs if one.type == other.type and same(one.arguments, other.arguments) else None


def _by_setting(table: Table) -> dict[str, Any]:
    """Give an optimizer a row for each setting: one value, or a list with one for each group."""
    groups = table.arguments.get("param_groups")
    listed = table.kind == "optimizer" and isinstance(groups, list) and groups
    if not listed or not all(isinstance(g, dict) and g.keys() == listed[0].keys() for g in listed):
        return table.arguments
    rows = {**table.arguments, "param_groups": len(listed)}
    for name, first in listed[0].items():
        values = [group[name] for group in listed]
        shared = values.count(first) == len(values) and (name != "params" or len(values) == 1)
        key = f"param_groups.{name}" if name in table.arguments else name
        rows[key] = first if shared else {f"group {n}": v for n, v in enumerate(values, 1)}
    return rows


def _without_own_methods(table: Table, attributes: dict[str, Any]) -> dict[str, Any]:
    """That a Linear's `forward` is `Linear.forward` goes without saying."""
    return {name: item for name, item in attributes.items() if item != f"{table.type}.{name}"}


def _relinked(value: Any, replaced: Mapping[str, Any]) -> Any:
    if (target := link_target(value)) is not None:
        return replaced.get(target, value)
    if isinstance(value, dict):
        return {key: _relinked(item, replaced) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_relinked(item, replaced) for item in value]
    return value
