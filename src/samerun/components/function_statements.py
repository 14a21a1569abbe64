"""Statements that rebuild a function, and the wrappers around it."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import TYPE_CHECKING, Any

from samerun.components import reach
from samerun.components.errors import BuildError
from samerun.components.expressions import UncapturableError, expression
from samerun.source import functions, names, wrappers
from samerun.source.literals import literal

if TYPE_CHECKING:
    from samerun.components.capture import Capture, Namespace


def plain(capture: Capture, function: FunctionType) -> str:
    """Return the variable for a function, with its closure, defaults and globals."""
    source, code, scope = (
        functions.find_source(function),
        function.__code__,
        function.__globals__,
    )
    node, text = source.node, source.file.segment(source.node)
    if isinstance(node, ast.Lambda):
        text = f" ({text})"
    elif code.co_freevars and not text[0].isspace():
        raise UncapturableError("it closes over variables that its source does not show")
    cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
    fresh = [(name, cell) for name, cell in cells if capture.known(cell) is None]
    for name, cell in fresh:
        capture.remember(cell, name, "cell()")
    arguments = [
        capture.home(scope),
        literal(code.co_name),
        capture.source(scope, source.file, node.lineno, text),
    ]
    # A dataclass that the function defines tells a field from a `ClassVar` by its annotation.
    evaluated = names.declares_fields(node) and not functions.postpones_annotations(code)
    arguments += ["True"] if evaluated else []
    arguments += [f"{name}={capture.known(cell)}" for name, cell in cells]
    variable = capture.remember(function, code.co_name, f"function({', '.join(arguments)})")

    place = f"{source.file.name}:{node.lineno}"
    body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
    read = [use for use in names.uses(body, evaluated) if not use.optional]
    closure = functions.closure_values(function)
    for name, cell in fresh:
        line = next((use.line for use in read if use.name == name), node.lineno)
        if name not in closure:
            raise BuildError(f"{source.file.name}:{line}: {name} has no value yet")
        capture.assign(
            f"{capture.known(cell)}.cell_contents",
            name,
            closure[name],
            f"{source.file.name}:{line}",
        )
    positional = code.co_varnames[: code.co_argcount]
    given = function.__defaults__ or ()
    defaults = zip(positional[len(positional) - len(given) :], given, strict=True)
    if given:
        texts = "".join(f"{capture.named(name, value, place)}, " for name, value in defaults)
        capture.statements.append(f"{variable}.__defaults__ = ({texts})")
    skipped = (
        "_component",
        "__sig",
        "cache_parameters",
    )  # `wraps` copies the last from a cache
    attributes = {k: v for k, v in vars(function).items() if not k.startswith(skipped)}
    if function.__kwdefaults__:
        attributes["__kwdefaults__"] = function.__kwdefaults__
    if function.__name__ != code.co_name:
        attributes["__name__"] = function.__name__
    for name, value in attributes.items():
        capture.assign(f"{variable}.{name}", name, value, place)
    wanted = set(functions.global_names(code)) - (wrappers.stored_globals(code) - scope.keys())
    reach.global_uses(capture, scope, source.file, [use for use in read if use.name in wanted])
    for use in read:
        reach.into(capture, closure.get(use.name), use, source.file)
    reach.inner_imports(capture, scope, source.file, node, read)
    return variable


def functools_wrapper(capture: Capture, value: Any) -> str:
    """Return the variable for a cache or a `singledispatch` function, with its cases."""
    wrapped = expression(capture, value.__wrapped__)
    if known := capture.known(value):  # it calls itself
        return known
    if wrappers.is_cache(value):
        options = expression(capture, value.cache_parameters())
        text = f"{capture.library('functools', 'lru_cache')}(**{options})({wrapped})"
        return capture.remember(value, value.__name__, text)
    text = f"{capture.library('functools', 'singledispatch')}({wrapped})"
    variable = capture.remember(value, value.__name__, text)
    for case in value.registry.items():
        capture.later.append(
            lambda case=case: capture.statements.append(  # type: ignore[misc]
                f"{variable}.register(*{capture.named(value.__name__, case)})"
            )
        )
    return variable


def decorated(capture: Capture, value: object, inner: FunctionType) -> str:
    """A library's wrapper has no source of the user's, so its decorators are applied again."""
    source, scope = functions.find_source(inner), inner.__globals__
    decorators = wrappers.decorators(source.node, scope)
    if not decorators or wrappers.depth(value) > len(decorators):
        return assigned(capture, value, scope, source.file)
    text = capture.known(inner) or plain(capture, inner)
    if known := capture.known(value):  # it calls itself
        return known
    for decorator in reversed(decorators):
        text = f"{_evaluated(capture, decorator, scope, source.file)}({text})"
    return capture.known(value) or capture.remember(value, inner.__name__, text)


def _evaluated(capture: Capture, node: ast.expr, scope: Namespace, file: functions.File) -> str:
    own = {
        child.id
        for child in ast.walk(node)
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
    }
    own |= {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
    read = [use for use in names.uses([node]) if use.name not in own]
    reach.uses_as_defined(capture, scope, file, read)
    return f"eval({literal(ast.unparse(node))}, vars({capture.home(scope)}))"


def assigned(capture: Capture, value: object, scope: Namespace, file: functions.File) -> str:
    """Run again the one top-level assignment that made `value`, as in `f = cache(g)`."""
    found = [
        (target.id, statement.value)
        for statement in file.tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
        and scope.get(target.id) is value
        and isinstance(statement.value, ast.Call)
    ]
    if len(found) != 1:
        raise UncapturableError("no single statement shows how it was made")
    return capture.remember(value, found[0][0], _evaluated(capture, found[0][1], scope, file))
