"""Comparing the waiting data with a dump, on samerun's own comparison."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from samerun.comparison.align.files import align_types
from samerun.comparison.compare import compare
from samerun.comparison.measure.errors import Bounds, worst_elements
from samerun.comparison.result import Finding
from samerun.core.dtypes import Array, family, name_of
from samerun.core.entry import Entry, Kind
from samerun.core.text import plain
from samerun.dumper import images
from samerun.dumper.tree import DumpType, Leaf, walk
from samerun.dumper.writing import json_parts
from samerun.report.wording import change, difference
from samerun.storage.foreign.dumps import image_entries, read_dump
from samerun.storage.in_memory import MemoryRun, leaf_entry

_MAX_TENSORS = 50


def check(
    folder: Path, nests: dict[Kind, dict[str, Any]], eps: float, shown: int
) -> list[tuple[str, str]]:
    """Return the status and a description of each entry that is not within `eps` of the dump."""
    lists = {
        (kind, keys) for kind, nest in nests.items() for keys, item in walk(nest) if _is_list(item)
    }
    dumped = MemoryRun(folder, read_dump(folder, lists))
    by_name = {(entry.kind, entry.name): entry for entry in dumped.entries}
    entries = (e for kind, nest in nests.items() for e in _entries(kind, nest, by_name, eps))
    current = MemoryRun(Path("current"), entries)
    sides = [{(e.kind, e.name, e.call): e for e in run.entries} for run in (dumped, current)]
    problems: list[tuple[str, str]] = []
    for found in compare(dumped, current, atol=eps).findings:
        # `eps` is in the data's units, and `_nearest_pixels` has already spent it.
        image = (found.kind, f"{found.name}.original_range", found.call) in sides[1]
        if found.status != "close" or image:
            reference, candidate = (
                side.get((found.kind, found.name, found.call)) for side in sides
            )
            many = shown if len(problems) < _MAX_TENSORS else 0
            if image and reference and candidate:
                pair = (MemoryRun(folder, [structs.replace(e)]) for e in (reference, candidate))
                found = compare(*pair, exact=True).first or found
            text = "\n".join(_describe(found, reference, candidate, 0 if image else eps, many))
            problems.append((found.status, text))
    return problems


def summary(problems: list[str]) -> str:
    """Join descriptions, up to a length that can be read."""
    more = [f"  and {len(problems) - _MAX_TENSORS:,} more"] if len(problems) > _MAX_TENSORS else []
    return "\n".join(problems[:_MAX_TENSORS] + more)


def _is_list(item: Any) -> bool:
    return isinstance(item, list) and bool(item)


def _entries(
    kind: Kind, nest: dict[str, Any], dumped: dict[tuple[Kind, str], Entry], eps: float
) -> Iterator[Entry]:
    for keys, item in walk(nest):
        name = ".".join(keys)
        if not keys or (isinstance(item, dict | list) and item):
            continue
        if not isinstance(item, Leaf) or item.array is None:
            yield leaf_entry(name, None if isinstance(item, Leaf) else item, kind)
        elif DumpType.is_image(item.type):
            for index, picture in images.pictures(item.array, item.type, name):
                path = ".".join([name, *map(str, index)])
                whole = item.array.dtype.kind in "iu" and eps < 1
                pixels = _nearest_pixels(picture, dumped.get((kind, path)), eps, whole)
                yield from image_entries(path, kind, pixels, picture.extent, picture.nonfinite)
        elif (kind, name) in dumped or family(name_of(item.array.dtype)) in ("float", "integer"):
            yield leaf_entry(name, item.array, kind)
        else:  # JSON holds it in pieces
            parts = json_parts(item.array)
            pieces = parts if isinstance(parts, dict) else parts.tolist()
            yield from _entries(kind, {name: _as_leaves(pieces)}, dumped, eps)


def _as_leaves(pieces: Any) -> Any:
    if isinstance(pieces, dict):
        return {key: Leaf(DumpType.JSON, None, part) for key, part in pieces.items()}
    return pieces


def _nearest_pixels(
    picture: images.Picture, dumped: Entry | None, eps: float, whole: bool
) -> Array:
    """Take the dump's pixel wherever a change within `eps` would have given it.

    With `whole`, the image holds integers that `eps` allows no change in.
    """
    if dumped is None or dumped.shape != picture.levels.shape or dumped.dtype != "uint8":
        return picture.pixels
    stored = dumped.source.view(dumped)
    if whole:  # any slack would hide a step of 1, but an older dump is scaled exactly
        return np.where(picture.levels.astype(np.uint8) == stored, stored, picture.pixels)
    slack = eps * 255 / (float(picture.extent[1] - picture.extent[0]) or 1) + 1e-4
    possible = (picture.levels > stored - slack) & (picture.levels < stored + (1 + slack))
    return np.where(possible, stored, picture.pixels)


def _describe(
    found: Finding, reference: Entry | None, candidate: Entry | None, eps: float, shown: int
) -> Iterator[str]:
    name = ("gradient of " if found.kind == "gradient" else "") + plain(found.name)
    if reference is None or candidate is None:
        yield f"  {name}: missing in the {'dump' if reference is None else 'current run'}"
    elif found.reason == "shape":
        yield f"  {name}: shape {reference.shape} in the dump, {candidate.shape} now"
    elif not found.mismatches or found.index is None:
        yield f"  {name}: {difference(found)}"
    else:
        yield (
            f"  {name}: {found.mismatches:,} of {reference.size:,} "
            f"elements differ by more than {eps:g}"
        )
        if reference.untyped or candidate.untyped:
            reference, candidate = align_types(reference, candidate)
        r, c = reference.source.view(reference), candidate.source.view(candidate)
        for index in worst_elements(r, c, Bounds(eps), shown) if shown > 0 else ():
            place = [int(at) for at in np.unravel_index(index, r.shape)]
            yield f"    {name}{place or ''}: {change(r.item(index), c.item(index))}"
