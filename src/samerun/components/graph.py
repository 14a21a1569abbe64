"""The tasks of a graph component, what feeds each, and the order in which they can run."""

from __future__ import annotations

import graphlib
import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

COMPARISONS = {
    "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt,
    "<=": operator.le,
}  # fmt: skip


class Link(NamedTuple):
    """An output of a task or, with no task, an input of the graph."""

    task: str | None
    name: str


class Condition(NamedTuple):
    """`not`, `and`, `or` or one of `COMPARISONS`, over constants, links and conditions."""

    operator: str
    operands: tuple[Any, ...]


class Reference(msgspec.Struct, frozen=True):
    """How a task names its component."""

    name: Any = None
    url: str | None = None
    digest: Any = None
    spec: Any = None


@dataclass(frozen=True)
class GraphTask:
    """`component` is a `Spec` where the graph holds it, and otherwise a `Reference`."""

    component: Any
    arguments: dict[str, str | Link]
    enabled: str | Link | Condition
    retries: int | None

    def links(self) -> Iterator[Link]:
        """Yield all that the task waits for."""
        pending = [*self.arguments.values(), self.enabled]
        for item in pending:
            if isinstance(item, Link):
                yield item
            elif isinstance(item, Condition):
                pending += item.operands


@dataclass(frozen=True)
class Graph:
    """`tasks` are in an order in which they can run. `file` is where the graph was read."""

    tasks: dict[str, GraphTask]
    outputs: dict[str, str | Link]
    file: Path


class _Retries(msgspec.Struct, rename="camel"):
    max_retries: int | None = None


class _Options(msgspec.Struct, rename="camel"):
    retry_strategy: _Retries | None = None


class _Task(msgspec.Struct, rename="camel"):
    component_ref: Reference
    arguments: dict[str, Any] | None = None
    is_enabled: Any = None
    execution_options: _Options | None = None


class GraphDocument(msgspec.Struct, rename="camel"):
    """`implementation.graph` of component.yaml."""

    tasks: dict[str, _Task]
    output_values: dict[str, Any] | None = None


def as_text(value: Any) -> str:
    """Return a constant of component.yaml as Kubeflow passes it."""
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)


def read_graph(
    document: GraphDocument, inputs: set[str], outputs: set[str], file: Path,
    read_component: Callable[[Any], Any],
) -> Graph:  # fmt: skip
    """Return the graph, or raise `ValueError` for a link that leads nowhere or in a circle."""
    tasks = {}
    for name, task in document.tasks.items():
        reference, options = task.component_ref, task.execution_options
        if reference == Reference():
            raise ValueError(f"the task {name!r} names no component")
        retries = options and options.retry_strategy and options.retry_strategy.max_retries
        tasks[name] = GraphTask(
            reference if reference.spec is None else read_component(reference.spec),
            {key: _argument(v) for key, v in (task.arguments or {}).items() if v is not None},
            "true" if task.is_enabled is None else _condition(task.is_enabled),
            retries if isinstance(retries, int) and retries >= 0 else None,
        )
    values = {name: _argument(value) for name, value in (document.output_values or {}).items()}
    if unknown := values.keys() - outputs:
        raise ValueError(f"outputValues names {min(unknown)!r}, which is not an output")
    links = {name: list(task.links()) for name, task in tasks.items()}
    for link in (*(link for own in links.values() for link in own), *values.values()):
        if isinstance(link, Link) and link.task is None and link.name not in inputs:
            raise ValueError(f"graphInput names {link.name!r}, which is not an input")
        if isinstance(link, Link) and link.task is not None and link.task not in tasks:
            raise ValueError(f"taskOutput names the task {link.task!r}, which is not in the graph")
    waits = {name: [k.task for k in own if k.task is not None] for name, own in links.items()}
    try:
        order = list(graphlib.TopologicalSorter(waits).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"its tasks form a cycle: {' -> '.join(error.args[1])}") from error
    return Graph({name: tasks[name] for name in order}, values, file)


def _argument(value: Any) -> str | Link:
    match value:
        case {"graphInput": {"inputName": str(name)}}:
            return Link(None, name)
        case {"taskOutput": {"taskId": str(task), "outputName": str(name)}}:
            return Link(task, name)
        case dict() | list():
            raise ValueError("an argument is a constant, a graphInput or a taskOutput")
    return as_text(value)


def _condition(value: Any) -> str | Link | Condition:
    if isinstance(value, dict) and len(value) == 1:
        match next(iter(value.items())):
            case "not", operand:
                return Condition("not", (_condition(operand),))
            case name, {"op1": one, "op2": other} if name in ("and", "or", *COMPARISONS):
                return Condition(name, (_condition(one), _condition(other)))
    return _argument(value)
