"""Running another tool's container component on this machine, without its image."""

import json
from pathlib import Path
from typing import Any

from samerun.components import runtime
from samerun.components.errors import ArgumentError
from samerun.components.spec import Spec


def resolve_command(
    spec: Spec, folder: Path, values: dict[str, Any], files: dict[str, str]
) -> list[str]:
    """Return the command with its placeholders filled in. Each value stays one word."""
    defaults = {port.name: port.default for port in spec.interface.parameters}
    given = {name: value for name, value in {**defaults, **values}.items() if value is not None}
    inputs = {port.name for port in spec.interface.parameters if port.kind != "output"}
    results = [port.name for port in spec.interface.results]

    def text(name: str) -> str:
        if name in files and name in inputs:
            return (folder / files[name]).read_text(encoding="utf-8")
        value = given[name]
        return (
            str(value)
            if isinstance(value, str | bool)
            else json.dumps(value, default=runtime.plain)
        )

    def words(item: Any) -> list[str]:
        if isinstance(item, list):
            return [word for child in item for word in words(child)]
        if not isinstance(item, dict):
            return [] if item is None else [str(item)]
        ((key, name),) = item.items()
        if key == "concat":
            return ["".join(words(name))]
        if key == "if":
            holds = "".join(words(name["cond"])).lower() in ("true", "1", "yes")
            return words(name["then"] if holds else name.get("else"))
        if key == "outputPath":
            path = folder / (
                f"out/result-{results.index(name)}" if name in results else files[name]
            )
            return [str(path)]
        if key == "isPresent":
            return [str(name in given or name in files)]
        if name not in given and name not in files:
            return []
        if key == "inputValue":
            return [text(name)]
        if name not in files:
            path = folder / f"value-{sorted(given).index(name)}"
            path.write_text(text(name), encoding="utf-8")
            return [str(path)]
        return [str(folder / files[name])]

    command = words(spec.command)
    if not command or any("\0" in word for word in command):
        raise ArgumentError(
            f"{spec.interface.name} has no command of its own, or a NUL in an argument"
        )
    return command


def read_results(spec: Spec, out: Path) -> list[Any]:
    """Return the values that the command wrote. Raises `OSError` or `ValueError` if it did not."""
    return [
        runtime.parse(port.kind, (out / f"result-{number}").read_text(encoding="utf-8"))
        for number, port in enumerate(spec.interface.results)
    ]
