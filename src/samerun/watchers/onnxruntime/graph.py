"""Reading an ONNX graph as a tree of module calls, each with the tensors at its boundary."""

from __future__ import annotations

import graphlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from samerun.watchers.onnxruntime.names import Scope, scopes_of

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_CHOICES = frozenset({"TopK", "ArgMax", "ArgMin", "Round", "Sign", "NonMaxSuppression"})


@dataclass(eq=False)
class Node:
    """An operation whose result is not the same for all inputs."""

    proto: Any
    scopes: tuple[Scope, ...]
    inputs: list[str]
    """What it reads of the other nodes' results and of the graph's inputs."""
    constants: list[str]
    order: int


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    module_type: str | None
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node] = field(default_factory=list)
    """Its own operations, outside its children."""
    children: list[Call] = field(default_factory=list)

    @property
    def selects(self) -> bool:
        """Whether its own operations make a discrete choice."""
        return any(node.proto.op_type in _CHOICES for node in self.nodes)

    def walk(self) -> Iterator[Call]:
        """Yield this call and all inside it, in execution order."""
        yield self
        for child in self.children:
            yield from child.walk()


class Graph:
    """A graph's calls.

    Attributes:
        root: The call of the whole graph.
        constants: By each tensor that no input reaches: the node that makes it, if one does.
        data: The tensors that depend on the inputs' values, and not just on their shapes.
    """

    def __init__(self, graph: Any) -> None:
        stored = [t.name for t in graph.initializer] + [
            s.values.name for s in graph.sparse_initializer
        ]
        self.constants: dict[str, Any] = dict.fromkeys(stored)
        self.data = {item.name for item in graph.input} - self.constants.keys()
        self._sources: dict[str, str] = {}
        """By a quantised copy of an activation: the activation."""
        nodes = list(self._computing(graph))
        self._readers = Counter(name for node in nodes for name in node.inputs)
        self._readers.update(self._sources.get(item.name, item.name) for item in graph.output)
        self.root = self._call(Scope("", "InferenceSession"), nodes, 0)

    def _computing(self, graph: Any) -> Iterator[Node]:
        for order, (number, proto) in enumerate(_in_order(list(graph.node))):
            read, made = _reads(proto), [name for name in proto.output if name]
            varying = [name for name in read if name not in self.constants]
            inputs = list(dict.fromkeys(self._sources.get(name, name) for name in varying))
            if not varying:
                self.constants |= dict.fromkeys(made, proto)
            elif proto.op_type in _QUANTISERS or (
                proto.op_type == "DequantizeLinear" and proto.input[0] in self._sources
            ):
                # A quantiser names these after the tensor, but what they lose is its reader's loss.
                self._sources |= dict.fromkeys(made, inputs[0])
            else:
                if proto.op_type not in ("Shape", "Size") and not self.data.isdisjoint(inputs):
                    self.data.update(made)
                constants = [name for name in read if name in self.constants]
                yield Node(proto, scopes_of(proto, number), inputs, constants, order)

    def _call(self, scope: Scope, nodes: list[Node], depth: int) -> Call:
        made = dict.fromkeys(name for node in nodes for name in node.proto.output if name)
        read = Counter(name for node in nodes for name in node.inputs)
        outputs = [name for name in made if self._readers[name] > read[name]]
        call = Call(*scope, [name for name in read if name not in made], outputs)
        for group in _grouped(nodes, depth):
            if len(group[0].scopes) > depth:
                call.children.append(self._call(group[0].scopes[depth], group, depth + 1))
            else:
                call.nodes += group
        return call


def subgraphs(node: Any) -> list[Any]:
    """Return the graphs inside an `If`, `Loop` or `Scan`."""
    return [g for item in node.attribute for g in ([item.g] * item.HasField("g") + [*item.graphs])]


def _reads(node: Any) -> list[str]:
    """Return a node's inputs, and what its subgraphs read from around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [
            *(n for inner in graph.node for n in _reads(inner)),
            *(o.name for o in graph.output),
        ]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _in_order(nodes: list[Any]) -> list[tuple[int, Any]]:
    """Number the nodes, and sort them if the file has not: ONNX Runtime accepts any order."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {at: [makers[n] for n in _reads(node) if n in makers] for at, node in enumerate(nodes)}
    if all(earlier < at for at, needed in needs.items() for earlier in needed):
        return list(enumerate(nodes))
    return [(at, nodes[at]) for at in graphlib.TopologicalSorter(needs).static_order()]


def _grouped(nodes: list[Node], depth: int) -> Iterator[list[Node]]:
    """Yield the nodes of each child's call, and each of the module's own, in an order that can run.

    A file may interleave its modules' nodes. A child runs whole once all that it reads is there.
    Where none can, one of them is called more than once, and runs as far as it can.
    """
    key = {n: n.scopes[depth].path if len(n.scopes) > depth else n for n in nodes}
    groups: dict[object, list[Node]] = defaultdict(list)
    maker = {name: node for node in nodes for name in node.proto.output}
    readers: dict[Node, list[Node]] = defaultdict(list)
    missing: Counter[object] = Counter()
    for node in nodes:
        groups[key[node]].append(node)
        for source in (maker[name] for name in node.inputs if name in maker):
            if key[source] != key[node]:
                readers[source].append(node)
                missing[key[node]] += 1
    ready = [(group[0].order, group[0]) for name, group in groups.items() if not missing[name]]
    heapq.heapify(ready)
    done: set[Node] = set()
    waiting = (node for node in nodes if node not in done)
    upcoming = next(waiting, None)
    while upcoming is not None:
        # Of the children that can run whole, the file's order says which comes first.
        name, taken = key[heapq.heappop(ready)[1] if ready else upcoming], []
        for node in groups[name]:
            if all(maker[n] in done for n in node.inputs if n in maker):
                done.add(node)
                taken.append(node)
        groups[name] = [node for node in groups[name] if node not in done]
        for reader in (reader for node in taken for reader in readers[node]):
            missing[key[reader]] -= 1
            if not missing[key[reader]]:
                heapq.heappush(ready, ((first := groups[key[reader]][0]).order, first))
        yield taken
        upcoming = next(waiting, None) if upcoming in done else upcoming
