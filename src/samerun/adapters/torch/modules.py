"""A torch model's modules by name, as if compile, DDP and checkpoint wrappers were not there."""

import inspect
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

from torch import nn

from samerun.adapters.registry import loaded_type
from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import dtype_name


@lru_cache(maxsize=4096)
def _wrapped_attribute(kind: type) -> str | None:
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((compat.WRAPPED_AS[name] for name in names if name in compat.WRAPPED_AS), None)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any compile, data-parallel and checkpoint wrappers."""
    while attribute := _wrapped_attribute(cast(Any, type(module))):
        module = getattr(module, attribute)
    return module


def join(path: str, name: str) -> str:
    """Extend a dotted path, which is empty for the root."""
    return f"{path}.{name}" if path else name


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `root.named_modules()`, as if the wrappers were not there."""
    seen, pending = set(), [("", root)]
    while pending:
        path, module = pending.pop()
        module = unwrap(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(compat.own_children(module).items())
            pending += [(join(path, name), child) for name, child in children if child is not None]


def argument_names(module: nn.Module, count: int) -> list[str]:
    """Name the first `count` positional arguments of the module's `forward`."""
    names, rest = _positional(cast(Any, type(module)))
    return [*names[:count], *(f"{rest}.{n}" if rest else str(n) for n in range(count - len(names)))]


@lru_cache(maxsize=4096)
def _positional(kind: Any) -> tuple[list[str], str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):
        return [], ""
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named[1:], next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")


def own_class(module: nn.Module) -> type:
    """Return a module's class, and not the subclass that FSDP2 makes of it."""
    kind = type(module)
    made = kind.__module__.startswith("torch.distributed") and len(kind.__bases__) == 2
    fsdp = isinstance(module, loaded_type("torch.distributed.fsdp", "FSDPModule"))
    return kind.__bases__[1] if made and fsdp else kind


def module_tree(root: nn.Module) -> list[Any]:
    """Return a model's modules, the root first."""
    return [module for _, module in named_modules(root)]


def submodules(module: nn.Module) -> list[tuple[str, Any]]:
    """Return a module's children."""
    children = compat.own_children(module).items()
    return [(name, unwrap(child)) for name, child in children if child is not None]


def module_extras(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the shapes of a module's own weights, and its hooks."""
    parameters = compat.own_parameters(module)
    for name, tensor in (*parameters.items(), *compat.own_buffers(module).items()):
        if tensor is not None:
            shape = "[lazy]" if nn.parameter.is_lazy(tensor) else list(tensor.shape)
            frozen = name in parameters and not tensor.requires_grad
            yield name, f"{dtype_name(tensor.dtype)}{shape}{', frozen' if frozen else ''}"
    yield from compat.module_hooks(module)
