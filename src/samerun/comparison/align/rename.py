"""Giving the candidate's entries the reference's names and axes, and suggesting how."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from samerun.comparison.align.entries import identity
from samerun.core.entry import Entry, Unobserved
from samerun.core.errors import FormatError, UsageError
from samerun.core.run import Run, RunView, Step
from samerun.storage.foreign.json_files import read_foreign_json
from samerun.storage.in_memory import with_array, with_digest

Renames = Mapping[str, Any] | str | os.PathLike[str]

_SUGGESTED_FROM = 2000


class _Rule(NamedTuple):
    source: list[str]
    target: list[str] | None
    axes: tuple[int, ...] | None

    def stars(self, parts: list[str]) -> list[str] | None:
        """Return the parts that each `*` stands for, or None if the rule does not apply."""
        pairs = list(zip(self.source, parts, strict=False))
        if len(parts) < len(self.source) or any(own not in ("*", part) for own, part in pairs):
            return None
        return [part for own, part in pairs if own == "*"]


def read_renames(renames: Renames | None) -> dict[str, Any]:
    """Return the renames as checked, plain data, from their file if they are in one."""
    if renames is not None and not isinstance(renames, Mapping):
        from samerun.storage.foreign.yaml_files import read_yaml

        path = Path(renames)
        is_json = path.suffix.lower() == ".json" and path.is_file()
        renames = read_foreign_json(path) if is_json else read_yaml(path)[0]
        if not isinstance(renames, Mapping):
            raise FormatError(f"{path} must map the candidate's names to the reference's")
    _rules(renames or {})
    return {
        str(source): dict(value) if isinstance(value, Mapping) else value
        for source, value in (renames or {}).items()
    }


def _rules(renames: Mapping[str, Any]) -> list[_Rule]:
    """Return the rules, the most specific first."""
    rules = []
    for source, value in renames.items():
        spec = value if isinstance(value, Mapping) else {"to": value}
        target, axes = spec.get("to"), spec.get("axes")
        # YAML reads 0.10 as a number and `on` as true, and neither can be turned back.
        names = [source, *([target] if "to" in spec else [])]
        if (
            any(type(name) not in (str, int) for name in names)
            or not spec
            or spec.keys() - {"to", "axes"}
        ):
            raise UsageError(
                f"the rename of {source!r} must be a quoted name, or have `to` and `axes`"
            )
        if axes is not None and not (
            isinstance(axes, list | tuple)
            and sorted(map(repr, axes)) == sorted(map(str, range(len(axes))))
        ):
            raise UsageError(f"the axes of {source!r} must be a permutation, such as [0, 3, 1, 2]")
        parts = [str(name).split(".") if name != "" else [] for name in names]
        if parts[-1].count("*") > parts[0].count("*"):
            raise UsageError(f"the rename of {source!r} to {target!r} has more * on the right")
        rules.append(
            _Rule(parts[0], parts[1] if "to" in spec else None, tuple(axes) if axes else None)
        )
    return sorted(rules, key=lambda rule: (-len(rule.source), rule.source.count("*")))


class RenamedRun(RunView):
    """A run as seen through `rename`."""

    def __init__(self, run: Run, renames: Mapping[str, Any]) -> None:
        super().__init__(run)
        self._rules = _rules(renames)
        self._renamed = lru_cache(maxsize=2**16)(self._rename)

    def read_step(self, rank: int, step: int) -> Step:
        return self._step(self.run.read_step(rank, step))

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        return map(self._step, self.run.read_stretches(rank, step))

    def _step(self, contents: Step) -> Step:
        origins: dict[object, str] = {}
        entries = []
        for entry in contents.entries:
            entries.append(renamed := self._entry(entry))
            if (other := origins.setdefault(identity(renamed), entry.name)) != entry.name:
                raise UsageError(f"the rename maps both {other} and {entry.name} to {renamed.name}")
        unobserved = [
            Unobserved(u.model, self._renamed(u.name), u.reason) for u in contents.unobserved
        ]
        return Step(entries, unobserved, contents.finished, contents.whole)

    def _rename(self, name: str) -> str:
        parts = name.split(".") if name else []
        for rule in self._rules:
            if rule.target is not None and (stars := rule.stars(parts)) is not None:
                head = [stars.pop(0) if part == "*" else part for part in rule.target]
                return ".".join(head + parts[len(rule.source) :])
        return name

    def _entry(self, entry: Entry) -> Entry:
        paths = {
            field: self._renamed(path)
            for field in ("name", "module", "caller")
            if (path := getattr(entry, field)) is not None
        }
        tied = tuple(map(self._renamed, entry.tied))
        renamed, parts = structs.replace(entry, tied=tied, **paths), entry.name.split(".")
        if entry.kind == "optimizer_state":  # its sample is of other elements once axes move
            moved = any(r.axes and r.stars(parts) is not None for r in self._rules)
            return structs.replace(renamed, labels=("", *entry.labels[1:])) if moved else renamed
        fitting = (
            r
            for r in self._rules
            if r.axes and len(r.axes) == len(entry.shape) and r.stars(parts) is not None
        )
        axes = next((rule.axes for rule in fitting), None)
        if axes is None or list(axes) == sorted(axes):
            return renamed
        if not entry.full:
            return structs.replace(
                renamed, dtype=None, digest=None, gap="a digest's axes cannot be permuted"
            )
        if (shard := entry.shard) and len(shard.shape) == len(shard.offset) == len(axes):
            shape, offset = (
                tuple(side[axis] for axis in axes) for side in (shard.shape, shard.offset)
            )
            placed = structs.replace(shard, shape=shape, offset=offset)
            renamed = structs.replace(renamed, shard=placed)
        permuted = with_array(renamed, entry.source.view(entry).transpose(axes), digest=None)
        return permuted if entry.digest is None else with_digest(permuted)


def suggest_renames(missing: list[Entry], extra: list[Entry]) -> dict[str, str]:
    """Match what is on one side only by hash, and then by shape and order; return prefix rules."""
    ours, theirs = missing[:_SUGGESTED_FROM], extra[:_SUGGESTED_FROM]
    votes: Counter[tuple[str, str]] = Counter()
    hashes = {e.digest.hash for e in ours if e.digest} & {e.digest.hash for e in theirs if e.digest}

    def trait(entry: Entry) -> tuple[object, ...]:
        known = entry.digest is not None and entry.digest.hash in hashes
        return entry.kind, entry.digest.hash if known and entry.digest else tuple(
            sorted(entry.shape)
        )

    matcher = difflib.SequenceMatcher(
        None, [*map(trait, ours)], [*map(trait, theirs)], autojunk=False
    )
    for first, second, length in matcher.get_matching_blocks():
        for reference, candidate in zip(
            ours[first : first + length], theirs[second:], strict=False
        ):
            # An argument's name is no part of its module's path.
            by_module = reference.kind in ("input", "input_gradient")
            names = [(e.module or "") if by_module else e.name for e in (candidate, reference)]
            source, target = (name.split(".") for name in names)
            while min(len(source), len(target)) > 1 and source[-1] == target[-1]:
                del source[-1], target[-1]
            if source != target and all(names):
                votes[".".join(source), ".".join(target)] += 1
    rules: dict[str, str] = {}
    for (source_name, target_name), _ in votes.most_common():
        if target_name not in rules.values():
            rules.setdefault(source_name, target_name)
    return _with_stars(rules)


def _with_stars(rules: dict[str, str]) -> dict[str, str]:
    """Fold rules that differ only in layer numbers, which are the same on both sides."""
    folded: dict[str, list[tuple[str, str, str]]] = {}
    for source, target in rules.items():
        numbers = [
            [part for part in name.split(".") if part.isdecimal()] for name in (source, target)
        ]
        starred = [
            ".".join("*" if part.isdecimal() else part for part in name.split("."))
            for name in (source, target)
        ]
        folded.setdefault(starred[0], []).append(
            (starred[1] if numbers[0] == numbers[1] else "", source, target)
        )
    result: dict[str, str] = {}
    for pattern, group in folded.items():
        alike = len(group) > 1 and group[0][0] and len({general for general, _, _ in group}) == 1
        result |= (
            {pattern: group[0][0]} if alike else {source: target for _, source, target in group}
        )
    return dict(sorted(result.items()))
