"""Running another tool's container component on this machine, without its image."""

import json
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from samerun.components import runtime
from samerun.components.errors import ArgumentError
from samerun.components.spec import Spec

_FIXED_PATHS = threading.Lock()


def is_true(text: str) -> bool:
    """Read a condition as Kubeflow does."""
    return text.strip().lower() in ("true", "t", "yes", "y", "on", "1")


def value_text(value: Any) -> str:
    """Return an argument as Kubeflow passes it. A string is taken to be that already."""
    if isinstance(value, str | bool) or hasattr(value, "__fspath__"):
        return str(value)
    return json.dumps(value, default=runtime.plain)


def output_paths(spec: Spec, folder: Path, files: dict[str, str]) -> dict[str, Path]:
    """Return where the task's folder is to hold each output, by its name in the YAML."""
    parameters, results = spec.interface.parameters, spec.interface.results
    return {
        **{p.alias or p.name: folder / files[p.name] for p in parameters if p.kind == "output"},
        **{port.name: folder / f"out/result-{number}" for number, port in enumerate(results)},
    }


def resolve_command(
    spec: Spec, folder: Path, values: dict[str, Any], files: dict[str, str]
) -> list[str]:
    """Return the command with its placeholders filled in. Each value stays one word."""
    defaults = {port.name: port.default for port in spec.interface.parameters}
    given = {name: value for name, value in {**defaults, **values}.items() if value is not None}
    outputs = {**output_paths(spec, folder, files), **spec.file_outputs}

    def text(name: str) -> str:
        if name in files:
            return (folder / files[name]).read_bytes().decode(errors="surrogateescape")
        return value_text(given[name])

    def words(item: Any) -> list[str]:
        if isinstance(item, list):
            return [word for child in item for word in words(child)]
        if not isinstance(item, dict):
            return [] if item is None else [str(item)]
        ((key, name),) = item.items()
        if key == "concat":
            return ["".join(words(name))]
        if key == "if":
            return words(
                name["then"] if is_true("".join(words(name["cond"]))) else name.get("else")
            )
        if key in ("outputPath", "outputUri"):
            return [str(outputs[name])]
        if key == "isPresent":
            return [str(name in given or name in files)]
        if key not in ("inputValue", "inputPath", "inputUri"):
            raise ArgumentError(
                f"{spec.interface.name} uses {key}, which only Kubeflow can fill in"
            )
        if name not in given and name not in files:
            return []
        if key == "inputValue":
            return [text(name)]
        if name not in files:
            path = folder / f"value-{sorted(given).index(name)}"
            path.write_bytes(text(name).encode(errors="surrogateescape"))
            return [str(path)]
        return [str(folder / files[name])]

    command = words(spec.command)
    if not command or any("\0" in word for word in command):
        raise ArgumentError(
            f"{spec.interface.name} has no command of its own, or a NUL in an argument"
        )
    return command


@contextmanager
def collecting_file_outputs(spec: Spec, folder: Path, files: dict[str, str]) -> Iterator[None]:
    """Copy what the block writes at the paths of `fileOutputs`. All tasks share those paths here,
    so they take turns, and what an earlier one left does not count."""
    paths = {name: Path(path) for name, path in spec.file_outputs.items()}
    with _FIXED_PATHS if paths else nullcontext():
        before = {name: _stamps(path) for name, path in paths.items()}
        yield
        for name, path in paths.items():
            if path.exists() and _stamps(path) != before[name]:
                copy = shutil.copytree if path.is_dir() else shutil.copyfile
                copy(path, output_paths(spec, folder, files)[name])


def _stamps(path: Path) -> list[tuple[int, int, int]]:
    found = [item.lstat() for item in (path, *path.rglob("*"))] if path.exists() else []
    return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in found]


def read_value(kind: str, text: str) -> Any:
    """Read an output. Kubeflow does not check that JSON is of the declared kind."""
    return json.loads(text) if kind in ("list", "dict") else runtime.parse(kind, text)


def read_results(spec: Spec, out: Path) -> list[Any]:
    """Return the values that the command wrote. Raises `OSError` or `ValueError` if it did not."""
    values = []
    for number, port in enumerate(spec.interface.results):
        if not (file := out / f"result-{number}").exists():
            raise ValueError(f"it did not write {port.name}")
        values.append(read_value(port.kind, file.read_text(encoding="utf-8")))
    return values
