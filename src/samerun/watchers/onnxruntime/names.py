"""Which module an ONNX node came from, as far as its exporter has noted that."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from samerun.watchers._shared import join


class Scope(NamedTuple):
    """A module around a node."""

    path: str
    module_type: str | None = None


def scopes_of(node: Any, number: int) -> tuple[Scope, ...]:
    """Return the modules around a node, outermost first and without the root. A node of which the
    exporter says nothing is a module of its own."""
    notes = {note.key: note.value for note in node.metadata_props}
    if "pkg.torch.onnx.name_scopes" in notes:
        # torch's newer exporter lists the root, each module's whole path, and then the operation.
        paths, classes = (
            re.findall(r"'([^']*)'", notes.get(f"pkg.torch.onnx.{key}", ""))[:-1]
            for key in ("name_scopes", "class_hierarchy")
        )
        types = dict(zip(paths, (name.rpartition(".")[2] for name in classes), strict=False))
        return tuple(Scope(path, types.get(path)) for path in dict.fromkeys(paths) if path)
    if "/" not in node.name:
        return (Scope(node.name or f"{node.op_type}_{number}", node.op_type),)
    scopes, path, last = [], "", ""
    for part in filter(None, node.name.split("/")[:-1]):
        # torch's older exporter repeats a Sequential's name in its children's: /body/body.0/Conv.
        path, last = join(path, part.removeprefix(f"{last}.")), part
        scopes.append(Scope(path))
    return tuple(scopes)
