"""The program that a component runs, and the packages that it needs."""

from __future__ import annotations

import base64
import importlib.metadata
import pickletools
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from samerun.components import runtime
from samerun.components.capture import Capture
from samerun.components.errors import BuildError
from samerun.components.expressions import MAX_PROGRAM_BYTES
from samerun.components.interface import Interface
from samerun.core.errors import require
from samerun.source.literals import block, literal
from samerun.source.origin import is_users_module

PYTHON = ".".join(map(str, sys.version_info[:2]))


@dataclass(frozen=True)
class Program:
    """`files` gives the real path of each source file that the text names."""

    text: str
    requirements: tuple[str, ...]
    files: Mapping[str, str] = field(default_factory=dict)

    @property
    def meaning(self) -> str:
        """The text without its line numbers, which edits to unreached code would move."""
        return re.sub(r"(?m)^LINES = .*$", "", self.text, count=1)


def build_program(
    function: Callable[..., Any],
    interface: Interface,
    extra_code: str = "",
    packages: Sequence[str] = (),
    pickled_modules: Sequence[str] | None = None,
) -> Program:
    """Capture `function` as source or, with `pickled_modules`, by cloudpickle."""
    capture = Capture()
    if pickled_modules is None:
        target = capture.run(function, extra_code)
        if capture.aliased:
            capture = Capture(capture.aliased)
            target = capture.run(function, extra_code)
    else:
        content = _pickled(function, pickled_modules)
        texts = {
            argument for _, argument, _ in pickletools.genops(content) if isinstance(argument, str)
        }
        capture.installed = {
            name for name in texts & sys.modules.keys() if not is_users_module(name)
        }
        capture.statements = [capture.library("samerun")] if "samerun" in capture.installed else []
        target = f"unpickled({literal(PYTHON)}, {literal(base64.b64encode(content).decode())})"
        if extra_code.strip():
            capture.statements += [
                f"target = {target}",
                f"exec({block(extra_code)}, target.__globals__)",
            ]
            target = "target"
    capture.installed |= {
        "numpy"
        for p in (*interface.parameters, *interface.results)
        if p.kind in ("array", "tensor")
    }
    capture.installed |= {"torch" for port in interface.parameters if port.kind == "tensor"}
    body = "".join(f"    {statement}\n" for statement in (*capture.statements, f"return {target}"))
    text = (
        f"{_runtime_source()}\n\nLINES = {capture.lines}\nPORTS = {interface.for_runtime()!r}\n\n\n"
        f"def build():\n{body}\n\nif __name__ == '__main__':\n    main(build, PORTS)\n"
    )
    check_size(interface.name, text)
    return Program(text, merge_requirements(_pins(capture.installed), packages), capture.files)


def check_size(name: str, text: str) -> None:
    """Raise if a program is too long to be an argument of a command."""
    if (size := len(text.encode())) > MAX_PROGRAM_BYTES:
        raise BuildError(
            f"the program of {name} has {size:,} bytes, and the limit is {MAX_PROGRAM_BYTES:,}. "
            "Pass large data as an input file."
        )


def merge_requirements(*groups: Iterable[str]) -> tuple[str, ...]:
    """Join requirements. A later group's requirement for a package replaces an earlier one's."""
    merged: dict[str, list[str]] = {}
    for group in groups:
        named: dict[str, list[str]] = {}
        for text in [group] if isinstance(group, str) else group:
            try:
                name: str = canonicalize_name(Requirement(text).name)
            except InvalidRequirement as error:
                name = text
                if not re.fullmatch(r"(git\+)?(https?|file|ssh)://\S+|[./]\S*", text):
                    raise BuildError(
                        f"{text!r} is not a requirement such as 'numpy==1.26.4'"
                    ) from error
            named.setdefault(name, []).append(text)
        merged |= named
    return tuple(text for name in sorted(merged) for text in merged[name])


@cache
def _runtime_source() -> str:
    return Path(runtime.__file__).read_text(encoding="utf-8")


def _pins(modules: Iterable[str]) -> list[str]:
    tops = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"samerun"}
    # Without a local label such as +cpu, which no public index serves.
    return [
        f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
        for name in sorted({name for top in tops for name in _distributions(top)})
    ]


def _distributions(top: str) -> list[str]:
    try:
        return [canonicalize_name(importlib.metadata.distribution(top).name)]
    except importlib.metadata.PackageNotFoundError:
        return [canonicalize_name(name) for name in _all_distributions().get(top, ())]


@cache
def _all_distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _pickled(function: Any, modules: Sequence[str]) -> bytes:
    cloudpickle = require("cloudpickle", "pickle")
    if type(function) is types.FunctionType:  # a copy without annotations, which may name samerun
        plain = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        plain.__kwdefaults__, function = function.__kwdefaults__, plain
    if unknown := [
        name for name in modules if name not in sys.modules and name != function.__module__
    ]:
        raise BuildError(f"modules_to_capture names {unknown[0]}, which has not been imported")
    registered = cloudpickle.list_registry_pickle_by_value()
    fresh = [
        sys.modules[name]
        for name in dict.fromkeys(modules)
        if name in sys.modules and name not in registered
    ]
    for module in fresh:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise BuildError(f"{function.__name__} cannot be pickled: {error}") from error
    finally:
        for module in fresh:
            cloudpickle.unregister_pickle_by_value(module)
