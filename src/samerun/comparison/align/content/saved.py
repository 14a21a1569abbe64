"""The alignment file: what was paired, for people to read, edit and give back."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from samerun.comparison.align.rename import MARK
from samerun.comparison.correspondence import Correspondence, Paired
from samerun.core.errors import UsageError
from samerun.core.text import plain

_VERSION = 1
_HEADER = """\
# Each of the reference's names, and the candidate's that it pairs with. Give this file to --rename.
# Change a name to pair another tensor, write null to leave one out, or delete a line to have it
# found again. Rows, axes and columns are always found from the values.
"""


def read_pins(contents: Mapping[str, Any], section: str) -> dict[str, tuple[str, ...]]:
    """Return the checked `tensors` or `weights` of an alignment file."""
    if contents.get(MARK, _VERSION) not in (_VERSION, str(_VERSION)):
        raise UsageError(f"this samerun reads alignment files of version {_VERSION} only")
    if unknown := contents.keys() - {MARK, "tensors", "weights"}:
        name = plain(repr(next(iter(unknown))), 80)
        raise UsageError(f"an alignment file has `tensors` and `weights`, and no {name}")
    pins = contents.get(section) or {}
    if not isinstance(pins, Mapping):
        raise UsageError(f"`{section}` must map the reference's names to the candidate's")
    found = {}
    for name, value in pins.items():
        names = [] if value is None else value if isinstance(value, list) else [value]
        # YAML reads 0.10 as a number and `on` as true, and neither can be turned back.
        if any(type(own) is not str for own in (name, *names)):
            raise UsageError(f"under `{section}`, {plain(repr(name), 80)} needs quoted names")
        found[name] = tuple(names)
    return found


def write_alignment(correspondence: Correspondence, path: Path) -> None:
    """Write an alignment file."""
    lines = [_HEADER, *(f"# {plain(sentence, 400)}\n" for sentence in correspondence.rows)]
    lines.append(f"{MARK}: {_VERSION}\n")
    for section in ("weights", "tensors"):
        lines += [f"{section}:\n", *map(_line, getattr(correspondence, section))]
    path.write_text("".join(lines), encoding="utf-8")


def _line(paired: Paired) -> str:
    names = paired.candidate[0] if len(paired.candidate) == 1 else list(paired.candidate)
    key, value = (
        yaml.safe_dump(item, default_style='"', default_flow_style=True, width=2**30).strip()
        for item in (paired.reference, names)
    )
    return f"  {key}: {value}" + f"  # {paired.how}" * bool(paired.how) + "\n"
