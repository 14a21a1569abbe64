"""A component's name and ports, read from a function's signature and docstring."""

from __future__ import annotations

import collections
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samerun.adapters.registry import ancestry
from samerun.components import port_types
from samerun.components.errors import ArgumentError, BuildError
from samerun.source.functions import closure_values
from samerun.source.wrappers import innermost

_ACCEPTED: dict[str, Any] = {
    "int": int, "float": (int, float), "bool": bool, "str": str, "dict": dict,
    "list": (list, tuple), "tuple": (list, tuple), "set": (set, frozenset),
}  # fmt: skip


@dataclass(frozen=True)
class _File:
    type: Any = None

    def __class_getitem__(cls, type: Any) -> Any:
        return cls(type)


class InputFile(_File):
    """Annotates a component's parameter that gets the path of a file or folder to read.

    `InputPath` is the same class, under Kubeflow's name.

    Args:
        type: An optional Kubeflow type name, as in `InputFile["CSV"]` or `InputPath("CSV")`.

    Example:
        >>> from pathlib import Path
        >>> from samerun import InputFile
        >>> @samerun.component
        ... def count_columns(table: InputFile["CSV"]) -> int:
        ...     return len(Path(table).read_text().split(","))
        >>> _ = Path("data.csv").write_text("1,2,3")
        >>> count_columns.run(table="data.csv")
        3
    """


class OutputFile(_File):
    """Annotates a component's parameter that gets the path of a file or folder to write.

    Pass `run` the path where you want the output. It appears there only if the task succeeds.
    `OutputPath` is the same class, under Kubeflow's name.

    Args:
        type: An optional Kubeflow type name, as in `OutputFile["CSV"]` or `OutputPath("CSV")`.

    Example:
        >>> from pathlib import Path
        >>> from samerun import OutputFile
        >>> @samerun.component
        ... def greet(name: str, letter: OutputFile):
        ...     Path(letter).write_text(f"Hello, {name}")
        >>> greet.run(name="Ada", letter="letter.txt")
        >>> Path("letter.txt").read_text()
        'Hello, Ada'
    """


InputPath, OutputPath = InputFile, OutputFile


@dataclass(frozen=True)
class Port:
    """An input or output. `kind` is a key of `KUBEFLOW_TYPES`, or `file` or `output`."""

    name: str
    kind: str
    type: Any = None
    description: str | None = None
    optional: bool = False
    nullable: bool = False
    default: Any = None
    alias: str | None = None
    """The name in the YAML, where `name` had to differ from an input's."""

    @property
    def is_file(self) -> bool:
        """Whether Kubeflow carries it as a file."""
        return self.kind in ("file", "output", "array", "tensor")

    def check(self, value: object) -> None:
        """Raise unless the port takes `value`."""
        if self.kind == "any" or (value is None and self.nullable):
            return
        if self.kind in ("file", "output", "path"):
            fits = isinstance(value, str) or hasattr(value, "__fspath__")
        elif self.kind in _ACCEPTED:
            fits = isinstance(value, _ACCEPTED[self.kind]) and (
                self.kind == "bool" or not isinstance(value, bool)
            )
            fits |= self.kind in (
                "int",
                "float",
            ) and f"numpy.{'integer' if self.kind == 'int' else 'number'}" in ancestry(type(value))
        else:
            fits = port_types.kind_of(type(value)) == self.kind
        if not fits:
            wanted = "a path" if self.kind in ("file", "output", "path") else f"of type {self.kind}"
            raise ArgumentError(f"{self.name} must be {wanted}, not {type(value).__name__}")


@dataclass(frozen=True)
class Interface:
    """`parameters` include output files. `tuple_name` is set where the result has named fields."""

    name: str
    description: str | None
    parameters: tuple[Port, ...]
    results: tuple[Port, ...]
    tuple_name: str | None = None
    positional: tuple[str, ...] = ()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return arguments by name, or raise for one that is unknown, repeated or missing."""
        ports = {port.name: port for port in self.parameters}
        if len(args) > len(ports):
            raise ArgumentError(f"{self.name} takes {len(ports)} arguments, not {len(args)}")
        given = dict(zip(ports, args, strict=False))
        for name, value in kwargs.items():
            name = name if name in ports else next((p for p in ports if pythonic(p) == name), name)
            if name not in ports or name in given:
                problem = (
                    "was given twice"
                    if name in given
                    else f"is not one of {', '.join(ports) or 'no inputs'}"
                )
                raise ArgumentError(f"{self.name}: {name} {problem}")
            given[name] = value
        if missing := [
            name for name, port in ports.items() if not port.optional and name not in given
        ]:
            raise ArgumentError(f"{self.name} needs {', '.join(missing)}")
        return {name: given[name] for name in ports if name in given}

    def returned(self, values: list[Any]) -> Any:
        """Return the results' values as the function would: None, one value, or a named tuple."""
        if self.tuple_name is None:
            return values[0] if values else None
        fields = [p.name if p.name.isidentifier() else pythonic(p.name) for p in self.results]
        return collections.namedtuple(self.tuple_name, fields, rename=True)(*values)

    def for_runtime(self) -> dict[str, Any]:
        """Return what the generated program needs to know."""
        return {
            "inputs": {port.name: [port.kind, port.nullable] for port in self.parameters},
            "required": [port.name for port in self.parameters if not port.optional],
            "positional": list(self.positional),
            "outputs": {port.name: port.kind for port in self.results},
            "tuple": self.tuple_name,
        }


def pythonic(name: str) -> str:
    """Return the keyword for a port such as "Learning rate"."""
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def read_interface(
    function: Callable[..., Any], name: str | None, description: str | None
) -> Interface:
    """Return the interface of a function."""
    import docstring_parser

    inner = innermost(inspect.unwrap(function))
    if inner is None:
        raise BuildError(f"a component is made from a function, not a {type(function).__name__}")
    place = f"{inner.__code__.co_filename}:{inner.__code__.co_firstlineno}"
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise BuildError(f"{place}: a generator cannot be a component")
    signature, doc = (
        inspect.signature(function),
        docstring_parser.parse(inspect.getdoc(function) or ""),
    )
    notes = {parameter.arg_name: parameter.description for parameter in doc.params}

    def resolved(label: str, annotation: Any) -> Any:
        try:
            return port_types.resolve(annotation, {**inner.__globals__, **closure_values(inner)})
        except Exception as error:
            raise BuildError(
                f"{place}: the annotation of {label} cannot be read: {error}"
            ) from error

    def port(label: str, annotation: Any, default: Any = inspect.Parameter.empty) -> Port:
        annotation, nullable = port_types.without_none(resolved(label, annotation))
        annotation = resolved(label, annotation) if nullable else annotation
        file = annotation() if annotation in (InputFile, OutputFile) else annotation
        kubeflow: Any
        if isinstance(file, _File):
            kind = "output" if isinstance(file, OutputFile) else "file"
            named = (
                file.type if isinstance(file.type, str | None) else port_types.port_type(file.type)
            )
            kubeflow = named[1] if isinstance(named, tuple) else named
        elif (found := port_types.port_type(annotation)) is not None:
            kind, kubeflow = found
        else:
            raise BuildError(
                f"{place}: {label} is a {annotation!r}; a port takes plain values, arrays and files"
            )
        optional = default is not inspect.Parameter.empty and kind != "output"
        return Port(
            label,
            kind,
            kubeflow,
            notes.get(label),
            optional,
            nullable or default is None,
            default if optional else None,
        )

    parameters = []
    for p in signature.parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise BuildError(f"{place}: a component's inputs need names, and *{p.name} has none")
        parameters.append(port(p.name, p.annotation, p.default))
    returned = resolved("the result", signature.return_annotation)
    if isinstance(returned, dict) and len(returned) > 1:  # Kubeflow's first way to name outputs
        named_results, returned = returned, collections.namedtuple("Outputs", list(returned))
        returned.__annotations__ = named_results
    fields = getattr(returned, "_fields", None)
    if fields is not None:
        results = [
            port(field, getattr(returned, "__annotations__", {}).get(field, Any))
            for field in fields
        ]
    else:
        results = (
            [] if returned in (signature.empty, None, type(None)) else [port("Output", returned)]
        )
    if any(result.kind in ("file", "output") for result in results):
        raise BuildError(
            f"{place}: an output file is a parameter annotated OutputFile, not a result"
        )
    for group in (parameters, [*results, *(p for p in parameters if p.kind == "output")]):
        if len({pythonic(p.name) for p in group}) < len(group):
            raise BuildError(
                f"{place}: Kubeflow cannot tell apart {', '.join(p.name for p in group)}"
            )
    words = " ".join(filter(None, function.__name__.strip("<>").split("_")))
    summary = "\n\n".join(filter(None, (doc.short_description, doc.long_description)))
    return Interface(
        name or words[:1].upper() + words[1:],
        description or summary or None,
        tuple(parameters),
        tuple(results),
        None if fields is None else returned.__name__,
        tuple(p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_ONLY),
    )
