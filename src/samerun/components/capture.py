"""Capturing a function, and exactly what it reaches, as statements that rebuild it.

The statements call the helpers in `runtime.py`. Code travels as its source. Everything else travels
as the value it has now, so that what a module computed or changed on import is not lost.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from samerun.components import class_statements, function_statements, reach
from samerun.components.errors import BuildError
from samerun.components.expressions import UncapturableError, expression
from samerun.setup import secrets
from samerun.source import classes, functions, names, wrappers
from samerun.source.literals import block, literal
from samerun.source.origin import is_users_file, is_users_module

_IN_SAMERUN = ("log", "step", "traceable")
Namespace = dict[str, Any]


class _NotYetError(Exception):
    """A class is needed while its own statement is still being prepared."""


class Capture:
    """Collects statements. `installed` are the modules that they import."""

    def __init__(self, aliased: dict[int, object] | None = None) -> None:
        self.aliased = dict(aliased or {})
        """Containers that are reached twice. Each needs a variable, which a second pass gives."""
        self._met: dict[int, object] = {}
        self.statements: list[str] = []
        self.lines: list[int] = []
        """Where each piece of source starts. Kept apart, so that moving code changes only this."""
        self.files: dict[str, str] = {}
        """The real path of each file that the program names."""
        self.installed: set[str] = set()
        self.variables: dict[int, tuple[object, str | None]] = {}
        self.bound: set[tuple[int, str]] = set()
        self.later: deque[Callable[[], None]] = deque()
        self._place = ""

    def run(self, function: Callable[..., Any], extra_code: str) -> str:
        """Capture `function`, and return an expression for it."""
        inner = wrappers.innermost(function)
        scope = inner.__globals__ if inner else {}
        self._place = (
            f"{inner.__code__.co_filename}:{inner.__code__.co_firstlineno}" if inner else ""
        )
        if extra_code.strip():
            self._extra(extra_code, scope)
        result = self.named(getattr(function, "__name__", "function"), function)
        while self.later:
            self.later.popleft()()
        return result

    def remember(self, value: object, hint: str, text: str) -> str:
        """Assign an expression to a new variable, which from now on stands for `value`."""
        variable = f"{re.sub(r'[^A-Za-z0-9_]', '', hint) or 'value'}_{len(self.statements)}"
        self.variables[id(value)] = (value, variable)
        self.statements.append(f"{variable} = {text}")
        return variable

    def shared(self, container: object, text: str) -> str:
        """Return an expression for a mutable container, which stays one object."""
        if known := self.known(container):
            return known
        if id(container) in self._met:
            self.aliased[id(container)] = container
        self._met[id(container)] = container
        return self.remember(container, "shared", text) if id(container) in self.aliased else text

    def known(self, value: object) -> str | None:
        """Return the variable of a value that has been captured."""
        _, variable = self.variables.get(id(value), (None, ""))
        if variable is None:
            raise _NotYetError
        return variable or None

    def library(self, module: str, attributes: str = "") -> str:
        """Return an expression for an installed module, or something in it."""
        if module.partition(".")[0] == "samerun":
            if attributes not in ("", *_IN_SAMERUN):
                raise UncapturableError(f"a component has only samerun's {', '.join(_IN_SAMERUN)}")
            module = "samerun"
        self.installed.add(module)
        return f"imported({', '.join(map(literal, filter(None, (module, attributes))))})"

    def code(self, value: Any) -> str | None:
        """Return an expression for a module, or for the user's function or class; else None."""
        if isinstance(value, ModuleType):
            users = is_users_module(value.__name__)
            return self.home(vars(value)) if users else self.library(value.__name__)
        if (plain := vars(type(value)).get("plain_function")) is not None:  # another component
            return expression(self, plain.__get__(value))
        if isinstance(value, type):
            return (
                class_statements.define(self, value) if is_users_module(value.__module__) else None
            )
        if (owner := classes.owner(value)) is not None:  # its private names are mangled
            return f"{expression(self, owner)}.{value.__name__}"
        inner = wrappers.innermost(value)
        if inner is None or not is_users_file(inner.__code__.co_filename):
            own = type(value) is FunctionType and is_users_file(value.__code__.co_filename)
            return function_statements.plain(self, value) if own else None
        if not wrappers.is_transparent(value):
            return function_statements.decorated(self, value, inner)
        if wrappers.is_cache(value) or wrappers.is_dispatcher(value):
            return function_statements.functools_wrapper(self, value)
        return function_statements.plain(self, value) if type(value) is FunctionType else None

    @contextmanager
    def at(self, place: str, name: str) -> Iterator[None]:
        """Report what cannot be captured inside the block as `name`, at `place`."""
        before, self._place = self._place, place
        try:
            yield
        except (UncapturableError, functions.NoSourceError) as error:
            raise BuildError(f"{place}: {name} cannot be captured: {error}") from error
        except RecursionError as error:
            raise BuildError(f"{place}: {name} contains itself, or is nested too deeply") from error
        finally:
            self._place = before

    def named(self, name: str, value: object, place: str = "") -> str:
        """Return an expression for what a variable holds."""
        with self.at(place or self._place, name):
            if isinstance(value, str | bytes) and secrets.is_named_secret(name, value):
                raise UncapturableError(secrets.ADVICE)
            text = expression(self, value)
            shared = isinstance(value, list | dict | set) and self.known(value) is None
            return self.remember(value, name, text) if shared else text

    def home(self, scope: Namespace) -> str:
        """Return the variable for the stand-in of one of the user's modules."""
        name = scope.get("__name__") or "__main__"
        name = "samerun_main" if name == "__main__" else name
        arguments = ", ".join(map(literal, filter(None, (name, scope.get("__package__")))))
        return self.known(scope) or self.remember(scope, name, f"module({arguments})")

    def source(self, scope: Namespace, file: functions.File, line: int, text: str) -> str:
        """Return the arguments that tell the runtime a piece of source, and where it stood."""
        if (offset := secrets.find_secret(text)) is not None:
            raise BuildError(f"{file.name}:{line + offset}: {secrets.ADVICE}")
        label = "/".join(
            [
                *filter(None, (scope.get("__package__") or "").split(".")),
                re.split(r"[/\\]", file.name)[-1],
            ]
        )
        label = label if file.name.endswith(".py") else "<cell>"
        while self.files.setdefault(label, file.name) != file.name:
            label += "'"
        self.lines.append(line)
        return f"{literal(label)}, LINES[{len(self.lines) - 1}], {block(text)}"

    def assign(self, target: str, name: str, value: object, place: str) -> None:
        """Assign `value` to `target`, later if it needs a class that is not yet defined."""
        try:
            self.statements.append(f"{target} = {self.named(name, value, place)}")
        except _NotYetError:
            self.later.append(lambda: self.assign(target, name, value, place))

    def _extra(self, code: str, scope: Namespace) -> None:
        try:
            file = functions.File("extra_code", code)
        except SyntaxError as error:
            raise BuildError(f"extra_code:{error.lineno}: {error.msg}") from error
        if secrets.find_secret(code) is not None:
            raise BuildError(f"extra_code: {secrets.ADVICE}")
        self.bound |= {(id(scope), name) for name in names.bound_names(code)}
        reach.inner_imports(self, scope, file, file.tree, list(names.uses([file.tree])))
        self.statements.append(
            f"exec(compile({block(code)}, 'extra_code', 'exec', 0, True), vars({self.home(scope)}))"
        )
