"""The names that a piece of source needs from outside itself."""

import ast
import symtable
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)


class Use(NamedTuple):
    """A name that is read, with the attributes that follow it, as in `os.path.join`."""

    name: str
    attributes: tuple[str, ...]
    line: int
    late: bool
    """It is read inside a method, and so not while the class is being defined."""
    optional: bool
    """It is in an annotation, which is never evaluated."""


def uses(nodes: list[ast.AST], annotations: bool = False) -> Iterator[Use]:
    """Yield every name that `nodes` read, whichever scope it belongs to.

    `annotations` says whether annotations are evaluated.
    """
    pending = [(node, False, False) for node in reversed(nodes)]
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
            noted = field in ("annotation", "returns") and not annotations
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


def assigned_after(tree: ast.Module, name: str, line: int, as_script: bool) -> int | None:
    """Return a line after `line` on which top-level code gives `name` another value."""
    pending: list[ast.AST] = [s for s in tree.body if s.lineno > line]
    for node in pending:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name:
            return node.lineno
        guarded = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if not isinstance(node, _SCOPES) and (as_script or not guarded):
            pending += ast.iter_child_nodes(node)
    return None


def enclosing_bindings(tree: ast.Module, statement: ast.stmt) -> dict[str, ast.AST]:
    """Return the variables of the functions around a statement, with a node that binds each."""
    found: dict[str, ast.AST] = {}
    pending: list[tuple[ast.AST, bool]] = [(s, False) for s in tree.body]
    for node, local in pending:
        if local and isinstance(node, ast.Import | ast.ImportFrom):
            found |= {a.asname or a.name.partition(".")[0]: node for a in node.names}
        elif local and isinstance(node, ast.arg):
            found[node.arg] = node
        elif local and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id] = node
        elif local and isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        around = isinstance(node, ast.stmt) and node.lineno < statement.lineno <= (
            node.end_lineno or 0
        )
        if around or not isinstance(node, _SCOPES):
            local |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            pending += [(child, local) for child in ast.iter_child_nodes(node)]
    return found


def imported_value(
    statement: ast.Import | ast.ImportFrom, name: str, package: str | None
) -> object:
    """Return what an import statement binds to `name`."""
    scope: dict[str, object] = {"__package__": package}
    exec(ast.unparse(statement), scope)
    return scope[name]


def declares_fields(node: ast.AST) -> bool:
    """Whether there is a class with annotated fields, which `dataclass` and its like read."""
    bodies = [child.body for child in ast.walk(node) if isinstance(child, ast.ClassDef)]
    return any(isinstance(statement, ast.AnnAssign) for body in bodies for statement in body)
