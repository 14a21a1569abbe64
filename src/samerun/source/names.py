"""The names that a piece of source needs from outside itself."""

import ast
import symtable
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple


class Use(NamedTuple):
    """A name that is read, with the attributes that follow it, as in `os.path.join`."""

    name: str
    attributes: tuple[str, ...]
    line: int
    late: bool
    """It is read inside a method, and so not while the class is being defined."""
    optional: bool
    """It is in an annotation, which is never evaluated."""


def uses(nodes: list[ast.AST], late: bool = False, optional: bool = False) -> Iterator[Use]:
    """Yield every name that `nodes` read, whichever scope it belongs to."""
    pending = [(node, late, optional) for node in reversed(nodes)]
    while pending:
        node, late, optional = pending.pop()
        attributes: tuple[str, ...] = ()
        while isinstance(node, ast.Attribute):
            attributes = (node.attr, *attributes)
            node = node.value
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield Use(node.target.id, (), node.lineno, late, optional)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield Use(node.id, attributes, node.lineno, late, optional)
        function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        for field, value in reversed(list(ast.iter_fields(node))):
            noted = field in ("annotation", "returns")
            if noted and not isinstance(node, ast.AnnAssign):
                continue
            for child in reversed(value) if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    pending.append(
                        (child, late or (function and field == "body"), optional or noted)
                    )


@lru_cache(maxsize=256)
def outer_names(statement: ast.stmt) -> frozenset[str]:
    """Return the names that a statement may look up in the scopes around it."""
    found: set[str] = set()
    pending = [symtable.symtable(ast.unparse(statement), "<statement>", "exec")]
    while pending:
        table = pending.pop()
        pending += table.get_children()
        # In a class body, `x = x` reads the global.
        in_function = table.get_type() == "function"
        found |= {s.get_name() for s in table.get_symbols() if s.is_global() or not in_function}
    return frozenset(found)


def bound_names(code: str) -> frozenset[str]:
    """Return the globals that a piece of top-level code defines."""
    symbols = symtable.symtable(code, "extra_code", "exec").get_symbols()
    return frozenset(
        s.get_name() for s in symbols if s.is_assigned() or s.is_imported() or s.is_namespace()
    )


def imports(tree: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yield the import statements at any depth."""
    return (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
