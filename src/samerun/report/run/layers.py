"""A model's layers as the rows of one table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samerun.core.description import Setup, Table, link_target
from samerun.core.entry import Entry
from samerun.core.text import plain
from samerun.report.objects import Span, anchors
from samerun.report.run.calls import Call, shapes


@dataclass
class Layer:
    """`parameters` includes those of the layers below it, and a tied one counts once."""

    name: Span
    depth: int
    type: str
    input: str = ""
    output: str = ""
    weights: str = ""
    parameters: int = 0


def described_layers(setup: Setup) -> dict[str, dict[str, Layer]]:
    """Return the layers of each outermost model in a setup, by their paths."""
    tables, known = {t.id: t for t in setup.tables if t.kind == "model"}, anchors(setup)
    inner = {id for table in tables.values() for id in _children(table, tables)}
    models: dict[str, dict[str, Layer]] = {}
    for root in (id for id in tables if id not in inner):
        layers = models[root] = {}
        pending = [(root, 0)]
        while pending:
            id, depth = pending.pop()
            table, path = tables[id], id.removeprefix(root).removeprefix(".")
            name = Span(plain(path or root), known[id])
            layers[path] = Layer(
                name,
                depth,
                plain(table.name),
                weights=_weights(table),
                parameters=table.parameters or 0,
            )
            pending += [(child, depth + 1) for child in reversed(_children(table, tables))]
        if isinstance(inputs := tables[root].attributes.get("inputs"), dict):
            layers[""].input = "\n".join(plain(str(spec), 60) for spec in list(inputs.values())[:8])
    return models


def layer_table(
    model: str, layers: dict[str, Layer], roots: list[Call], weights: list[Entry]
) -> list[Layer]:
    """Add what a step recorded to the described layers, and sum the parameters upwards."""
    calls: dict[str, Call] = {}
    for call in _walk(roots):
        calls.setdefault(call.module, call)
    total = sum(layer.parameters for layer in layers.values())
    if not calls.keys() <= layers.keys():  # Keras layers are described by place, not by name
        layers = {
            path: Layer(Span(plain(path or model)), path.count(".") + bool(path), plain(call.type))
            for path, call in calls.items()
        }
    for path, call in calls.items():
        layer = layers[path]
        layer.input, layer.output = (shapes(e, 3, "\n") for e in (call.inputs, call.outputs))
    # A lazy module is described before it has made its weights.
    counted = any(layer.parameters for layer in layers.values())
    unknown = {p: layer for p, layer in layers.items() if not counted or "[lazy]" in layer.weights}
    for entry in weights:
        if not (entry.buffer or entry.call) and (owner := unknown.get(entry.module or "")):
            owner.parameters += entry.size
    rows = list(layers.values())
    above: list[Layer] = []
    for layer in rows:
        above = [other for other in above if other.depth < layer.depth]
        for other in above:
            other.parameters += layer.parameters
        above.append(layer)
    if "" in layers:  # a recording takes the weights of a frozen Keras layer for buffers
        layers[""].parameters = max(layers[""].parameters, total)
    return rows


def _walk(roots: list[Call]) -> Iterator[Call]:
    pending = roots[::-1]
    while pending:
        yield (call := pending.pop())
        pending += reversed(call.children)


def _children(table: Table, tables: dict[str, Table]) -> list[str]:
    held = {**table.arguments, **table.attributes}
    listed = held.get("layers")
    targets = map(link_target, [*held.values(), *(listed if isinstance(listed, list) else ())])
    return list(
        dict.fromkeys(t for t in targets if t and t in tables and t.startswith(f"{table.id}."))
    )


def _weights(table: Table) -> str:
    """A description gives each weight as text, such as `float32[8, 4], frozen`."""
    keras: Any = {**table.arguments, **table.attributes}.get("weights")
    held = keras if isinstance(keras, dict) else table.attributes
    found = [
        f"{name} {text[text.index('[') :]}"
        for name, text in held.items()
        if isinstance(text, str) and "[" in text and text.partition("[")[0].isalnum()
    ]
    return "\n".join([plain(line, 60) for line in found[:8]] + ["..."] * (len(found) > 8))
