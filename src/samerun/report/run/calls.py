"""The module calls of a recorded step, put together again from its entries."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from samerun.core.entry import Entry


@dataclass(eq=False)
class Call:
    """One call of a module, with the tensors that went in and came out."""

    module: str
    type: str
    inputs: list[Entry] = field(default_factory=list)
    outputs: list[Entry] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)


def call_tree(entries: Iterable[Entry]) -> list[Call]:
    """Return the outermost calls among one model's entries, which come in execution order."""
    calls: dict[tuple[str, int], Call] = {}
    unclaimed: dict[str | None, list[Call]] = {}
    for entry in entries:
        if entry.kind not in ("input", "output") or entry.module is None:
            continue
        if (key := (entry.module, entry.call)) not in calls:
            calls[key] = Call(entry.module, entry.module_type or "")
            unclaimed.setdefault(entry.caller, []).append(calls[key])
        if entry.kind == "output" and entry.caller != entry.module:
            calls[key].children += unclaimed.pop(entry.module, [])
        if entry.dtype is not None and (entry.shape or entry.kind == "output"):
            (calls[key].inputs if entry.kind == "input" else calls[key].outputs).append(entry)
    # What is left under another name was called by a module whose entries were not recorded.
    return [call for waiting in unclaimed.values() for call in waiting]


def shapes(entries: list[Entry], most: int = 2, separator: str = ", ") -> str:
    """Give the shapes of some tensors, as in "[4, 8], [4]"."""
    more = [f"+{len(entries) - most}"] * (len(entries) > most)
    return separator.join([str(list(entry.shape) or "scalar") for entry in entries[:most]] + more)
