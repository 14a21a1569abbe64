"""Reading component.yaml, whoever wrote it. Reading runs nothing and fetches nothing."""

from __future__ import annotations

import hashlib
import itertools
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from samerun.components.graph import GraphDocument, Reference, as_text, read_graph
from samerun.components.interface import Interface, Port
from samerun.components.port_types import kind_named
from samerun.components.program import Program
from samerun.components.spec import ANNOTATION, Spec
from samerun.core.errors import FormatError, MissingError
from samerun.core.text import plain
from samerun.storage.foreign.yaml_files import MAX_YAML_BYTES, read_yaml

INPUT_PLACEHOLDERS = (
    "inputValue", "inputPath", "inputUri", "isPresent", "inputMetadata", "inputOutputPortName",
)  # fmt: skip
OUTPUT_PLACEHOLDERS = ("outputPath", "outputUri")
_BARE_PLACEHOLDERS = ("outputMetadata", "executorInput")
_MOST_SEARCHED = 10_000


class _Port(msgspec.Struct):
    name: str
    type: Any = None
    description: Any = None
    default: Any = None
    optional: bool | None = False


class _Container(msgspec.Struct, rename="camel"):
    image: str
    command: list[Any] | None = None
    args: list[Any] | None = None
    env: dict[str, Any] | None = None
    file_outputs: dict[str, str] | None = None


class _Implementation(msgspec.Struct):
    container: _Container | None = None
    graph: GraphDocument | None = None


class _Metadata(msgspec.Struct):
    annotations: dict[Any, Any] | None = None


class _Document(msgspec.Struct):
    implementation: _Implementation
    name: str | None = None
    description: str | None = None
    inputs: list[_Port] | None = None
    outputs: list[_Port] | None = None
    metadata: _Metadata | None = None


class _Own(msgspec.Struct):
    inputs: dict[str, tuple[str, bool]]
    outputs: dict[str, str]
    requirements: list[str]
    tuple_name: str | None = msgspec.field(name="tuple")


def from_yaml(path: Path) -> Spec:
    """Read component.yaml."""
    loaded, text = read_yaml(path)
    try:
        if isinstance(loaded, dict) and "deploymentSpec" in loaded:
            raise ValueError("it is a compiled kfp 2 pipeline, which only kfp runs")
        return _spec(path.absolute(), loaded, text)
    except (msgspec.MsgspecError, ValueError, KeyError, TypeError, IndexError) as error:
        raise FormatError(
            f"{path} is not a container component or a graph: {plain(str(error), 500)}"
        ) from error


def referenced_file(reference: Reference, graph_file: Path) -> Path:
    """Return the file of a task's component: at a local `url`, or else a copy with its digest."""
    url = reference.url or ""
    if url and ("://" not in url or url.startswith("file://")):
        file = graph_file.parent / (url if "://" not in url else unquote(url[len("file://") :]))
        if not os.path.isfile(file):
            raise MissingError(f"{graph_file} needs {plain(url, 300)}, which does not exist")
        return file
    files = graph_file.parent.rglob("*.y*ml") if reference.digest else iter(())
    for file in itertools.islice(files, _MOST_SEARCHED):
        if file.is_file() and file.stat().st_size <= MAX_YAML_BYTES:
            content = file.read_bytes().replace(b"\r\n", b"\n")
            if hashlib.sha256(content).hexdigest() == reference.digest:
                return file
    raise MissingError(
        f"{graph_file} needs the component {plain(str(reference.url or reference.name), 300)}, and "
        "samerun downloads nothing. Give a local path as its url or, if it has a digest, save it "
        f"anywhere under {graph_file.parent}."
    )


def _spec(path: Path, loaded: Any, text: str | None = None) -> Spec:
    document = msgspec.convert(loaded, _Document, strict=False)
    text = repr(loaded) if text is None else text
    container, graph = document.implementation.container, document.implementation.graph
    inputs, outputs = (
        {port.name for port in ports or ()} for ports in (document.inputs, document.outputs)
    )
    if (len(inputs), len(outputs)) != (len(document.inputs or ()), len(document.outputs or ())):
        raise ValueError("two inputs, or two outputs, have one name")
    if container is None and graph is not None:
        read = read_graph(graph, inputs, outputs, path, partial(_spec, path))
        return Spec(_interface(document, inputs), "", None, text=text, graph=read)
    if container is None or graph is not None:
        raise ValueError("its implementation must be one of container and graph")
    notes = document.metadata and document.metadata.annotations
    if notes and ANNOTATION in notes:
        return _own_spec(
            document, container, msgspec.json.decode(notes[ANNOTATION], type=_Own), text
        )
    command, fixed = [*(container.command or ()), *(container.args or ())], container.file_outputs
    used = [*placeholders(command), *(("fileOutputs", name) for name in fixed or ())]
    for placeholder, name in used:
        known = inputs if placeholder in INPUT_PLACEHOLDERS else outputs
        if name not in known and placeholder not in _BARE_PLACEHOLDERS:
            raise ValueError(f"{placeholder} names {name!r}, which is not a port")
    by_value = {name for placeholder, name in used if placeholder == "inputValue"}
    env = {name: str(value) for name, value in (container.env or {}).items()}
    interface = _interface(document, by_value)
    return Spec(interface, container.image, None, command, env, text, fixed or {})


def _own_spec(document: _Document, container: _Container, own: _Own, text: str) -> Spec:
    optional = {port.name for port in document.inputs or () if port.optional}
    parameters = [
        Port(name, kind, optional=name in optional, nullable=nullable)
        for name, (kind, nullable) in own.inputs.items()
    ]
    results = tuple(Port(name, kind) for name, kind in own.outputs.items())
    name = document.name or "Component"
    interface = Interface(name, document.description, tuple(parameters), results, own.tuple_name)
    program = Program(str((container.command or [])[-1]), tuple(own.requirements))
    return Spec(interface, container.image, program, text=text)


def _interface(document: _Document, by_value: set[str]) -> Interface:
    """Kubeflow passes text. So a default stays as it is written, and JSON may be of any kind."""
    parameters, results = [], []
    for port in document.inputs or ():
        kind = kind_named(port.type) or ("any" if port.name in by_value else "file")
        default = None if port.default is None else as_text(port.default)
        parameters.append(
            Port(
                port.name,
                "any" if kind in ("list", "dict") else kind,
                port.type,
                optional=bool(port.optional) or default is not None,
                nullable=bool(port.optional),
                default=default,
            )
        )
    taken = {port.name for port in (*parameters, *(document.outputs or ()))}
    inputs = {port.name for port in parameters}
    for port in document.outputs or ():
        made = Port(port.name, kind_named(port.type) or "output", port.type)
        if made.kind != "output":
            results.append(made)
            continue
        while made.name in inputs or (made.alias and made.name in taken):
            made = replace(made, name=f"{made.name}_output", alias=port.name)
        taken.add(made.name)
        parameters.append(made)
    return Interface(
        document.name or "Component",
        document.description,
        tuple(parameters),
        tuple(results),
        "Outputs" if len(results) > 1 else None,
    )


def placeholders(item: Any) -> list[tuple[str, str]]:
    """Return the placeholders in a command, and raise for one that is not known."""
    if isinstance(item, list):
        return [found for child in item for found in placeholders(child)]
    if not isinstance(item, dict):
        return []
    match list(item.items()):
        case [("concat", parts)]:
            return placeholders(parts)
        case [("if", {"cond": condition, "then": then} as branches)]:
            return placeholders([condition, then, branches.get("else")])
        case [(key, str(name))] if key in (*INPUT_PLACEHOLDERS, *OUTPUT_PLACEHOLDERS):
            return [(key, name)]
        case [(key, _)] if key in _BARE_PLACEHOLDERS:
            return [(key, "")]
    raise ValueError(f"{item!r} is not a placeholder. If it is text, put it in quotes")
