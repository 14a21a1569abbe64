"""Capturing a function, and exactly what it reaches, as statements that rebuild it.

The statements call the helpers in `runtime.py`. Code travels as its source. Everything else travels
as the value it has now, so that what a module computed or changed on import is not lost.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import importlib.util
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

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
        self._variables: dict[int, tuple[object, str | None]] = {}
        self._bound: set[tuple[int, str]] = set()
        self._later: deque[Callable[[], None]] = deque()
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
        result = self._named(getattr(function, "__name__", "function"), function)
        while self._later:
            self._later.popleft()()
        return result

    def remember(self, value: object, hint: str, text: str) -> str:
        """Assign an expression to a new variable, which from now on stands for `value`."""
        variable = f"{re.sub(r'[^A-Za-z0-9_]', '', hint) or 'value'}_{len(self.statements)}"
        self._variables[id(value)] = (value, variable)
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
        _, variable = self._variables.get(id(value), (None, ""))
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
            return self._home(vars(value)) if users else self.library(value.__name__)
        if (plain := vars(type(value)).get("plain_function")) is not None:  # another component
            return expression(self, plain.__get__(value))
        if isinstance(value, type):
            return self._class(value) if is_users_module(value.__module__) else None
        if (owner := classes.owner(value)) is not None:  # its private names are mangled
            return f"{expression(self, owner)}.{value.__name__}"
        inner = wrappers.innermost(value)
        if inner is None or not is_users_file(inner.__code__.co_filename):
            own = type(value) is FunctionType and is_users_file(value.__code__.co_filename)
            return self._function(value) if own else None
        if not wrappers.is_transparent(value):
            return self._decorated(value, inner)
        if wrappers.is_cache(value) or wrappers.is_dispatcher(value):
            return self._functools_wrapper(value)
        return self._function(value) if type(value) is FunctionType else None

    @contextmanager
    def _at(self, place: str, name: str) -> Iterator[None]:
        before, self._place = self._place, place
        try:
            yield
        except (UncapturableError, functions.NoSourceError) as error:
            raise BuildError(f"{place}: {name} cannot be captured: {error}") from None
        except RecursionError:
            raise BuildError(f"{place}: {name} contains itself, or is nested too deeply") from None
        finally:
            self._place = before

    def _named(self, name: str, value: object, place: str = "") -> str:
        """Return an expression for what a variable holds."""
        with self._at(place or self._place, name):
            if isinstance(value, str | bytes) and secrets.is_secret(name, value):
                raise UncapturableError(secrets.ADVICE)
            text = expression(self, value)
            shared = isinstance(value, list | dict | set) and self.known(value) is None
            return self.remember(value, name, text) if shared else text

    def _home(self, scope: Namespace) -> str:
        """Return the variable for the stand-in of one of the user's modules."""
        name = scope.get("__name__") or "__main__"
        name = "samerun_main" if name == "__main__" else name
        arguments = ", ".join(map(literal, filter(None, (name, scope.get("__package__")))))
        return self.known(scope) or self.remember(scope, name, f"module({arguments})")

    def _source(self, scope: Namespace, file: functions.File, line: int, text: str) -> str:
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

    def _function(self, function: FunctionType) -> str:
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
        fresh = [(name, cell) for name, cell in cells if self.known(cell) is None]
        for name, cell in fresh:
            self.remember(cell, name, "cell()")
        arguments = [
            self._home(scope),
            literal(code.co_name),
            self._source(scope, source.file, node.lineno, text),
        ]
        # A dataclass that the function defines tells a field from a `ClassVar` by its annotation.
        evaluated = names.declares_fields(node) and not functions.postpones_annotations(code)
        arguments += ["True"] if evaluated else []
        arguments += [f"{name}={self.known(cell)}" for name, cell in cells]
        variable = self.remember(function, code.co_name, f"function({', '.join(arguments)})")

        place = f"{source.file.name}:{node.lineno}"
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
        read = [use for use in names.uses(body, evaluated) if not use.optional]
        closure = functions.closure_values(function)
        for name, cell in fresh:
            line = next((use.line for use in read if use.name == name), node.lineno)
            if name not in closure:
                raise BuildError(f"{source.file.name}:{line}: {name} has no value yet")
            self._assign(
                f"{self.known(cell)}.cell_contents",
                name,
                closure[name],
                f"{source.file.name}:{line}",
            )
        positional = code.co_varnames[: code.co_argcount]
        given = function.__defaults__ or ()
        defaults = zip(positional[len(positional) - len(given) :], given, strict=True)
        if given:
            texts = "".join(f"{self._named(name, value, place)}, " for name, value in defaults)
            self.statements.append(f"{variable}.__defaults__ = ({texts})")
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
            self._assign(f"{variable}.{name}", name, value, place)
        wanted = set(functions.global_names(code)) - (wrappers.stored_globals(code) - scope.keys())
        self._reach(scope, source.file, [use for use in read if use.name in wanted])
        for use in read:
            self._reach_into(closure.get(use.name), use, source.file)
        self._inner_imports(scope, source.file, node, read)
        return variable

    def _functools_wrapper(self, value: Any) -> str:
        wrapped = expression(self, value.__wrapped__)
        if known := self.known(value):  # it calls itself
            return known
        if wrappers.is_cache(value):
            options = expression(self, value.cache_parameters())
            text = f"{self.library('functools', 'lru_cache')}(**{options})({wrapped})"
            return self.remember(value, value.__name__, text)
        text = f"{self.library('functools', 'singledispatch')}({wrapped})"
        variable = self.remember(value, value.__name__, text)
        for case in value.registry.items():
            self._later.append(
                lambda case=case: self.statements.append(  # type: ignore[misc]
                    f"{variable}.register(*{self._named(value.__name__, case)})"
                )
            )
        return variable

    def _decorated(self, value: object, inner: FunctionType) -> str:
        """A library's wrapper has no source of the user's, so its decorators are applied again."""
        source, scope = functions.find_source(inner), inner.__globals__
        decorators = wrappers.decorators(source.node, scope)
        if not decorators or wrappers.depth(value) > len(decorators):
            return self._assigned(value, scope, source.file)
        text = self.known(inner) or self._function(inner)
        if known := self.known(value):  # it calls itself
            return known
        for decorator in reversed(decorators):
            text = f"{self._evaluated(decorator, scope, source.file)}({text})"
        return self.known(value) or self.remember(value, inner.__name__, text)

    def _evaluated(self, node: ast.expr, scope: Namespace, file: functions.File) -> str:
        own = {
            child.id
            for child in ast.walk(node)
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
        }
        own |= {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
        read = [use for use in names.uses([node]) if use.name not in own]
        self._reach_as_defined(scope, file, read)
        return f"eval({literal(ast.unparse(node))}, vars({self._home(scope)}))"

    def _assigned(self, value: object, scope: Namespace, file: functions.File) -> str:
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
        return self.remember(value, found[0][0], self._evaluated(found[0][1], scope, file))

    def _class(self, cls: type) -> str:
        if (outer := classes.outer_class(cls)) is not None:
            return f"{expression(self, outer)}.{cls.__name__}"
        written = next(classes.own_functions(cls), None)
        scope = written.__globals__ if written else vars(sys.modules.get(cls.__module__, builtins))
        try:
            file, node = classes.find_class(cls)
        except functions.NoSourceError:
            if hasattr(cls, "_fields") and cls.__bases__ == (tuple,):
                fields = expression(self, [cls.__name__, cls._fields])
                defaults = expression(self, list(cls._field_defaults.values()))  # type: ignore[attr-defined]
                return self.remember(
                    cls,
                    cls.__name__,
                    f"{self.library('collections', 'namedtuple')}(*{fields}, defaults={defaults})",
                )
            if written or "__file__" not in scope:
                raise
            return self._assigned(cls, scope, functions.read_file(scope["__file__"]))
        self._variables[id(cls)] = (cls, None)
        try:
            outside = names.outer_names(node)
        except SyntaxError:
            raise UncapturableError(
                "its methods use nonlocal. Keep the state in an object"
            ) from None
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
                enclosing[use.name] = names.imported_value(
                    binding, use.name, scope.get("__package__")
                )
            elif not use.optional:
                raise BuildError(
                    f"{file.name}:{use.line}: {node.name} read the local variable {use.name}, "
                    "whose value is gone. Define the class in the component or at the top level"
                )
        early = [use for use in read if not use.late]
        self._reach(scope, file, [use for use in early if use.name in own])
        self._reach_as_defined(scope, file, [use for use in early if use.name not in own])
        start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        text = "\n".join(file.text.split("\n")[start - 1 : node.end_lineno])
        arguments = [
            self._home(scope),
            literal(cls.__qualname__),
            self._source(scope, file, start, text),
        ]
        arguments += [
            f"{n}={self._named(n, v, f'{file.name}:{start}')}" for n, v in enclosing.items()
        ]
        variable = self.remember(cls, node.name, f"define({', '.join(arguments)})")
        self._later.append(
            lambda: self._class_constants(cls, node, variable, f"{file.name}:{start}")
        )
        self._reach(scope, file, [use for use in read if use.late])
        self._inner_imports(scope, file, node, list(names.uses([node])))
        return variable

    def _class_constants(self, cls: type, node: ast.ClassDef, variable: str, place: str) -> None:
        """Carry class attributes over, since running the statement again may give others."""
        self._field_types(cls, variable, place)
        for name, value in classes.attributes_to_carry(cls, node):
            try:
                self._assign(f"{variable}.{name}", name, value, place)
            except BuildError:
                # The statement makes its own lock or connection.
                if name not in classes.assignments(node) or type(value) in classes.PLAIN:
                    raise

    def _field_types(self, cls: type, variable: str, place: str) -> None:
        """Give fields their types. The statement leaves text, so that `int | None` suits 3.9."""
        for name, kind in vars(cls).get("__annotations__", {}).items():
            if isinstance(kind, type) and (
                kind.__module__ == "builtins" or self._variables.get(id(kind))
            ):
                targets = [f"{variable}.__annotations__[{literal(name)}]"]
                if name in vars(cls).get("__dataclass_fields__", ()):
                    targets.append(f"{variable}.__dataclass_fields__[{literal(name)}].type")
                self._assign(" = ".join(targets), name, kind, place)

    def _reach(self, scope: Namespace, file: functions.File, read: Iterable[names.Use]) -> None:
        """Capture the globals that code in `scope` reads."""
        for use in read:
            place = f"{file.name}:{use.line}"
            if use.name not in scope and (id(scope), use.name) not in self._bound:
                if use.name == "globals":
                    raise BuildError(
                        f"{place}: globals() would hold only the names that the code spells out. "
                        "Put what it looks up in a dict"
                    )
                if not (use.optional or hasattr(builtins, use.name)):
                    raise BuildError(f"{place}: {use.name} is not defined")
                continue
            try:
                self._bind(scope, use.name, file, place)
                self._reach_into(scope.get(use.name), use, file)
            except BuildError:
                if not use.optional:
                    raise

    def _reach_as_defined(
        self, scope: Namespace, file: functions.File, read: list[names.Use]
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
        self._reach(scope, file, read)

    def _reach_into(self, value: object, use: names.Use, file: functions.File) -> None:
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
                self._bind(vars(value), attribute, None, place)
            elif value.__name__ == "samerun" or f"{value.__name__}.{attribute}" in sys.modules:
                with self._at(place, f"{value.__name__}.{attribute}"):
                    inside = value.__name__ == "samerun"
                    text = (
                        self.library("samerun", attribute or "")
                        if inside
                        else self.library(f"{value.__name__}.{attribute}")
                    )
                if text not in self.statements:
                    self.statements.append(text)
            value = vars(value).get(attribute or "")

    def _bind(self, scope: Namespace, name: str, file: functions.File | None, place: str) -> None:
        if (id(scope), name) in self._bound or name in ("__name__", "__builtins__"):
            return
        self._bound.add((id(scope), name))
        target, value = f"{self._home(scope)}.{name}", scope[name]
        if classes.is_registry(value):  # its classes will add themselves as they are defined
            self.statements.append(f"{target} = {type(value).__name__}()")
        # The user's own import outlasts the moves that a library makes inside itself.
        for module, attribute in file.imported_as.get(name, ()) if file else ():
            if (
                not is_users_module(module)
                and getattr(sys.modules[module], attribute, builtins) is value
            ):
                with self._at(place, name):
                    self.statements.append(f"{target} = {self.library(module, attribute)}")
                return
        self._assign(target, name, value, place)

    def _assign(self, target: str, name: str, value: object, place: str) -> None:
        try:
            self.statements.append(f"{target} = {self._named(name, value, place)}")
        except _NotYetError:
            self._later.append(lambda: self._assign(target, name, value, place))

    def _inner_imports(
        self, scope: Namespace, file: functions.File, node: ast.AST, read: list[names.Use]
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
                    self.installed.add(path)
                    self.statements += [self.library("samerun")] if path == "samerun" else []
                    continue
                home = importlib.import_module(path)
                self._home(vars(home))
                value: object = home if alias.asname else sys.modules[path.partition(".")[0]]
                if isinstance(statement, ast.ImportFrom):
                    __import__(path, fromlist=[alias.name])
                    if alias.name not in vars(home):
                        raise BuildError(f"{place}: {path}.{alias.name} is not defined")
                    self._bind(vars(home), alias.name, None, place)
                    value = vars(home)[alias.name]
                for use in read:
                    if use.name == (alias.asname or alias.name.partition(".")[0]):
                        self._reach_into(value, use, file)

    def _extra(self, code: str, scope: Namespace) -> None:
        try:
            file = functions.File("extra_code", code)
        except SyntaxError as error:
            raise BuildError(f"extra_code:{error.lineno}: {error.msg}") from None
        if secrets.find_secret(code) is not None:
            raise BuildError(f"extra_code: {secrets.ADVICE}")
        self._bound |= {(id(scope), name) for name in names.bound_names(code)}
        self._inner_imports(scope, file, file.tree, list(names.uses([file.tree])))
        self.statements.append(
            f"exec(compile({block(code)}, 'extra_code', 'exec', 0, "
            f"True), vars({self._home(scope)}))"
        )
