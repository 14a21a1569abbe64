"""Diagrams of how data passes between the modules that one module calls.

A recording sees boundaries, not operations. An input with the hash of an earlier output is that
output. Any other was made by the caller's own code, and is drawn dashed, from what came last.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from samerun.core.entry import Entry
from samerun.core.text import plain
from samerun.report.run.calls import Call, shapes
from samerun.report.templating import render

LEGEND = (
    "Calls in the order recorded, with their output shapes. A "
    "solid arrow carries a tensor unchanged. "
    "A dashed one passes through the caller's own code, or carries what several calls gave, and "
    "its source is inferred from the order. Other sources of that code, such as a residual, "
    "are not seen."
)
MOST_DIAGRAMS = 12
_MOST_BOXES = 18
_WIDTH, _HEIGHT, _PITCH, _LANE = 250, 32, 48, 11


@dataclass(frozen=True)
class Diagram:
    """The inside of one module. `alike` counts the others that are built and called like it."""

    title: str
    alike: int
    svg: str


class _Box(NamedTuple):
    name: str
    type: str
    shape: str
    look: str
    takes: list[Entry]
    gives: list[Entry]


def diagrams(model: str, roots: list[Call]) -> list[Diagram]:
    """Draw the model from the outside in, and each kind of block once."""
    first = roots[0] if roots else None
    if first is not None and first.module:  # its own call was not seen
        first = Call("", "", first.inputs, roots[-1].outputs, roots)
    elif first is not None and not first.children:  # one layer, or compiled
        first = Call("", first.type, first.inputs, first.outputs, [first])
    groups: dict[object, list[Call]] = {}
    pending = deque([first] if first else [])
    while pending:
        call = pending.popleft()
        build = (call.type, *((_local(child, call), child.type) for child in call.children))
        groups.setdefault(build, []).append(call)
        pending += (child for child in call.children if child.children)
    return [
        Diagram(
            plain(call.module or model, 80) + (f" ({plain(call.type, 40)})" if call.type else ""),
            len({other.module for other in others} - {call.module}),
            _draw(call),
        )
        for call, *others in groups.values()
    ]


def _local(call: Call, parent: Call) -> str:
    return call.module.removeprefix(f"{parent.module}.") if parent.module else call.module


def _boxes(call: Call) -> list[_Box]:
    boxes = [
        _Box(
            _local(child, call) or child.type,
            child.type,
            shapes(child.outputs, 1),
            "block" if child.children else "leaf",
            child.inputs,
            child.outputs,
        )
        for child in call.children
    ]
    if len(boxes) > _MOST_BOXES:
        half = _MOST_BOXES // 2
        hidden = boxes[half : 1 - half]
        gives = [entry for box in hidden for entry in box.gives]
        gap = _Box(f"{len(hidden):,} more calls", "", "", "gap", hidden[0].takes, gives)
        boxes[half : 1 - half] = [gap]
    names = dict.fromkeys(entry.name.rpartition("input.")[2] for entry in call.inputs)
    return [
        _Box(", ".join(names) or "input", "input", shapes(call.inputs), "end", [], call.inputs),
        *boxes,
        _Box("output", "", shapes(call.outputs), "end", call.outputs, []),
    ]


def _edges(boxes: list[_Box]) -> dict[tuple[int, int], bool]:
    """Return each edge's ends, and whether the very same bytes went along it."""
    made: dict[str, int] = {}
    # Two boxes may each make the same bytes, such as zeros. Then the hash does not name a source.
    doubtful: set[str] = set()
    edges: dict[tuple[int, int], bool] = {}
    unused: set[int] = set()
    for number, box in enumerate(boxes):
        sources = [made.get(entry.digest.hash) if entry.digest else None for entry in box.takes]
        taken = {entry.digest.hash for entry in box.takes if entry.digest} & made.keys()
        for hash in sorted(taken, key=lambda hash: (hash not in doubtful, made[hash])):
            edges[made[hash], number] = hash not in doubtful
        unused -= set(sources)
        # Positions and masks are made up on the spot, and floats are computed from something.
        computed = [e for e, s in zip(box.takes, sources, strict=True) if s is None]
        if any("float" in (entry.dtype or "") for entry in computed):
            for source in unused or {number - 1}:
                edges.setdefault((source, number), False)
            unused = set()
        given = {entry.digest.hash for entry in box.gives if entry.digest}
        doubtful |= (given - taken) & made.keys()
        made.update(dict.fromkeys(given, number))
        unused.add(number)
    return edges


def _draw(call: Call) -> str:
    boxes = _boxes(call)
    lanes: list[list[tuple[int, int]]] = []
    paths = []
    for (start, end), same in sorted(_edges(boxes).items(), key=lambda e: e[0][1] - e[0][0]):
        top, bottom = start * _PITCH + _HEIGHT, end * _PITCH
        if end == start + 1:
            paths.append(
                (
                    f"M{_WIDTH / 2} {top}V{bottom - 5}",
                    f"M{_WIDTH / 2 - 4} {bottom - 6}h8l-4 6z",
                    same,
                )
            )
            continue
        # Edges that leave one box share a lane, as a bus does.
        free = (
            n
            for n, lane in enumerate(lanes)
            if all(a == start or b <= start or end <= a for a, b in lane)
        )
        if (lane := next(free, len(lanes))) == len(lanes):
            lanes.append([])
        lanes[lane].append((start, end))
        out, leaves, enters = _WIDTH + 16 + lane * _LANE, top - 9, bottom + 9
        line = f"M{_WIDTH} {leaves}H{out - 6}q6 0 6 6V{enters - 6}q0 6 -6 6H{_WIDTH + 5}"
        paths.append((line, f"M{_WIDTH + 6} {enters - 4}v8l-6 -4z", same))
    drawn = [
        (number * _PITCH, plain(box.name, 36), plain(box.type, 22), plain(box.shape, 30), box.look)
        for number, box in enumerate(boxes)
    ]
    size = _WIDTH + 22 + max(len(lanes), 3) * _LANE, (len(boxes) - 1) * _PITCH + _HEIGHT + 2
    return render("flow.svg", boxes=drawn, paths=paths, size=size, width=_WIDTH, height=_HEIGHT)
