"""Finding the statement that defined a class."""

import ast
import enum
import linecache
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from samerun.source.functions import (
    File,
    NoSourceError,
    closure_values,
    find_source,
    read_file,
    unwrapped,
)
from samerun.source.origin import is_users_file

PLAIN = (bool, int, float, str, bytes, list, dict, tuple, set, frozenset, type(None))


def own_functions(cls: type) -> Iterator[FunctionType]:
    """Yield the functions that were written in a class's body."""
    for member in vars(cls).values():
        parts = (
            (member.fget, member.fset)
            if isinstance(member, property)
            else (getattr(member, "__func__", member),)
        )
        for part in parts:
            if type(part) is FunctionType:
                function = unwrapped(part)
                inside = function.__code__.co_qualname.startswith(f"{cls.__qualname__}.")
                yield from [function] if inside and function.__module__ == cls.__module__ else []


def find_class(cls: type) -> tuple[File, ast.ClassDef]:
    """Return a class's file and statement. Its methods prove that the file has not changed."""
    methods = [find_source(function) for function in own_functions(cls)]
    path = vars(sys.modules.get(cls.__module__, sys)).get("__file__")
    # A class without methods, in a notebook, can only be looked for in the cells, newest first.
    cells = [
        name
        for name, entry in reversed(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    ]
    for name in [methods[0].file.name] if methods else [path] if path else cells:
        try:
            file = read_file(name)
        except NoSourceError:
            continue
        found = [node for qualname, node in file.classes if qualname == cls.__qualname__]
        if methods:
            found = [n for n in found if n.lineno <= methods[0].node.lineno <= (n.end_lineno or 0)]
        if len(found) > 1:
            lines = " and ".join(str(node.lineno) for node in found)
            raise NoSourceError(
                f"it is defined on lines {lines}, and has no method that tells which"
            )
        if found:
            return file, found[0]
    raise NoSourceError("no class statement defines it")


def outer_class(cls: type) -> type | None:
    """Return the class in whose body `cls` was defined, if its module can still name it."""
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split(".")[:-1]:
        found = getattr(found, name, None)
    return found if isinstance(found, type) and vars(found).get(cls.__name__) is cls else None


def is_registry(value: object) -> bool:
    """Whether `value` is a plain container that holds classes."""
    if not isinstance(value, list | set | dict) or type(value).__module__ != "builtins":
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return any(isinstance(item, type) for item in items)


def assignments(node: ast.ClassDef) -> dict[str, ast.expr | None]:
    """Return what a class's body assigns to each name."""
    return {
        target.id: statement.value
        for statement in node.body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for target in (
            statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        )
        if isinstance(target, ast.Name)
    }


def attributes_to_carry(cls: type, node: ast.ClassDef) -> Iterator[tuple[str, object]]:
    """Yield the attributes that the class statement alone cannot be trusted to give again."""
    written = assignments(node)
    for name, value in vars(cls).items():
        if type(value) is FunctionType:
            code = unwrapped(value).__code__
            inside = code.co_qualname.startswith(f"{cls.__qualname__}.")
            defined = name in written or any(getattr(s, "name", "") == name for s in node.body)
            in_file = is_users_file(code.co_filename) and not code.co_filename.startswith("<string")
            replaced = in_file and not inside and (not defined or _stands_alone(value, node))
            yield from [(name, value)] if replaced else []
        elif name[0] == name[-1] == "_" or name in ("_fields", "_field_defaults"):
            continue
        elif type(value) in PLAIN:
            text = written.get(name)
            if not (isinstance(text, ast.Constant) and repr(text.value) == repr(value)):
                yield name, value
        elif name in written and not hasattr(value, "__get__"):
            yield from [] if issubclass(cls, enum.Enum) else [(name, value)]


def _stands_alone(function: FunctionType, node: ast.ClassDef) -> bool:
    """Whether a function is not a decorator's wrapper around one of the class's own methods."""
    return not any(
        getattr(value, "__qualname__", "").split(".")[-2:-1] == [node.name]
        for value in closure_values(function).values()
    )


def owner(function: Any) -> type | None:
    """Return the user's class that holds a method with private names, which only it can compile."""
    if type(function) is not FunctionType or not is_users_file(function.__code__.co_filename):
        return None
    used = function.__code__.co_names
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split(".")[:-1]:
        found = getattr(found, name, None)
    if not isinstance(found, type) or getattr(found, function.__name__, None) is not function:
        return None
    mangled = f"_{found.__name__.lstrip('_')}__"
    return found if any(name.startswith(mangled) for name in used) else None
