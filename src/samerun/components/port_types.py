"""What a Python annotation means as a port: how its values travel, and its Kubeflow type."""

import collections.abc
import inspect
import re
import types
import typing
from pathlib import PurePath
from typing import Any

from samerun.adapters.registry import ancestry

KUBEFLOW_TYPES = {
    "int": "Integer", "float": "Float", "bool": "Boolean", "str": "String", "any": "String",
    "list": "JsonArray", "tuple": "JsonArray", "set": "JsonArray", "dict": "JsonObject",
    "array": "NDArray", "tensor": "Tensor", "path": "Path",
}  # fmt: skip
_KINDS = {
    "integer": "int", "int": "int", "float": "float", "double": "float", "boolean": "bool",
    "bool": "bool", "string": "str", "str": "str", "text": "str", "jsonarray": "list",
    "list": "list", "jsonobject": "dict", "dict": "dict", "dictionary": "dict",
}  # fmt: skip

KubeflowType = str | dict[str, Any]


def kind_named(kubeflow_type: object) -> str | None:
    """Return the kind of a type in component.yaml, or None for one that means nothing here."""
    if not isinstance(kubeflow_type, str):
        return None
    return _KINDS.get(kubeflow_type.lower().removeprefix("typing.").partition("[")[0])


def resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    """Evaluate an annotation that is text. Text that names no type is a Kubeflow type's name."""
    for _ in range(3):  # postponed, quoted, and then perhaps a constant that holds the name
        text = getattr(annotation, "__forward_arg__", annotation)
        if not isinstance(text, str):
            break
        try:
            annotation = eval(text, {**vars(typing), **scope})
        except Exception:
            if not re.fullmatch(r"[\w ./:-]+", text):
                raise
            return text
        is_type = isinstance(annotation, type | str | dict | None) or kind_of(annotation)
        if text.isidentifier() and not is_type and text not in scope:  # as `typing.Container`
            return text
    return getattr(annotation, "__forward_arg__", annotation)


def without_none(annotation: Any) -> tuple[Any, bool]:
    """Return what is left of an annotation without None, and whether it allowed None."""
    if typing.get_origin(annotation) is typing.Annotated:
        return without_none(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [member for member in typing.get_args(annotation) if member is not type(None)]
        only = others[0] if len(others) == 1 else float if set(others) == {int, float} else Any
        return only, len(others) < len(typing.get_args(annotation))
    return annotation, False


def port_type(annotation: Any) -> tuple[str, KubeflowType] | None:
    """Return the kind and the Kubeflow type. A custom type is a label, and takes any value."""
    if not isinstance(annotation, type) and hasattr(annotation, "to_dict"):  # kfp.dsl.types
        annotation = annotation.to_dict()
    if isinstance(annotation, str | dict):
        kind = kind_named(annotation)
        return kind or "any", KUBEFLOW_TYPES[kind] if kind and annotation in _KINDS else annotation
    if isinstance(annotation, typing.NewType):
        return kind_of(annotation.__supertype__) or "any", annotation.__name__
    if (kind := kind_of(annotation)) is not None:
        return kind, KUBEFLOW_TYPES[kind]
    return ("any", annotation.__name__) if isinstance(annotation, type) else None


def kind_of(annotation: Any) -> str | None:
    """Return the key of `KUBEFLOW_TYPES` for a Python type, if it has one."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (inspect.Parameter.empty, Any, object, bytes, complex):
        return "any"
    if origin is typing.Literal:
        kinds = {kind_of(type(value)) for value in typing.get_args(annotation)}
        return kinds.pop() if len(kinds) == 1 else "any"
    if origin in (int, float, bool, str, list, tuple, set, dict):
        return str(origin.__name__)
    if origin in (collections.abc.Sequence, collections.abc.Iterable):
        return "list"
    if origin is collections.abc.Mapping or typing.is_typeddict(origin):
        return "dict"
    if not isinstance(origin, type):
        return None
    if issubclass(origin, PurePath):
        return "path"
    names = ancestry(origin)
    return "array" if "numpy.ndarray" in names else "tensor" if "torch.Tensor" in names else None
