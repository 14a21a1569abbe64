"""A built component, and writing it as component.yaml."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

import yaml

from samerun.components.graph import Graph
from samerun.components.interface import Interface, Port
from samerun.components.program import Program

ANNOTATION = "samerun"
"""The key in `metadata.annotations` under which samerun notes its own ports."""


@dataclass(frozen=True)
class Spec:
    """A built component. `program` is None for a graph, and for another tool's container."""

    interface: Interface
    image: str
    program: Program | None
    command: list[Any] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    text: str | None = None
    file_outputs: dict[str, str] = field(default_factory=dict)
    """The outputs that the command writes at paths of its own choice."""
    graph: Graph | None = None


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
        "metadata": {"annotations": {ANNOTATION: json.dumps(own)}},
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
