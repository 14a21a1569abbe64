"""The lines that decide what a statement computes, apart from the statement's own first line."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_DEPTH = 3
_MOST_LINES = 24


def lines_read_by(source: str, number: int) -> dict[int, int]:
    """Return the lines of the statement at line `number`, of the conditions around it, and of
    the assignments and defaults that its names come from. Each maps to the line that reads it."""
    if (tree := _parsed(source)) is None or not (path := _path_to(tree, number)):
        return {}
    found: dict[int, int] = {}
    pending: list[tuple[Any, int, int]] = [
        (part, number, 0) for node in reversed(path) for part in _own_parts(node)
    ]
    for node, reader, depth in pending:
        lines = [n for n in range(node.lineno, node.end_lineno + 1) if n not in (number, *found)]
        if len(found) + len(lines) > _MOST_LINES or (depth and not lines):
            continue
        found |= dict.fromkeys(lines, reader)
        if depth < _DEPTH:
            defined = _definitions(path, set(_names(node, ast.Load)), number)
            pending += [(each, lines[0] if depth else number, depth + 1) for each in defined]
    return found


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # it was edited after it was imported
        return None


def _path_to(node: ast.AST, number: int) -> list[ast.AST]:
    """Return the module, and the statements in it that hold a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        inside = getattr(child, "lineno", 0) <= number <= (getattr(child, "end_lineno", 0) or 0)
        if inside and isinstance(child, ast.stmt | ast.ExceptHandler):
            return [node, *(_path_to(child, number) or [child])]
    return []


def _own_parts(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.If | ast.While):
        return [node.test]
    if isinstance(node, ast.For):
        return [node.iter]
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return [] if hasattr(node, "body") or not isinstance(node, ast.stmt) else [node]


def _names(node: ast.AST, context: type) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, context):
            yield part.id
        elif isinstance(part, ast.Attribute) and isinstance(part.ctx, context):
            yield f"{getattr(part.value, 'id', '')}.{part.attr}"


def _definitions(path: list[ast.AST], names: set[str], number: int) -> Iterator[ast.AST]:
    for scope in (node for node in reversed(path) if isinstance(node, _SCOPES)):
        of_class = isinstance(scope, ast.ClassDef)
        wanted = {name for name in names if name.startswith("self.") or not of_class}
        for node in reversed(_assignments(scope)):
            later = isinstance(scope, ast.FunctionDef) and node.lineno > number
            stored = set(_names(node, ast.Store))
            stored |= {f"self.{name}" for name in stored if of_class and node in scope.body}
            if stored & wanted and not later:
                yield node
        if isinstance(scope, ast.FunctionDef):
            given = scope.args
            defaults = [
                *zip(
                    reversed(given.posonlyargs + given.args), reversed(given.defaults), strict=False
                ),
                *zip(given.kwonlyargs, given.kw_defaults, strict=True),
            ]
            yield from (value for name, value in defaults if value and name.arg in names)


@lru_cache(maxsize=256)
def _assignments(scope: ast.AST) -> list[ast.stmt]:
    """Those of a class include its methods'."""
    found, pending = list[ast.stmt](), list(ast.iter_child_nodes(scope))
    for node in pending:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            found.append(node)
        elif isinstance(scope, ast.ClassDef) or not isinstance(node, (*_SCOPES, ast.expr)):
            pending += ast.iter_child_nodes(node)
    return sorted(found, key=lambda node: node.lineno)
