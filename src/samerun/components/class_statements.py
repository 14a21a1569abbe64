"""Statements that rebuild a class, with the attributes that it has now."""

from __future__ import annotations

import ast
import builtins
import sys
from typing import TYPE_CHECKING

from samerun.components import function_statements, reach
from samerun.components.errors import BuildError
from samerun.components.expressions import UncapturableError, expression
from samerun.source import classes, functions, names
from samerun.source.literals import literal

if TYPE_CHECKING:
    from samerun.components.capture import Capture


def define(capture: Capture, cls: type) -> str:
    """Return an expression for one of the user's classes."""
    if (outer := classes.outer_class(cls)) is not None:
        return f"{expression(capture, outer)}.{cls.__name__}"
    written = next(classes.own_functions(cls), None)
    scope = written.__globals__ if written else vars(sys.modules.get(cls.__module__, builtins))
    try:
        file, node = classes.find_class(cls)
    except functions.NoSourceError:
        if hasattr(cls, "_fields") and cls.__bases__ == (tuple,):
            fields = expression(capture, [cls.__name__, cls._fields])
            defaults = expression(capture, list(cls._field_defaults.values()))  # type: ignore[attr-defined]
            return capture.remember(
                cls,
                cls.__name__,
                f"{capture.library('collections', 'namedtuple')}(*{fields}, defaults={defaults})",
            )
        if written or "__file__" not in scope:
            raise
        return function_statements.assigned(
            capture, cls, scope, functions.read_file(scope["__file__"])
        )
    capture.variables[id(cls)] = (cls, None)
    try:
        outside = names.outer_names(node)
    except SyntaxError as error:
        raise UncapturableError("its methods use nonlocal. Keep the state in an object") from error
    read = [use for use in names.uses([node]) if use.name in outside or use.optional]
    # A class inside a function can also read that function's variables.
    enclosing: dict[str, object] = {
        base.__name__: base for base in cls.__mro__[1:-1] if "<locals>" in base.__qualname__
    }
    for method in classes.own_functions(cls):
        enclosing |= functions.closure_values(method)
    enclosing = {n: v for n, v in enclosing.items() if n not in ("__class__", node.name)}
    own = set(vars(cls)) | set(getattr(cls, "__annotations__", ())) | {"__class__", node.name}
    own |= {
        n.id
        for s in node.body
        for n in ast.walk(s)
        if isinstance(n, ast.Name)
        and isinstance(n.ctx, ast.Store)
        and not isinstance(s, ast.FunctionDef)
    }
    read = [
        use
        for use in read
        if use.name not in enclosing
        and use.name != node.name
        and (use.name in scope or (use.late and use.name != "__class__") or use.name not in own)
    ]
    around = names.enclosing_bindings(file.tree, node) if "<locals>" in cls.__qualname__ else {}
    for use in [use for use in read if use.name in around]:
        read.remove(use)
        if isinstance(binding := around[use.name], ast.Import | ast.ImportFrom):
            enclosing[use.name] = names.imported_value(binding, use.name, scope.get("__package__"))
        elif not use.optional:
            raise BuildError(
                f"{file.name}:{use.line}: {node.name} read the local variable {use.name}, "
                "whose value is gone. Define the class in the component or at the top level"
            )
    early = [use for use in read if not use.late]
    reach.global_uses(capture, scope, file, [use for use in early if use.name in own])
    reach.uses_as_defined(capture, scope, file, [use for use in early if use.name not in own])
    start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    text = "\n".join(file.text.split("\n")[start - 1 : node.end_lineno])
    arguments = [
        capture.home(scope),
        literal(cls.__qualname__),
        capture.source(scope, file, start, text),
    ]
    arguments += [
        f"{n}={capture.named(n, v, f'{file.name}:{start}')}" for n, v in enclosing.items()
    ]
    variable = capture.remember(cls, node.name, f"define({', '.join(arguments)})")
    capture.later.append(
        lambda: _carry_attributes(capture, cls, node, variable, f"{file.name}:{start}")
    )
    reach.global_uses(capture, scope, file, [use for use in read if use.late])
    reach.inner_imports(capture, scope, file, node, list(names.uses([node])))
    return variable


def _carry_attributes(
    capture: Capture, cls: type, node: ast.ClassDef, variable: str, place: str
) -> None:
    """Carry class attributes over, since running the statement again may give others."""
    _field_types(capture, cls, variable, place)
    for name, value in classes.attributes_to_carry(cls, node):
        try:
            capture.assign(f"{variable}.{name}", name, value, place)
        except BuildError:
            # The statement makes its own lock or connection.
            if name not in classes.assignments(node) or type(value) in classes.PLAIN:
                raise


def _field_types(capture: Capture, cls: type, variable: str, place: str) -> None:
    """Give fields their types. The statement leaves text, so that `int | None` suits 3.9."""
    for name, kind in vars(cls).get("__annotations__", {}).items():
        if isinstance(kind, type) and (
            kind.__module__ == "builtins" or capture.variables.get(id(kind))
        ):
            targets = [f"{variable}.__annotations__[{literal(name)}]"]
            if name in vars(cls).get("__dataclass_fields__", ()):
                targets.append(f"{variable}.__dataclass_fields__[{literal(name)}].type")
            capture.assign(" = ".join(targets), name, kind, place)
