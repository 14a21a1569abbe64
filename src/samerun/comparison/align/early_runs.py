"""Showing a new run as a recorder that writes no `coverage.json` would have seen it."""

from dataclasses import replace

from msgspec import structs

from samerun.comparison.align.entries import identity
from samerun.core.entry import TRAINING_KINDS, Entry
from samerun.core.run import Step

Module = tuple[str | None, str | None]


def as_seen_early(new: Step, early: Step) -> Step:
    """Drop what only the new run could record, and give its models the early run's names."""
    entries = [entry for entry in new.entries if entry.kind not in TRAINING_KINDS]
    if any(entry.in_method for entry in entries):
        entries = _without_methods(entries, early)
    known = set(map(identity, early.entries)) if any(e.extended for e in entries) else set()
    kept = [
        e
        for e in entries
        if not e.extended or (e.kind.startswith("parameter") and identity(e) in known)
    ]
    # An object that is now looked into was a gap, and so stays unchecked.
    opened = {(e.kind, e.model, e.name.rpartition(".")[0]) for e in entries if e.holder}
    for gap in (e for e in early.entries if e.gap is not None and opened):
        inside = (name for kind, model, name in opened if (kind, model) == (gap.kind, gap.model))
        if any(f"{name}.".startswith(f"{gap.name}.") for name in inside):
            kept.append(gap)
    return replace(new, entries=kept)


def _without_methods(entries: list[Entry], early: Step) -> list[Entry]:
    """Under `samerun record`, the children of `model.forward(x)` were each a model of their own.
    Both runs call them in the same order."""
    outputs = [e for e in entries if e.kind == "output" and not e.extended]
    ours = dict.fromkeys((e.model, e.module) for e in outputs if e.in_method or e.caller is None)
    theirs = dict.fromkeys(
        (e.model, e.module) for e in early.entries if e.kind == "output" and e.caller is None
    )
    moved = {a: b[0] for a, b in zip(ours, theirs, strict=False) if a != b and not b[1]}
    split = {model for model, path in moved if path}
    calls: dict[Module, dict[int, int]] = {}
    for entry in outputs:  # a bypassing call of `forward` took no number
        numbers = calls.setdefault((entry.model, entry.module), {})
        numbers.setdefault(entry.call, len(numbers))
    bypassed = {
        (e.model, e.module) for e in entries if e.kind == "output" and e.extended and not e.holder
    }
    renamed = []
    for entry in entries:
        site = entry.model, entry.module
        if site in bypassed and not entry.kind.startswith("parameter") and not entry.extended:
            entry = structs.replace(entry, call=calls.get(site, {}).get(entry.call, entry.call))
        path = entry.module or ""
        while path and (entry.model, path) not in moved:
            path = path.rpartition(".")[0]
        if (entry.model, path) in moved:
            entry = _moved(entry, moved[entry.model, path], path)
        elif entry.model in split:
            continue
        renamed.append(structs.replace(entry, caller=None) if entry.in_method else entry)
    return renamed


def _moved(entry: Entry, model: str | None, path: str) -> Entry:
    def inside(name: str | None) -> str | None:
        return name and name.removeprefix(path).removeprefix(".")

    return structs.replace(
        entry, model=model, name=inside(entry.name), module=inside(entry.module),
        caller=inside(entry.caller),
    )  # fmt: skip
