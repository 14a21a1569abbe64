"""One call of a component: checking its arguments, caching, and bringing back its outputs."""

from __future__ import annotations

import marshal
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from samerun.components import containers, process, runtime
from samerun.components.errors import ArgumentError, ComponentError
from samerun.components.program import merge_requirements
from samerun.components.spec import Spec
from samerun.core.errors import MissingError, UsageError
from samerun.setup.models import file_hash, walk
from samerun.storage.new_run import check_vacant

_RECORDING_NEEDS = (
    "ml_dtypes>=0.5",
    "msgspec>=0.19",
    "numpy",
    "detect-secrets>=1.5",
    "safetensors>=0.8",
    "xxhash>=3.4",
)

Execute = Callable[[Path, dict[str, Any]], str | None]


@dataclass(frozen=True)
class Settings:
    """The arguments of `Component.using`."""

    runner: str = "local"
    packages: Sequence[str] | None = None
    record: str | os.PathLike[str] | None = None
    cache: bool | str | os.PathLike[str] = False
    timeout: float | None = None
    retries: int | None = None
    address: str | None = None
    cpus: float = 1
    gpus: float = 0
    without_image: bool = False
    output_to_stderr: bool = False
    python: str | None = None

    def __post_init__(self) -> None:
        if self.runner not in ("local", "ray"):
            raise UsageError(f"runner must be 'local' or 'ray', not {self.runner!r}")
        for name in ("timeout", "retries", "cpus", "gpus"):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, int if name == "retries" else int | float) and value >= 0
            ):
                raise UsageError(f"{name} must be a number, zero or more, not {value!r}")
        if self.python is not None and (self.packages is not None or self.cache):
            raise UsageError("python names an environment as it is; it takes no packages or cache")
        merge_requirements(self.packages or ())

    @property
    def attempts_after_a_crash(self) -> int:
        """Clusters lose workers, so Ray retries unless told otherwise."""
        return self.retries if self.retries is not None else 3 if self.runner == "ray" else 0


def output_path(name: str, value: Any) -> Path:
    """Return where an output file is wanted, unless that would mix it with other files."""
    path = Path(os.path.abspath(value))
    if path.is_dir() and any(path.iterdir()):
        raise ArgumentError(f"{name}: {value} is a folder that is not empty")
    return path


class Task:
    """A call whose arguments have been checked. Nothing has run yet."""

    def __init__(
        self, spec: Spec, settings: Settings, arguments: dict[str, Any], record: Path | None
    ) -> None:
        self._spec, self._settings, self._record = spec, settings, record
        self._values: dict[str, Any] = {}
        self._inputs: dict[str, Path] = {}
        self.outputs: dict[str, Path] = {}
        self._files: dict[str, str] = {}
        for number, port in enumerate(spec.interface.parameters):
            if port.name not in arguments:
                continue
            port.check(value := arguments[port.name])
            if port.kind not in ("file", "output") or (value is None and port.kind == "file"):
                is_path = port.kind == "path" and value is not None
                self._values[port.name] = Path(value) if is_path else value
                continue
            path = (
                output_path(port.name, value)
                if port.kind == "output"
                else Path(os.path.abspath(value))
            )
            if port.kind == "file" and not path.exists():
                raise MissingError(f"{port.name}: {value} does not exist")
            (self._inputs if port.kind == "file" else self.outputs)[port.name] = path
            # Its own name is kept, since programs go by the suffix.
            self._files[port.name] = (
                f"{'in' if port.kind == 'file' else 'out'}/{number}-{path.name}"
            )
        for name, value in self._values.items():
            try:
                self._values[name] = value if spec.program is None else runtime.pack(value)
            except (TypeError, RecursionError) as error:
                raise ArgumentError(f"{name}: {error}") from error
        if record is not None:
            check_vacant(record, overwrite=False)

    def run(self, execute: Execute) -> Any:
        """Run the task, or find it in the cache, and return its outputs."""
        cached = self._cache_entry() if self._settings.cache else None
        if cached is not None and cached.exists():
            return self._deliver(cached, shutil.copy2)
        with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
            folder = Path(scratch)
            try:
                with containers.collecting_file_outputs(self._spec, folder, self._files):
                    problem = execute(folder, self._prepare(folder))
            except OSError as error:
                problem = f"could not be run: {error}"
            unwritten = [name for name in self.outputs if not (folder / self._files[name]).exists()]
            if problem is not None or unwritten:
                self._bring_record(folder / "out")
                raise ComponentError(
                    self._explained(problem or f"did not write {', '.join(unwritten)}")
                )
            if cached is not None:
                self._results(folder / "out")  # what cannot be read must not be cached
                _store(folder / "out", cached)
            return self._deliver(folder / "out", shutil.move)

    def _packages(self) -> list[str] | None:
        if self._settings.packages is None:
            return None
        pins = self._spec.program.requirements if self._spec.program else ()
        return list(
            merge_requirements(
                _RECORDING_NEEDS if self._record else (), pins, self._settings.packages
            )
        )

    def _task(self) -> bytes:
        files = runtime.pack(self._files)
        fields = [
            ("values", ("dict", list(self._values.items()))),
            ("files", files),
            ("package", "package" if self._record else ""),
        ]
        return marshal.dumps(("dict", fields), 2)

    def _prepare(self, folder: Path) -> dict[str, Any]:
        spec, settings, command = self._spec, self._settings, None
        for name, path in self._inputs.items():
            (folder / "in").mkdir(exist_ok=True)
            (folder / self._files[name]).symlink_to(path)
        if spec.program is None:
            command = containers.resolve_command(spec, folder, self._values, self._files)
        else:
            (folder / "program.py").write_text(spec.program.text, encoding="utf-8")
            (folder / "task").write_bytes(self._task())
        if self._record:
            (folder / "package").symlink_to(Path(__file__).parent.parent)
        return {
            "command": command,
            "packages": self._packages(),
            "python": settings.python,
            "cache": str(process.cache_folder()),
            "timeout": settings.timeout,
            "retries": settings.attempts_after_a_crash,
            "env": spec.env,
            "stdout": 2 if settings.output_to_stderr else None,
        }

    def _cache_entry(self) -> Path:
        program, cache = self._spec.program, self._settings.cache
        code = (
            (program.meaning, program.requirements)
            if program
            else (self._spec.text, repr(self._values))
        )
        contents = [
            [
                (str(item.relative_to(path)), item.is_file() and file_hash(item))
                for item in walk(path)
            ]
            for path in self._inputs.values()
        ]
        digest = xxhash.xxh3_128(
            ascii((code, self._packages(), sys.version_info[:2], contents, self._files)).encode()
        )
        digest.update(self._task() if program else b"")
        return (
            process.cache_folder() / "results" if cache is True else Path(str(cache))
        ) / digest.hexdigest()

    def _results(self, out: Path) -> Any:
        interface = self._spec.interface
        try:
            if self._spec.program is None:
                values = containers.read_results(self._spec, out)
            else:
                values = runtime.unpack(marshal.loads((out / "result").read_bytes()))
        except (OSError, ValueError, EOFError) as error:
            raise ComponentError(
                f"{interface.name} left an output that cannot be read: {error}"
            ) from error
        return interface.returned(values)

    def _deliver(self, out: Path, transfer: Callable[[Path, Path], object]) -> Any:
        results = self._results(out)
        for name, path in self.outputs.items():
            made = out / self._files[name].removeprefix("out/")
            path.parent.mkdir(parents=True, exist_ok=True)
            if made.is_dir():
                shutil.copytree(made, path, dirs_exist_ok=True)
            else:
                transfer(made, path)
        self._bring_record(out)
        return results

    def _bring_record(self, out: Path) -> None:
        if self._record is not None and (out / "run").exists():
            shutil.copytree(out / "run", self._record, dirs_exist_ok=True)

    def _explained(self, problem: str) -> str:
        for label, path in self._spec.program.files.items() if self._spec.program else ():
            problem = problem.replace(f'File "{label}"', f'File "{path}"')
        return f"{self._spec.interface.name} {problem}"


def _store(out: Path, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        try:
            Path(shutil.copytree(out, Path(scratch, "out"))).rename(entry)
        except OSError:
            if not entry.exists():  # otherwise another process stored the same result first
                raise
