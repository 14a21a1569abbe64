"""Giving the candidate's entries the reference's names and axes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from samerun.comparison.align.entries import identity
from samerun.core.entry import Entry, Unobserved
from samerun.core.errors import FormatError, UsageError
from samerun.core.run import Run, RunView, Step
from samerun.core.text import plain
from samerun.storage.foreign.json_files import read_foreign_json
from samerun.storage.in_memory import with_array, with_digest

Renames = Mapping[str, Any] | str | os.PathLike[str]

MARK = "samerun_alignment"
"""The key that tells an alignment file from a file of renames."""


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
    if renames and is_alignment(renames):
        return dict(renames)
    _rules(renames or {})
    return {
        str(source): dict(value) if isinstance(value, Mapping) else value
        for source, value in (renames or {}).items()
    }


def is_alignment(renames: Mapping[str, Any]) -> bool:
    """Whether what was given to `rename` is the contents of an alignment file."""
    return MARK in renames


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
            entries.append(renamed := self.entry(entry))
            if (other := origins.setdefault(identity(renamed), entry.name)) != entry.name:
                one, two, target = (plain(name, 200) for name in (other, entry.name, renamed.name))
                raise UsageError(f"the rename maps both {one} and {two} to {target}")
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

    def entry(self, entry: Entry) -> Entry:
        """Return an entry with the reference's names and axes."""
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
