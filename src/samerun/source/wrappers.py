"""Seeing through decorators and imports to the user's own code."""

import ast
import dis
import functools
import importlib.util
import sys
from types import CodeType, FunctionType
from typing import Any

from samerun.source import names
from samerun.source.origin import is_users_file, is_users_module

_OWN_DECORATORS = ("component", "python_component")


def innermost(value: Any) -> FunctionType | None:
    """Return the plain function at the bottom of a chain of wrappers."""
    for _ in range(100):
        wrapped = (
            getattr(value, "__dict__", {}).get("__wrapped__")
            if not isinstance(value, type)
            else None
        )
        if wrapped is None or (is_all_users(value) and type(value) is FunctionType):
            break
        value = wrapped
    return value if type(value) is FunctionType else None


def is_all_users(value: Any) -> bool:
    """Whether a function, and all that it wraps, is plain code of the user's."""
    while type(value) is FunctionType and is_users_file(value.__code__.co_filename):
        if (value := vars(value).get("__wrapped__")) is None:
            return True
        value = getattr(value, "plain_function", value)
    return False


def depth(value: Any) -> int:
    """Count the wrappers around a function, other than components."""
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return 0 if wrapped is None else depth(wrapped) + (not hasattr(type(value), "plain_function"))


def is_cache(value: Any) -> bool:
    """Whether `functools.lru_cache` made `value`."""
    return isinstance(value, functools._lru_cache_wrapper)


def is_dispatcher(value: Any) -> bool:
    """Whether `functools.singledispatch` made `value`."""
    return type(value) is FunctionType and value.__code__.co_qualname.startswith("singledispatch.")


def is_transparent(value: Any) -> bool:
    """Whether each wrapper around a function can be rebuilt from what it holds now."""
    while (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
        users = (
            is_users_file(value.__code__.co_filename)
            if type(value) is FunctionType
            else is_users_module(type(value).__module__)
        )
        if not (users or is_cache(value) or is_dispatcher(value)):
            return False
        value = getattr(wrapped, "plain_function", wrapped)
    return True


def is_users_import(path: str) -> bool:
    """Whether importing `path` would load the user's own code."""
    top = path.partition(".")[0]
    if top in sys.modules:
        return is_users_module(top)
    spec = importlib.util.find_spec(top)
    origin = spec and (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )
    return bool(origin and is_users_file(origin))


def decorators(node: ast.AST, scope: dict[str, Any]) -> list[ast.expr]:
    """Return a definition's decorators, without samerun's own."""

    def is_own(decorator: ast.expr) -> bool:
        use = next(names.uses([decorator]), None)
        value: Any = use and scope.get(use.name)
        for attribute in use.attributes if use else ():
            value = getattr(value, attribute, None)
        return (
            str(getattr(value, "__module__", "")).startswith("samerun.")
            and value.__name__ in _OWN_DECORATORS
        )

    return [decorator for decorator in getattr(node, "decorator_list", ()) if not is_own(decorator)]


def stored_globals(code: CodeType) -> set[str]:
    """Return the globals, and the class attributes, that code sets for itself."""
    stored = {
        i.argval for i in dis.get_instructions(code) if i.opname in ("STORE_GLOBAL", "STORE_NAME")
    }
    return stored.union(*(stored_globals(c) for c in code.co_consts if isinstance(c, CodeType)))
