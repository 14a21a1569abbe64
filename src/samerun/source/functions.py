"""Finding a function's exact source, and proving that it is the source of the running code.

The file is compiled again and the code objects compared. That tells lambdas on one line apart, and
notices a file that was edited after it was imported.
"""

import __future__

import ast
import copy
import dis
import hashlib
import inspect
import linecache
import textwrap
import warnings
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag


class NoSourceError(Exception):
    """The message says why there is no source."""


class File:
    """A parsed source file or notebook cell."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(text, name)
        self._compiled: dict[tuple[int, int], CodeType] = {}

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.text.encode().splitlines(keepends=True)

    def segment(self, node: ast.stmt | ast.expr) -> str:
        """Return a node's text, with the indentation of a statement's first line."""
        lines = self._lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        start = 0 if isinstance(node, ast.stmt) else node.col_offset
        return b"".join(lines)[start:].decode()

    @cached_property
    def definitions(self) -> dict[int, list[Definition]]:
        """Functions and lambdas by the first line of their code, which is a decorator's."""
        found: dict[int, list[Definition]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Definition):
                first = [*getattr(node, "decorator_list", ()), node][0]
                found.setdefault(first.lineno, []).append(node)
        return found

    @cached_property
    def classes(self) -> list[tuple[str, ast.ClassDef]]:
        """Class statements, with the `__qualname__` that each gives."""
        found = []
        pending: list[tuple[str, ast.AST]] = [("", self.tree)]
        for prefix, node in pending:
            if isinstance(node, ast.ClassDef):
                found.append((prefix + node.name, node))
                prefix += f"{node.name}."
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                prefix += f"{node.name}.<locals>."
            pending += [
                (prefix, c) for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr)
            ]
        return found

    @cached_property
    def imported_as(self) -> dict[str, list[tuple[str, str]]]:
        """The module and attribute behind each name that a `from` import binds."""
        found: dict[str, list[tuple[str, str]]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                for alias in node.names:
                    found.setdefault(alias.asname or alias.name, []).append(
                        (node.module, alias.name)
                    )
        return found

    def compilations(self, code: CodeType) -> Iterator[CodeType]:
        """Compile the file whole, then one statement at a time, as a notebook does."""
        flags = code.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        reaching = [s for s in self.tree.body if (s.end_lineno or 0) >= code.co_firstlineno]
        for number, body in [(-1, self.tree.body), *((s.lineno, [s]) for s in reaching[:1])]:
            if (number, flags) not in self._compiled:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.Module(body, [])
                    self._compiled[number, flags] = compile(module, self.name, "exec", flags, True)
            yield self._compiled[number, flags]


class Source(NamedTuple):
    """Where a function is defined."""

    file: File
    node: Definition

    @property
    def text(self) -> str:
        """The definition as it was typed, without decorators."""
        text = self.file.segment(self.node)
        return text if isinstance(self.node, ast.Lambda) else textwrap.dedent(text)


@lru_cache(maxsize=64)
def _parsed(name: str, text: str) -> File:
    return File(name, text)


def read_file(name: str, namespace: dict[str, object] | None = None) -> File:
    """Return the file or notebook cell that code objects call `name`."""
    text = "".join(linecache.getlines(name, namespace))
    if not text:
        raise NoSourceError("its source is not available")
    try:
        return _parsed(name, text)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise NoSourceError("its file has been edited since it was imported") from error


def find_source(function: FunctionType) -> Source:
    """Return the definition of `function` itself, not of what it wraps."""
    try:
        return _find(function)
    except NoSourceError:
        linecache.checkcache(function.__code__.co_filename)  # it may have been imported anew
        return _find(function)


def _find(function: FunctionType) -> Source:
    code = function.__code__
    file = read_file(code.co_filename, function.__globals__)
    try:
        nodes = next(filter(None, (_nodes(file, top, code) for top in file.compilations(code))), [])
    except SyntaxError:
        nodes = []
    nodes = [node for node in nodes if _defaults_agree(node, function)]
    if not nodes:
        raise NoSourceError("its file has been edited since it was imported")
    if len({ast.dump(node) for node in nodes}) > 1:
        raise NoSourceError("several lambdas on its line compile to the same code")
    return Source(file, nodes[0])


def _nodes(file: File, parent: CodeType, code: CodeType) -> list[Definition]:
    """Return the definitions below `parent` that compile to `code`."""
    found: list[Definition] = []
    on_line = file.definitions.get(code.co_firstlineno, [])
    for child in parent.co_consts:
        if not isinstance(child, CodeType) or child.co_firstlineno > code.co_firstlineno:
            continue
        found += _nodes(file, child, code)
        if child.co_name != code.co_name or not _same_code(child, code):
            continue
        if code.co_name != "<lambda>":
            found += [node for node in on_line if getattr(node, "name", None) == code.co_name]
            continue
        # The instruction that makes a lambda carries the position of the whole expression.
        spans = {i.positions for i in dis.get_instructions(parent) if i.argval is child}
        found += [
            n for n in on_line if (n.lineno, n.end_lineno, n.col_offset, n.end_col_offset) in spans
        ]
    return found


def _same_code(one: CodeType, other: CodeType) -> bool:
    if one.co_firstlineno != other.co_firstlineno:
        return False
    if list(one.co_positions()) == list(other.co_positions()):
        return code_hash(one) == code_hash(other)
    # pytest rewrites the assertions of the files that it imports.
    rewritten = "@pytest_ar" in other.co_names and one.co_argcount == other.co_argcount
    return rewritten and set(one.co_varnames) <= set(other.co_varnames)


def _defaults_agree(node: Definition, function: FunctionType) -> bool:
    """Defaults are not part of the code, so an edit to one must be looked for separately."""
    actual, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    if len(actual) != len(node.args.defaults):
        return False
    pairs = list(zip(node.args.defaults, actual, strict=True))
    for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        pairs += [(default, keywords.get(argument.arg))] if default else []
    for written, value in pairs:
        if isinstance(written, ast.Constant | ast.UnaryOp):
            try:
                literal = ast.literal_eval(written)
            except ValueError:
                continue
            if type(literal) is not type(value) or literal != value:
                return False
    return True


def code_hash(code: CodeType) -> str:
    """Hash what code does, for a function that has no source."""
    constants = [
        code_hash(c)
        if isinstance(c, CodeType)
        else sorted(map(repr, c))
        if type(c) is frozenset
        else repr(c)
        for c in code.co_consts
    ]
    parts = (code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars)
    return _hash(repr(parts))


@lru_cache(maxsize=4096)
def tree_hash(node: Definition) -> str:
    """Hash a definition's syntax tree. Comments, layout and its docstring do not count."""
    if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
        node = copy.copy(node)
        node.body = node.body[1:]
    return _hash(ast.unparse(node))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """Return the globals that code reads, nested functions included, in order of appearance."""
    names = [
        i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    for child in code.co_consts:
        names += global_names(child) if isinstance(child, CodeType) else ()
    return tuple(dict.fromkeys(names))


def postpones_annotations(code: CodeType) -> bool:
    """Whether code was compiled under `from __future__ import annotations`."""
    return bool(code.co_flags & _FUTURE_FLAGS)


def closure_values(function: FunctionType) -> dict[str, object]:
    """Return the variables that a function closes over, leaving out those not yet assigned."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def unwrapped(function: FunctionType) -> FunctionType:
    """Return the innermost plain function under decorators that keep `__wrapped__`."""
    inner = inspect.unwrap(
        function, stop=lambda f: type(vars(f)["__wrapped__"]) is not FunctionType
    )
    return inner if isinstance(inner, FunctionType) else function
