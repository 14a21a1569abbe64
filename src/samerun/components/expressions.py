"""Expressions that rebuild the values which captured code reads."""

from __future__ import annotations

import copyreg
import enum
import pathlib
import re
import sys
import types
from typing import TYPE_CHECKING, Any, NewType, TypeVar

from samerun.adapters import objects
from samerun.components.runtime import pack
from samerun.setup import secrets
from samerun.source.literals import literal
from samerun.source.origin import is_users_module

if TYPE_CHECKING:
    from samerun.components.capture import Capture

MAX_PROGRAM_BYTES = 131_071
"""Linux allows no longer argument, and the program travels as one."""
_BRACKETS: dict[type, str] = {
    list: "[{}]",
    tuple: "({})",
    set: "set([{}])",
    frozenset: "frozenset([{}])",
}
_WELL_KNOWN = (("builtins", "Ellipsis"), ("os", "environ"), ("sys", "stdout"), ("sys", "stderr"))


class UncapturableError(Exception):
    """The message says why a value cannot travel as source."""


def expression(capture: Capture, value: Any) -> str:
    """Return an expression for `value`, adding any statements that must come before it."""
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, str, bytes):
        if kind is str and secrets.find_secret(value) is not None:
            raise UncapturableError(secrets.ADVICE)
        return literal(value)
    if known := capture.known(value):
        return known
    if kind in (dict, list, set):
        return capture.shared(value, _container(capture, value))
    if kind in _BRACKETS:
        return _container(capture, value)
    if code := capture.code(value):
        return code
    if path := _well_known(value) or _import_path(value):
        return capture.library(*path)
    if objects.is_tensor(kind) and not _is_more_than_numbers(value):
        return _tensor(capture, value)
    if isinstance(value, enum.Enum) and kind.__members__.get(value.name) is value:
        return f"{expression(capture, kind)}[{literal(value.name)}]"
    if kind is types.MethodType:
        return f"getattr({expression(capture, value.__self__)}, {literal(value.__name__)})"
    # These reduce to names that differ between Python versions.
    if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
        return f"{capture.library('pathlib', kind.__name__)}({literal(str(value))})"
    if kind is re.Pattern:
        return f"{capture.library('re', 'compile')}({literal(value.pattern)}, {value.flags})"
    if value is type(None):
        return "type(None)"
    if kind is types.MappingProxyType:
        return f"{capture.library('types', 'MappingProxyType')}({_container(capture, dict(value))})"
    if kind is NewType:
        arguments = _container(capture, (value.__name__, value.__supertype__))
        return f"{capture.library('typing', 'NewType')}(*{arguments})"
    if kind is TypeVar:
        return capture.remember(
            value,
            value.__name__,
            f"{capture.library('typing', 'TypeVar')}({literal(value.__name__)})",
        )
    return _reduced(capture, value)


def _container(capture: Capture, value: Any) -> str:
    _check_size(len(value))
    if type(value) is dict:
        if any(
            isinstance(k, str) and isinstance(v, str) and secrets.is_named_secret(k, v)
            for k, v in value.items()
        ):
            raise UncapturableError(secrets.ADVICE)
        items = [f"{expression(capture, k)}: {expression(capture, v)}" for k, v in value.items()]
    else:
        items = [expression(capture, item) for item in value]
    _check_size(sum(map(len, items)))
    text = ", ".join(sorted(items) if isinstance(value, set | frozenset) else items)
    if type(value) is dict:
        return f"{{{text}}}"
    return _BRACKETS[type(value)].format(text + "," * (type(value) is tuple and len(items) == 1))


def _check_size(size: int) -> None:
    if size > MAX_PROGRAM_BYTES:
        raise UncapturableError(
            f"it takes at least {size:,} bytes, and a program may have "
            f"{MAX_PROGRAM_BYTES:,}. Pass it as an input file"
        )


def _is_more_than_numbers(value: Any) -> bool:
    """Whether an array has a mask, objects, a layout or a class that its bytes would not keep."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray):
        return False
    if type(value) not in (numpy.ndarray, numpy.memmap):
        return True
    return bool(value.dtype.hasobject or value.dtype.names or value.flags.fnc)


def _tensor(capture: Capture, value: Any) -> str:
    _check_size(value.nbytes)
    try:
        packed = pack(value)
    except TypeError as error:
        raise UncapturableError(str(error)) from error
    capture.installed.add("torch" if packed[0] == "tensor" else "numpy")
    text = f"unpack({_container(capture, packed)})"
    if _import_path(type(value)) == ("torch.nn", "Parameter"):
        text = f"{capture.library('torch.nn', 'Parameter')}({text}, False)"
    return capture.remember(
        value, "array", text + ".requires_grad_()" * bool(getattr(value, "requires_grad", False))
    )


def _well_known(value: Any) -> tuple[str, str] | None:
    """Return where to find an object of which each process has its own."""
    return next((p for p in _WELL_KNOWN if getattr(sys.modules[p[0]], p[1]) is value), None)


def _import_path(value: Any) -> tuple[str, str] | None:
    """Return the shortest path by which an installed function or class can be imported."""
    # `random.random` is a method of the generator that `random.seed` sets, so a copy will not do.
    owner = value.__self__ if isinstance(value, types.BuiltinMethodType) else value
    module = getattr(value, "__module__", None) or type(owner).__module__
    if not isinstance(module, str) or is_users_module(module):
        return None
    parts = module.split(".")
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        for length in range(1, len(parts) + 1) if isinstance(name, str) else ():
            found: Any = sys.modules.get(".".join(parts[:length]))
            for attribute in str(name).split("."):
                found = getattr(found, attribute, None)
            if found is value:
                return ".".join(parts[:length]), str(name)
    return None


def _reduced(capture: Capture, value: Any) -> str:
    """Rebuild an object by the recipe that it gives to pickle, written out as source."""
    kind: Any = type(value)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        plain_reduce = getattr(kind.__reduce_ex__, "__wrapped__", kind.__reduce_ex__)
        recipe: Any = reducer(value) if reducer else plain_reduce(value, 2)
    except Exception:
        recipe = None
    if not isinstance(recipe, tuple):
        raise UncapturableError(
            f"it is a {kind.__name__}, which has no source form. Make it inside the function"
        )
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    made = f"{expression(capture, make)}(*{_container(capture, tuple(arguments or ()))})"
    variable = capture.known(value) or capture.remember(value, kind.__name__.lower(), made)
    contents = (state, list(items or ()), list(pairs or ()))
    if state is not None or any(contents[1:]):
        capture.statements.append(f"restored({variable}, *{_container(capture, contents)})")
    return variable
