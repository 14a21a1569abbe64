"""Following the names that captured code reads to their values."""

from __future__ import annotations

import ast
import builtins
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from samerun.components.errors import BuildError
from samerun.source import classes, functions, names, wrappers
from samerun.source.origin import is_users_module

if TYPE_CHECKING:
    from samerun.components.capture import Capture, Namespace


def global_uses(
    capture: Capture, scope: Namespace, file: functions.File, read: Iterable[names.Use]
) -> None:
    """Capture the globals that code in `scope` reads."""
    for use in read:
        place = f"{file.name}:{use.line}"
        if use.name not in scope and (id(scope), use.name) not in capture.bound:
            if use.name == "globals":
                raise BuildError(
                    f"{place}: globals() would hold only the names that the code spells out. "
                    "Put what it looks up in a dict"
                )
            if not (use.optional or hasattr(builtins, use.name)):
                raise BuildError(f"{place}: {use.name} is not defined")
            continue
        try:
            _bind(capture, scope, use.name, file, place)
            into(capture, scope.get(use.name), use, file)
        except BuildError:
            if not use.optional:
                raise


def uses_as_defined(
    capture: Capture, scope: Namespace, file: functions.File, read: list[names.Use]
) -> None:
    """Capture the globals of a statement that runs again, and so needs them as they were."""
    as_script = scope.get("__name__") == "__main__"
    for use in read:
        line = names.assigned_after(file.tree, use.name, use.line, as_script)
        if line and not use.optional:
            raise BuildError(
                f"{file.name}:{use.line}: the value that {use.name} had here is gone, since "
                f"line {line} assigns it again. Give one of them another name"
            )
    global_uses(capture, scope, file, read)


def into(capture: Capture, value: object, use: names.Use, file: functions.File) -> None:
    """Follow `helpers.scale` into the user's module, or `scipy.linalg` into a package."""
    place = f"{file.name}:{use.line}"
    for attribute in (*use.attributes, None):
        if not isinstance(value, ModuleType):
            return
        if is_users_module(value.__name__):
            if attribute is None:
                raise BuildError(
                    f"{place}: the module {value.__name__} is used as a "
                    "whole; name what is needed from it"
                )
            if attribute not in vars(value):
                raise BuildError(f"{place}: {value.__name__}.{attribute} is not defined")
            _bind(capture, vars(value), attribute, None, place)
        elif value.__name__ == "samerun" or f"{value.__name__}.{attribute}" in sys.modules:
            with capture.at(place, f"{value.__name__}.{attribute}"):
                inside = value.__name__ == "samerun"
                text = (
                    capture.library("samerun", attribute or "")
                    if inside
                    else capture.library(f"{value.__name__}.{attribute}")
                )
            if text not in capture.statements:
                capture.statements.append(text)
        value = vars(value).get(attribute or "")


def _bind(
    capture: Capture, scope: Namespace, name: str, file: functions.File | None, place: str
) -> None:
    if (id(scope), name) in capture.bound or name in ("__name__", "__builtins__"):
        return
    capture.bound.add((id(scope), name))
    target, value = f"{capture.home(scope)}.{name}", scope[name]
    if classes.is_registry(value):  # its classes will add themselves as they are defined
        capture.statements.append(f"{target} = {type(value).__name__}()")
    # The user's own import outlasts the moves that a library makes inside itself.
    for module, attribute in file.imported_as.get(name, ()) if file else ():
        if (
            not is_users_module(module)
            and getattr(sys.modules[module], attribute, builtins) is value
        ):
            with capture.at(place, name):
                capture.statements.append(f"{target} = {capture.library(module, attribute)}")
            return
    capture.assign(target, name, value, place)


def inner_imports(
    capture: Capture, scope: Namespace, file: functions.File, node: ast.AST, read: list[names.Use]
) -> None:
    """Capture or pin what import statements inside the code will ask for."""
    for statement in names.imports(node):
        place = f"{file.name}:{statement.lineno}"
        for alias in statement.names:
            path = alias.name
            if isinstance(statement, ast.ImportFrom):
                path = importlib.util.resolve_name(
                    "." * statement.level + (statement.module or ""), scope.get("__package__")
                )
            if not wrappers.is_users_import(path):
                capture.installed.add(path)
                capture.statements += [capture.library("samerun")] if path == "samerun" else []
                continue
            home = importlib.import_module(path)
            capture.home(vars(home))
            value: object = home if alias.asname else sys.modules[path.partition(".")[0]]
            if isinstance(statement, ast.ImportFrom):
                __import__(path, fromlist=[alias.name])
                if alias.name not in vars(home):
                    raise BuildError(f"{place}: {path}.{alias.name} is not defined")
                _bind(capture, vars(home), alias.name, None, place)
                value = vars(home)[alias.name]
            for use in read:
                if use.name == (alias.asname or alias.name.partition(".")[0]):
                    into(capture, value, use, file)
