"""The data that waits for the next dump: nests whose tensors have been copied."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from samerun.adapters import nests
from samerun.adapters.registry import ancestry, loaded_type
from samerun.core.errors import UsageError

if TYPE_CHECKING:
    from samerun.core.dtypes import Array

NO_GRADIENT = "`.requires_grad == False`"
_RAGGED = ("tensor", "sample_sizes", "non_uniform_dim", "num_batch_dims", "split")


class PickleRefusedError(UsageError, AttributeError):
    """ACCV-Lab's pickle type, which samerun does not have."""


class _TypeMeta(enum.EnumType):
    def __getattr__(cls, name: str) -> Any:
        if name == "PICKLE":
            raise PickleRefusedError(
                "samerun dumps no pickle, as opening one runs code; use BINARY"
            )
        inherited = getattr(super(), "__getattr__", None)  # Python 3.11 finds members this way
        if inherited is None:
            raise AttributeError(name)
        return inherited(name)


class DumpType(enum.Enum, metaclass=_TypeMeta):
    """How a tensor is written."""

    JSON = 0
    BINARY = 1
    IMAGE_RGB = 2
    IMAGE_BGR = 3
    IMAGE_I = 4

    @classmethod
    def is_image(cls, dump_type: DumpType) -> bool:
        """Whether `dump_type` writes PNG files."""
        return dump_type in (cls.IMAGE_RGB, cls.IMAGE_BGR, cls.IMAGE_I)


def checked_type(dump_type: Any) -> DumpType:
    """Return a dump type, given as one or as its number."""
    if dump_type in (5, "PICKLE") or getattr(dump_type, "name", None) == "PICKLE":
        return DumpType.PICKLE  # type: ignore[no-any-return]
    try:
        return DumpType(getattr(dump_type, "value", dump_type))
    except ValueError as error:
        raise UsageError(f"{dump_type!r} is not a TensorDumper.Type") from error


@dataclass
class Leaf:
    """A tensor, or a gradient that `request` will bring. An unused tensor's gradient is None."""

    type: DumpType
    axes: Sequence[int] | None
    array: Array | None = None
    request: Any = None

    def take(self, tensor: Any, path: str) -> None:
        """Copy `tensor`, permuted."""
        self.request = None
        if tensor is None:
            return
        array = nests.to_array(tensor)
        if self.axes is not None and sorted(a % (array.ndim or 1) for a in self.axes) != list(
            range(array.ndim)
        ):
            raise UsageError(
                f"{path} has shape {array.shape}, which {tuple(self.axes)} cannot permute"
            )
        self.array = (array if self.axes is None else array.transpose(self.axes)).copy()


@dataclass
class Frozen:
    """A tensor that needed no gradient when it was added. It may by `set_gradients`."""

    tensor: Any
    leaf: Leaf


def settle_frozen(nest: Any, ask_again: bool) -> None:
    """Replace each `Frozen` by its leaf, if it needs a gradient by now, or else by a note."""
    for _, holder in walk(nest):
        items = (
            holder.items()
            if isinstance(holder, dict)
            else enumerate(holder)
            if isinstance(holder, list)
            else ()
        )
        for key, item in items:
            if isinstance(item, Frozen):
                wanted = ask_again and item.tensor.requires_grad
                holder[key] = _requested(item.leaf, item.tensor) if wanted else NO_GRADIENT


def _requested(leaf: Leaf, tensor: Any) -> Leaf:
    from samerun.adapters.torch.dumping import GradientRequest

    leaf.request = GradientRequest(tensor)
    return leaf


@dataclass
class Capture:
    """The arguments of one `add_tensor_data` or `add_grad_data` call."""

    gradients: bool
    converters: Mapping[type, Callable[[Any], Any]]
    ragged_per_sample: bool | None
    types: Mapping[Any, Any] = field(default_factory=dict)
    permutations: Mapping[Any, Any] = field(default_factory=dict)
    exclude: Container[Any] = ()

    def nest(self, data: Any, path: str, dump_type: DumpType, axes: Any, depth: int = 0) -> Any:
        """Return `data` as dicts, lists, constants and leaves."""
        if depth > nests.MAX_DEPTH:
            raise UsageError(
                f"{path[:80]} is nested more than {nests.MAX_DEPTH} deep, or contains itself"
            )
        data = self._converted(data, path)
        if (ragged := self._ragged(data)) is not None:
            if isinstance(ragged, dict):  # its sizes are no picture, and have axes of their own
                sizes = Capture(False, {}, None).nest(
                    ragged["sample_sizes"],
                    path,
                    DumpType.JSON if DumpType.is_image(dump_type) else dump_type,
                    None,
                )
                inner = self.nest({"data": ragged["data"]}, path, dump_type, axes, depth + 1)
                return {
                    **{
                        k: v
                        for k, v in {**ragged, "sample_sizes": sizes}.items()
                        if k not in self.exclude
                    },
                    **inner,
                }
            data = ragged
        items = nests.children(data, read_lazy=True)
        if items is None:
            return self._leaf(data, path, dump_type, axes)
        if all(
            key == n and type(key) is int for n, (key, _) in enumerate(items)
        ) and not isinstance(data, Mapping):
            return [self.nest(item, f"{path}.{n}", dump_type, axes, depth + 1) for n, item in items]
        nest = {}
        for key, item in items:
            if key not in self.exclude:
                if str(key) in nest:
                    raise UsageError(f"{path} has two keys that both read {str(key)!r}")
                own_type, own_axes = (
                    checked_type(self.types.get(key, self.types.get(str(key), dump_type))),
                    self.permutations.get(key, self.permutations.get(str(key), axes)),
                )
                nest[str(key)] = self.nest(item, f"{path}.{key}", own_type, own_axes, depth + 1)
        return nest

    def _converted(self, data: Any, path: str) -> Any:
        for _ in range(nests.MAX_DEPTH):
            kind = type(data)
            if kind not in self.converters:
                return data
            data = self.converters[kind](data)
            if type(data) is kind:
                return data
        raise UsageError(f"the converters for {path} go round in a circle")

    def _ragged(self, data: Any) -> Any:
        if nests.is_torch_tensor(data):
            if not data.is_nested:
                return None
            from samerun.adapters.torch.dumping import padded

            return padded(data) if self.ragged_per_sample is False else list(data.unbind())
        if self.ragged_per_sample is None or not all(hasattr(data, name) for name in _RAGGED):
            return None
        if self.ragged_per_sample:
            return list(data.split())
        return {"data": data.tensor, **{name: getattr(data, name) for name in _RAGGED[1:4]}}

    def _leaf(self, data: Any, path: str, dump_type: DumpType, axes: Any) -> Any:
        if isinstance(data, enum.Enum | os.PathLike | type):
            return str(data)
        if isinstance(data, range):
            return list(data)
        if ancestry(type(data)) & {"torch.dtype", "torch.device", "numpy.dtype"}:
            return str(data)
        if data is None or type(data) in (bool, int, float) or isinstance(data, str):
            return data
        if not (nests.is_array(data) or isinstance(data, complex | bytes | int | float)):
            hint = (
                "enable_ragged_batch_dumping"
                if hasattr(data, "sample_sizes")
                else "register_custom_converter"
            )
            raise TypeError(
                f"{path} is a {type(data).__name__}, which cannot be dumped; see {hint}"
            )
        scalar = isinstance(data, (complex, int, float, loaded_type("numpy", "generic")))
        leaf = Leaf(DumpType.JSON, None) if scalar else Leaf(dump_type, axes)
        if not self.gradients:
            leaf.take(data, path)
        elif nests.is_torch_tensor(data):
            return _requested(leaf, data) if data.requires_grad else Frozen(data, leaf)
        else:
            return NO_GRADIENT
        return leaf


def insert(root: dict[str, Any], path: str, nest: Any) -> None:
    """Put `nest` at a dotted path. A collision raises `AssertionError`, and changes nothing."""
    holder: Any = root
    parts = path.split(".")
    for depth, part in enumerate(parts):
        if isinstance(holder, list) and part.isdecimal() and int(part) <= len(holder):
            key: Any = int(part)
            taken = key < len(holder)
        elif isinstance(holder, dict):
            key, taken = part, part in holder
        else:
            raise AssertionError(
                f"cannot add at {path!r}: {'.'.join(parts[:depth])!r} has no place {part!r}"
            )
        if not taken:
            for name in reversed(parts[depth + 1 :]):
                nest = {name: nest}
            if isinstance(holder, list):
                holder.append(nest)
            else:
                holder[key] = nest
            return
        holder = holder[key]
    if not (isinstance(holder, dict) and isinstance(nest, dict)):
        raise AssertionError(f"{path!r} already exists")
    if both := [key for key in nest if key in holder]:
        raise AssertionError(f"{path!r} already has the key {both[0]!r}")
    holder.update(nest)


def walk(nest: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield every container and leaf of a nest, with its path."""
    yield keys, nest
    if isinstance(nest, dict | list):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from walk(item, (*keys, str(key)))
