"""component.yaml: writing it, and reading it whoever wrote it."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

from samerun.components import runtime
from samerun.components.interface import Interface, Port
from samerun.components.program import Program
from samerun.core.errors import FormatError
from samerun.storage.foreign.yaml_files import read_yaml

_ANNOTATION = "samerun"
_KINDS = {
    "integer": "int", "int": "int", "float": "float", "double": "float", "boolean": "bool",
    "bool": "bool", "string": "str", "str": "str", "text": "str", "jsonarray": "list",
    "list": "list", "jsonobject": "dict", "dict": "dict",
}  # fmt: skip


@dataclass(frozen=True)
class Spec:
    """A built component. `program` is None for a container that another tool described."""

    interface: Interface
    image: str
    program: Program | None
    command: list[Any] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    text: str | None = None


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Go's YAML readers take a bare y or n for a boolean, and 1e3 for a number.
        risky = len(data) == 1 or (data[:1] in "0123456789.-+" and not data.startswith("--"))
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, "|" if "\n" in data else "'" if risky else None
        )

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def portable_default(port: Port) -> Any:
    """Return a default if Kubeflow can carry it exactly. If not, the program's own applies."""

    def exact(value: Any) -> bool:
        if isinstance(value, dict):
            return all(
                isinstance(key, str) and exact(key) and exact(item) for key, item in value.items()
            )
        if isinstance(value, list):
            return all(exact(item) and type(item) is not int for item in value)
        if type(value) in (int, float):
            return bool(abs(value) <= 2**53)
        return (
            value is None
            or type(value) is bool
            or (type(value) is str and not any(s in value for s in ("$", "{{")))
        )

    typed = type(port.default).__name__ in (
        port.kind,
        {"any": "str", "float": "int"}.get(port.kind),
    )
    return port.default if typed and exact(port.default) else None


def to_yaml(spec: Spec) -> str:
    """Return the text of component.yaml."""
    if spec.text is not None:
        return spec.text
    assert spec.program is not None
    interface = spec.interface
    arguments: list[Any] = []
    for port in interface.parameters:
        placeholder = (
            "outputPath" if port.kind == "output" else "inputPath" if port.is_file else "inputValue"
        )
        words: list[Any] = ["--" + port.name.replace("_", "-"), {placeholder: port.name}]
        arguments += (
            [{"if": {"cond": {"isPresent": port.name}, "then": words}}] if port.optional else words
        )
    if interface.results:
        arguments += [
            "----output-paths",
            *({"outputPath": port.name} for port in interface.results),
        ]
    command = ["python3", "-u", "-c", spec.program.text]
    if spec.program.requirements:
        pip = (
            "python3 -m pip install --quiet --no-warn-script-location "
            f"{shlex.join(spec.program.requirements)}"
        )
        command = ["sh", "-c", f'({pip} || {pip} --user) && exec "$0" "$@"', *command]
    own = {**interface.for_runtime(), "requirements": spec.program.requirements}
    document = {
        "name": interface.name,
        "description": interface.description,
        "metadata": {"annotations": {_ANNOTATION: json.dumps(own)}},
        "inputs": [_port(port) for port in interface.parameters if port.kind != "output"],
        "outputs": [
            _port(p)
            for p in (*(p for p in interface.parameters if p.kind == "output"), *interface.results)
        ],
        "implementation": {
            "container": {"image": spec.image, "command": command, "args": arguments}
        },
    }
    present = {key: value for key, value in document.items() if value}
    return yaml.dump(present, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _port(port: Port) -> dict[str, Any]:
    default = portable_default(port)
    text = (
        default
        if isinstance(default, str | None)
        else str(default)
        if isinstance(default, bool)
        else json.dumps(default)
    )
    fields = {
        "name": port.name,
        "type": port.type,
        "description": port.description,
        "default": text,
        "optional": port.optional or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


class _PortDocument(msgspec.Struct):
    name: str
    type: Any = None
    description: str | None = None
    default: Any = None
    optional: bool = False


class _Container(msgspec.Struct):
    image: str
    command: list[Any] | None = None
    args: list[Any] | None = None
    env: dict[str, Any] | None = None


class _Implementation(msgspec.Struct):
    container: _Container


class _Document(msgspec.Struct):
    implementation: _Implementation
    name: str = "Component"
    description: str | None = None
    inputs: list[_PortDocument] | None = None
    outputs: list[_PortDocument] | None = None
    metadata: dict[str, dict[str, Any] | None] | None = None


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
        return _spec(msgspec.convert(loaded, _Document), text)
    except (msgspec.MsgspecError, ValueError, KeyError, TypeError, IndexError) as error:
        raise FormatError(f"{path} is not a container component: {error}") from error


def _spec(document: _Document, text: str) -> Spec:
    container, inputs, outputs = (
        document.implementation.container,
        document.inputs or [],
        document.outputs or [],
    )
    command = [*(container.command or ()), *(container.args or ())]
    note = ((document.metadata or {}).get("annotations") or {}).get(_ANNOTATION)
    if note is not None:
        own, words = msgspec.json.decode(note, type=_Own), container.command or []
        optional = {port.name for port in inputs if port.optional}
        parameters = [
            Port(n, kind, optional=n in optional, nullable=null)
            for n, (kind, null) in own.inputs.items()
        ]
        results = [Port(name, kind) for name, kind in own.outputs.items()]
        interface = Interface(
            document.name, document.description, tuple(parameters), tuple(results), own.tuple_name
        )
        return Spec(
            interface, container.image, Program(str(words[-1]), tuple(own.requirements)), text=text
        )
    used = set(placeholders(command))
    known = {"input": {port.name for port in inputs}, "output": {port.name for port in outputs}}
    for placeholder, name in used:
        if name not in known["output" if placeholder == "outputPath" else "input"]:
            raise ValueError(f"{placeholder} names {name!r}, which is not a port")
    parameters, results = [], []
    for port in inputs:
        kind = _KINDS.get(
            str(port.type).lower(), "any" if ("inputValue", port.name) in used else "file"
        )
        default = port.default
        if isinstance(default, str) and kind != "file":
            default = runtime.parse(kind, default)
        parameters.append(
            Port(
                port.name,
                kind,
                optional=port.optional or default is not None,
                nullable=port.optional,
                default=default,
            )
        )
    for port in outputs:
        if (kind := _KINDS.get(str(port.type).lower(), "output")) == "output":
            parameters.append(Port(port.name, kind))
        else:
            results.append(Port(port.name, kind))
    interface = Interface(
        document.name,
        document.description,
        tuple(parameters),
        tuple(results),
        "Outputs" if len(results) > 1 else None,
    )
    return Spec(
        interface,
        container.image,
        None,
        command,
        {k: str(v) for k, v in (container.env or {}).items()},
        text,
    )


def placeholders(item: Any) -> list[tuple[str, str]]:
    """Return the placeholders in a command, and raise for one that is not known."""
    if isinstance(item, list):
        return [found for child in item for found in placeholders(child)]
    if not isinstance(item, dict):
        return []
    value: Any
    ((key, value),) = item.items() if len(item) == 1 else [(str(list(item)), None)]
    if key in ("inputValue", "inputPath", "outputPath", "isPresent"):
        return [(key, str(value))]
    if key not in ("concat", "if"):
        raise ValueError(f"the placeholder {key} is not supported")
    return placeholders(
        value if key == "concat" else [value["cond"], value["then"], value.get("else")]
    )
