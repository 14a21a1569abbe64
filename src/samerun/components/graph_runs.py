"""Running a graph component: its tasks one after another, with files between them."""

from __future__ import annotations

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samerun.components import containers, loading, runtime
from samerun.components.errors import ArgumentError, ComponentError
from samerun.components.graph import COMPARISONS, Condition, Graph, GraphTask, Link, Reference
from samerun.components.interface import Port
from samerun.components.port_types import kind_named
from samerun.components.spec import Spec
from samerun.components.tasks import Execute, Settings, Task, output_path
from samerun.core.errors import FormatError, SamerunError

MAX_NESTING = 40


class _Given(NamedTuple):
    """An argument of a custom type. Only the port that takes it can tell if it is a path."""

    value: Any


Datum = Path | _Given
"""What travels along a link. A path holds a task's output, or the text of a value."""


def resolved(
    spec: Spec, above: tuple[Path, ...] = (), known: dict[Path, Spec] | None = None
) -> Spec:
    """Return a graph with every task's component read and its links checked, before any runs."""
    if (graph := spec.graph) is None:
        return spec
    known = {} if known is None else known
    above = above or (graph.file.resolve(),)
    tasks = {}
    for name, task in graph.tasks.items():
        if isinstance(task.component, Reference):
            file = loading.referenced_file(task.component, graph.file).resolve()
            if file in above:
                cycle = " -> ".join(map(str, (*above[above.index(file) :], file)))
                raise FormatError(f"these components form a cycle: {cycle}")
            if len(above) > MAX_NESTING:
                raise FormatError(f"{above[0]} nests graphs more than {MAX_NESTING} deep")
            if file not in known:
                known[file] = resolved(loading.from_yaml(file), (*above, file), known)
            inner = known[file]
        else:
            inner = resolved(task.component, above, known)
        tasks[name] = dataclasses.replace(task, component=inner)
    graph = dataclasses.replace(graph, tasks=tasks)
    _check_links(spec, graph)
    return dataclasses.replace(spec, graph=graph)


def _check_links(spec: Spec, graph: Graph) -> None:
    links = [link for task in graph.tasks.values() for link in task.links()]
    for link in (*links, *graph.outputs.values()):
        if isinstance(link, Link) and link.task is not None:
            offered = _outputs(graph.tasks[link.task].component)
            if link.name not in offered:
                raise FormatError(
                    f"{graph.file}: the task {link.task!r} has no output {link.name!r}"
                )
    for name, task in graph.tasks.items():
        inputs = _inputs(task.component)
        if unknown := task.arguments.keys() - inputs.keys():
            raise FormatError(f"{graph.file}: the task {name!r} has no input {min(unknown)!r}")
        if missing := {n for n, port in inputs.items() if not port.optional} - {*task.arguments}:
            raise FormatError(f"{graph.file}: the task {name!r} needs {min(missing)!r}")
    if unset := _outputs(spec).keys() - graph.outputs.keys():
        raise FormatError(f"{graph.file}: outputValues lacks {min(unset)!r}")


def containers_in(spec: Spec) -> list[Spec]:
    """Return the components of other tools that a resolved component is made of."""
    found, seen = [spec], {id(spec)}
    for one in found:
        inner = (
            {id(t.component): t.component for t in one.graph.tasks.values()} if one.graph else {}
        )
        found += [component for key, component in inner.items() if key not in seen]
        seen.update(inner)
    return [one for one in found if one.program is None and one.graph is None]


def _inputs(spec: Spec) -> dict[str, Port]:
    return {port.name: port for port in spec.interface.parameters if port.kind != "output"}


def _outputs(spec: Spec) -> dict[str, Port]:
    files = (port for port in spec.interface.parameters if port.kind == "output")
    return {port.alias or port.name: port for port in (*files, *spec.interface.results)}


class GraphCall:
    """A call of a resolved graph whose arguments have been checked, as a `Task` is."""

    def __init__(self, spec: Spec, settings: Settings, arguments: dict[str, Any]) -> None:
        self._spec, self._settings, self._arguments = spec, settings, arguments
        self.outputs: dict[str, Path] = {}
        for port in (port for port in spec.interface.parameters if port.name in arguments):
            port.check(arguments[port.name])
            if port.kind == "output":
                self.outputs[port.name] = output_path(port.name, arguments[port.name])

    def run(self, execute: Execute) -> Any:
        """Run the tasks, and return the outputs. That of a task that did not run is None."""
        with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
            runner = _Runner(Path(scratch), self._settings, execute)
            given: dict[str, Datum] = {}
            for name, port in _inputs(self._spec).items():
                if (value := self._arguments.get(name)) is not None:
                    custom = port.kind == "any" and not kind_named(port.type)
                    given[name] = _Given(value) if custom else runner.stored(value)
            made = runner.graph(self._spec, given)
            try:
                values = [
                    containers.read_value(port.kind, _text(made[port.name]))
                    if port.name in made
                    else None
                    for port in self._spec.interface.results
                ]
            except (OSError, ValueError) as error:
                problem = f"{self._spec.interface.name} left an output that cannot be read: {error}"
                raise ComponentError(problem) from error
            for name, port in _outputs(self._spec).items():
                if port.kind == "output" and name in made:
                    _copy(runner.as_file(made[name], port), self.outputs[port.name])
        return self._spec.interface.returned(values)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)


def _text(datum: Datum) -> str:
    if isinstance(datum, _Given):
        return containers.value_text(datum.value)
    return datum.read_bytes().decode(errors="surrogateescape")


class _Runner:
    def __init__(self, scratch: Path, settings: Settings, execute: Execute) -> None:
        self._paths: Iterator[Path] = (scratch / str(n) / "data" for n in itertools.count())
        self._settings, self._execute = settings, execute

    def stored(self, value: Any) -> Path:
        runtime.write("str", containers.value_text(value), str(path := next(self._paths)))
        return path

    def as_file(self, datum: Datum, port: Port) -> Path:
        if isinstance(datum, Path):
            return datum
        if not port.is_file:
            return self.stored(datum.value)
        if not (isinstance(datum.value, str) or hasattr(datum.value, "__fspath__")):
            raise ArgumentError(f"{port.name} must be a path, not {type(datum.value).__name__}")
        return Path(datum.value)

    def graph(self, spec: Spec, given: dict[str, Datum]) -> dict[str, Datum]:
        assert spec.graph is not None
        known: dict[Link, Datum] = {
            Link(None, name): given[name] if name in given else self.stored(port.default)
            for name, port in _inputs(spec).items()
            if name in given or port.default is not None
        }

        def present(arguments: dict[str, str | Link]) -> dict[str, Datum]:
            return {
                name: known[source] if isinstance(source, Link) else self.stored(source)
                for name, source in arguments.items()
                if not isinstance(source, Link) or source in known
            }

        for name, task in spec.graph.tasks.items():
            # As in Kubeflow, what waits for a task that did not run does not run either.
            if any(link.task is not None and link not in known for link in task.links()):
                continue
            try:
                if containers.is_true(_evaluated(task.enabled, known)):
                    made = self._task(task, present(task.arguments))
                    known |= {Link(name, output): datum for output, datum in made.items()}
            except (SamerunError, OSError, ValueError) as error:
                raise ComponentError(f"{spec.interface.name}, task {name!r}: {error}") from error
        return present(spec.graph.outputs)

    def _task(self, task: GraphTask, given: dict[str, Datum]) -> dict[str, Datum]:
        spec: Spec = task.component
        if spec.graph is not None:
            return self.graph(spec, given)
        inputs, outputs = _inputs(spec), _outputs(spec)
        made = {name: next(self._paths) for name in outputs}
        files = {name: self.as_file(datum, inputs[name]) for name, datum in given.items()}
        arguments: dict[str, Any]
        if spec.program is None:  # its values stay the very text that the task before wrote
            ports = [dataclasses.replace(port, kind="file") for port in inputs.values()]
            ports += [Port(f"its output {name}", "output", alias=name) for name in outputs]
            interface = dataclasses.replace(
                spec.interface, parameters=tuple(ports), results=(), tuple_name=None
            )
            spec = dataclasses.replace(spec, interface=interface)
            arguments = {**files, **{f"its output {name}": path for name, path in made.items()}}
        else:
            arguments = {name: _parsed(inputs[name], path) for name, path in files.items()}
            arguments |= {name: made[name] for name, p in outputs.items() if p.kind == "output"}
        retries = self._settings.retries if task.retries is None else task.retries
        settings = dataclasses.replace(self._settings, retries=retries)
        result = Task(spec, settings, spec.interface.bind((), arguments), None).run(self._execute)
        values = runtime.outputs(spec.interface.for_runtime(), result)
        for port, value in zip(spec.interface.results, values, strict=True):
            runtime.write(port.kind, value, str(made[port.name]))
        return {**made}


def _parsed(port: Port, path: Path) -> Any:
    return runtime.parse(port.kind, str(path) if port.is_file else _text(path), port.nullable)


def _evaluated(item: str | Link | Condition, known: dict[Link, Datum]) -> str:
    if isinstance(item, Link):
        return _text(known[item]) if item in known else ""
    if not isinstance(item, Condition):
        return item
    operands: list[Any] = [_evaluated(operand, known).strip() for operand in item.operands]
    if item.operator not in COMPARISONS:
        truths = list(map(containers.is_true, operands))
        return str({"not": not truths[0], "and": all(truths), "or": any(truths)}[item.operator])
    if {operand.lower() for operand in operands} <= {"true", "false"}:
        operands = [operand.lower() for operand in operands]
    with suppress(ValueError):
        operands = list(map(float, operands))
    return str(COMPARISONS[item.operator](*operands))
