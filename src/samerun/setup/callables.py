"""Describing functions, lambdas, classes, bound methods and partials."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from functools import lru_cache
from typing import Any

import xxhash

from samerun.setup import secrets
from samerun.setup.graph import Node, ValueReader
from samerun.setup.introspection import instance_dict, qualified
from samerun.source import functions
from samerun.source.origin import is_users_file, is_users_module

_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BEHAVIOUR = ("__call__", "__getitem__", "__iter__", "__len__")


def read_callable(reader: ValueReader, value: Any) -> Node | None:
    """Return the node of a callable that is code, or None for any other value."""
    kind = type(value)
    if kind is types.FunctionType:
        inner = instance_dict(value).get("__wrapped__")
        if inner is not None and not is_users_file(value.__code__.co_filename):
            wrapped = reader.read(inner)
            return wrapped if isinstance(wrapped, Node) else None
        return _function(reader, value)
    if issubclass(kind, functools.partial):
        node = reader.node(value, "partial", "functools.partial", "function")
        bound = [
            *zip(_positional_names(value.func), value.args, strict=False),
            *value.keywords.items(),
        ]
        node.arguments = {**reader.read_all(bound), "function": reader.read(value.func)}
    elif kind is types.MethodType:
        node = reader.node(
            value, getattr(value.__func__, "__name__", "method"), "method", "function"
        )
        node.arguments = reader.read_all([("function", value.__func__), ("self", value.__self__)])
    elif issubclass(kind, type):
        node = reader.node(value, value.__name__, "class", "function")
        node.arguments = {"import_path": qualified(value)}
        if own := methods(value, "__init__") if is_users_module(value.__module__) else []:
            hashes = "".join(_code(functions.unwrapped(method))[0] for _, method in own)
            node.arguments["code"] = xxhash.xxh3_64_hexdigest(hashes.encode())
    elif kind in _BUILT_IN or qualified(kind) in ("numpy.ufunc", "numpy._ArrayFunctionDispatcher"):
        node = reader.node(value, value.__name__, "function", "function")
        module = getattr(value, "__module__", None)
        path = (
            f"{module}.{value.__name__}"
            if module
            else getattr(value, "__qualname__", value.__name__)
        )
        node.arguments = {"import_path": path}
    elif "__wrapped__" in instance_dict(value):  # lru_cache, jit and the like
        wrapped = reader.read(instance_dict(value)["__wrapped__"])
        return wrapped if isinstance(wrapped, Node) else None
    else:
        return None
    return node


def methods(cls: Any, also: str = "") -> list[tuple[str, types.FunctionType]]:
    """Return the methods that the user's own classes give `cls`, and `also` whoever wrote it."""
    found: dict[str, Any] = {also: inspect.getattr_static(cls, also, None)} if also else {}
    for base in cls.__mro__:
        for name, member in vars(base).items() if is_users_module(base.__module__) else ():
            if not name.startswith("__") or name in _BEHAVIOUR:
                member = (
                    member.__func__ if isinstance(member, staticmethod | classmethod) else member
                )
                found.setdefault(name, member)
    return [
        (name, member)
        for name, member in found.items()
        if type(member) is types.FunctionType
        and (name == also or is_users_file(functions.unwrapped(member).__code__.co_filename))
    ]


def _function(reader: ValueReader, function: types.FunctionType) -> Node:
    code = function.__code__
    is_lambda = code.co_name == "<lambda>"
    node = reader.node(
        function, function.__name__, "lambda" if is_lambda else "function", "function"
    )
    if not is_lambda:
        node.arguments["import_path"] = f"{function.__module__}.{function.__qualname__}"
    closure = functions.closure_values(function)
    closure.pop("__class__", None)
    found: dict[str, Any] = {"closure": closure}
    if is_lambda or is_users_file(code.co_filename):
        node.arguments["code"], node.arguments["source"], source = _code(function)
        node.approximate = source is None
        scope = function.__globals__
        read = {name: scope[name] for name in functions.global_names(code) if name in scope}
        # A def may read a whole model or a growing log. Its constants and helpers are its setup.
        found["globals"] = read if is_lambda else {n: v for n, v in read.items() if _is_setup(v)}
        found["defaults"] = _defaults(function)
        if is_lambda and source is not None:
            found["calls"] = _callee_defaults(source.node, {**read, **closure})
    if not is_lambda:
        found["closure"] = {name: item for name, item in closure.items() if _is_setup(item)}
    node.arguments.update(reader.read_all((name, items) for name, items in found.items() if items))
    return node


def _code(function: types.FunctionType) -> tuple[str, str, functions.Source | None]:
    """Return a function's hash, its text or why there is none, and its source."""
    try:
        source = functions.find_source(function)
    except functions.NoSourceError as error:
        return functions.code_hash(function.__code__), f"<no source: {error}>", None
    return functions.tree_hash(source.node), _masked_text(source), source


@lru_cache(maxsize=4096)
def _masked_text(source: functions.Source) -> str:
    return secrets.mask_code(source.text)


def _is_setup(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return is_users_file(functions.unwrapped(value).__code__.co_filename)
    if kind is tuple:
        return len(value) < 100 and all(type(item) in (bool, int, float, str) for item in value)
    return kind in (bool, int, float, str, type(None), functools.partial)


def _defaults(callee: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(callee).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _positional_names(callee: Any) -> list[str]:
    try:
        parameters = inspect.signature(callee).parameters.values()
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        names = []
    return names + [str(number) for number in range(len(names), 64)]


def _callee_defaults(node: ast.AST, scope: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, for each call in a lambda, the defaults that the call leaves in force."""
    found = {}
    for call in (child for child in ast.walk(node) if isinstance(child, ast.Call)):
        callee = _look_up(call.func, scope)
        if issubclass(type(callee), type | types.FunctionType | types.BuiltinFunctionType):
            given = {*_positional_names(callee)[: len(call.args)], *(k.arg for k in call.keywords)}
            if defaults := {n: v for n, v in _defaults(callee).items() if n not in given}:
                found[ast.unparse(call.func)] = defaults
    return found


def _look_up(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_look_up(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None
