"""Naming the values in a pickle, whatever classes hold them.

An object stands for its class's name, under `__class__`, and for all that the pickle would give
it. A pickle can name one list a billion times, so the values are counted before they are listed.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from samerun.adapters.nests import MAX_DEPTH, Gap
from samerun.core.dtypes import Array
from samerun.storage.foreign import pickled_arrays as arrays
from samerun.storage.foreign.pickled_arrays import Lazy, Storages
from samerun.storage.foreign.pickles import (
    MAX_VALUES,
    Instance,
    LimitError,
    Members,
    Name,
    Pairs,
    Persistent,
    Span,
    fields,
)

MAX_NAME_CHARACTERS = 2**28
"""For all of a file's names together."""
_MAX_REREAD = 2**28
_PLAIN = (type(None), bool, int, float, str)
_DICTS = {"builtins.dict", "collections.OrderedDict", "collections.Counter"}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")

Parts = list[tuple[str, Any]]
"""A container's keys and items. The key "" gives an item its container's name."""


@dataclass(slots=True, eq=False, repr=False)
class _Tree:
    """A container, with the number of its leaves, the length of their names, and its height."""

    parts: Parts
    size: int = 0
    characters: int = 0
    height: int = 1
    cyclic: bool = False


class _Link(str):
    """Stands for an object that has been named already, and that refers back to its holder."""


def named_values(root: Any, storages: Storages) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each leaf: a plain value, a `Lazy` array, `[]` or a `Gap`."""
    return _leaves("", _Reader(storages).tree(root, ()))


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, _Tree):
        yield name, tree
        return
    for key, part in tree.parts:
        yield from _leaves(f"{name}.{key}" if name and key else name or key, part)


class _Reader:
    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._dtypes: dict[int, np.dtype[Any]] = {}
        self._seen: dict[int, tuple[Any, tuple[str, ...], Any]] = {}
        self._read = self._reread = 0
        self._arguments: set[int] = set()

    def tree(self, value: Any, keys: tuple[str, ...]) -> Any:
        """Return a leaf or a `_Tree`. Each object is read once."""
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:
            _, first, tree = self._seen[id(value)]
            if isinstance(tree, _Tree) and (tree.cyclic or not tree.size):
                return _Link(f"the object at {'.'.join(k[:200] for k in first if k) or 'the top'}")
            return tree
        if len(keys) > MAX_DEPTH:
            raise LimitError(f"is nested more than {MAX_DEPTH} deep")
        tree = _Tree([])
        self._seen[id(value)] = value, keys, tree
        parts = self._meaning(value, keys)
        if type(parts) is not list or not parts:
            self._seen[id(value)] = value, keys, parts
            return parts
        self._read += len(parts)
        if self._read > 4 * MAX_VALUES:
            raise LimitError(f"holds more than {MAX_VALUES:,} values")
        tree.parts = [(key, self.tree(item, (*keys, key))) for key, item in parts]
        if isinstance(value, Members):
            ordered = sorted((part for _, part in tree.parts), key=_order)
            tree.parts = _numbered(ordered)
        _count(tree)
        return tree

    def _meaning(self, value: Any, keys: tuple[str, ...]) -> Any:
        """Return a leaf, or a container's `Parts`."""
        if isinstance(value, Lazy):
            return [(n, _field(value, n)) for n in value.dtype.names or ()] or value
        if isinstance(value, Name):
            return value.path
        if isinstance(value, Pairs):
            return _keyed(value)
        if isinstance(value, list | tuple):
            return _numbered(value)
        if isinstance(value, Persistent):
            if type(value.key) is tuple and value.key[:1] == ("module",):  # a class and its source
                return value.key[1].path
            return arrays.at_hand(arrays.storage(value, self._storages))
        if isinstance(value, Instance):
            self._note_arguments(value, 0)
        if (content := arrays.byte_string(value)) is not None:
            return content
        if isinstance(value, Span):
            return value.data.tobytes().decode(errors="surrogatepass")
        known = None
        if value.path.startswith("torch."):
            known = self._of_torch(value, keys)
        elif value.path.startswith("numpy."):
            known = self._of_numpy(value)
            known = self._meaning(known, keys) if isinstance(known, Lazy) else known
        elif value.state is None or value.path in _DICTS:
            known = _of_python(value)
        return _of_any_class(value) if known is None else known

    def _note_arguments(self, value: Any, depth: int) -> None:
        """Refuse a pickle that has one large argument read again by call after call."""
        if isinstance(value, Instance):
            known = value.path.startswith(("torch._", "numpy.", "builtins.", "_codecs."))
            value = (*value.args[:8], value.state) if known else ()
        if isinstance(value, Span | str | list | tuple):
            size = value.data.size if isinstance(value, Span) else len(value)
            size *= 1 if isinstance(value, Span | str) else 64
            if size > 2**12:
                self._reread += size * (id(value) in self._arguments)
                self._arguments.add(id(value))
                if self._reread > _MAX_REREAD:
                    raise LimitError("expands too far: it repeats a large argument in many calls")
            elif type(value) is tuple and depth < 3:
                for item in value[:9]:
                    self._note_arguments(item, depth + 1)

    def _of_torch(self, call: Instance, keys: tuple[str, ...]) -> Any:
        def read(value: Any) -> Array:
            inner = self.tree(value, (*keys, ""))
            if math.prod(inner.shape) * inner.dtype.itemsize > 2**40:
                raise ValueError("a part of a tensor has an impossible size")
            array: Array = inner.fetch()
            if array.size > 1 and any(
                n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)
            ):
                raise ValueError("a part of a tensor repeats its elements")
            return array

        args = call.args
        if call.state is not None or call.items or call.pairs:
            return None
        match call.path.rpartition(".")[2]:
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return arrays.tensor(call, self._storages)
            case "_rebuild_qtensor":
                return arrays.quantised(call, self._storages, read)
            case "_rebuild_sparse_tensor":
                found = arrays.sparse(call, read)
                return (
                    found
                    if isinstance(found, Lazy)
                    else [(k, arrays.at_hand(a)) for k, a in found.items()]
                )
            case "_rebuild_nested_tensor":
                flat, shapes, strides, offsets = map(read, args)
                places = zip(
                    *(a[:MAX_VALUES].tolist() for a in (offsets, shapes, strides)), strict=True
                )
                return _numbered(arrays.at_hand(arrays.strided(flat, *place)) for place in places)
            case "_rebuild_meta_tensor_no_storage":
                return Gap("a tensor on the meta device has no values")
            case "_rebuild_parameter" | "_rebuild_device_tensor_from_cpu_tensor":
                return [("", args[0])]
            case "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor" | "Size":
                return [("", args[0])]
            case "_rebuild_parameter_with_state":
                return [("", args[0]), *_attributes(args[3])]
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                if args[1].path.endswith(".DTensor"):
                    own = fields(args[3])
                    placements = fields(own["_spec"]).get("placements")
                    return [("", own["_local_tensor"]), ("placements", placements)]
                return [("", Instance(args[0], tuple(args[2]))), *_attributes(args[3])]
            case "device" | "_get_layout" | "TorchVersion" if _are_plain(args):
                return ":".join(map(str, args))
        return None

    def _of_numpy(self, call: Instance) -> Any:
        def dtype(value: Any) -> np.dtype[Any]:
            return arrays.numpy_dtype(value, self._dtypes)

        match call.path.rpartition(".")[2], call.args:
            case "dtype", _:
                kind = dtype(call)
                return None if kind.names or kind.shape else str(kind)
            case "scalar", (kind, data) if not dtype(kind).hasobject:
                return arrays.numpy_array(dtype(kind), (), data)
            case "_frombuffer", (data, kind, shape, "C" | "F" as order):
                return arrays.numpy_array(dtype(kind), shape, data, order == "F")
            case "_frombuffer", (data, kind, shape, "K", axes):
                stored, axes = arrays.numpy_array(dtype(kind), shape, data), arrays.lengths(axes)
                shape = tuple(stored.shape[axis] for axis in axes)
                return Lazy(stored.dtype, shape, lambda: stored.fetch().transpose(axes))
            case "_reconstruct", _ if type(call.state) is tuple and len(call.state) == 5:
                _, shape, kind, fortran, data = call.state
                if type(data) is not list:
                    return arrays.numpy_array(dtype(kind), shape, data, bool(fortran))
                if not (shape := arrays.lengths(shape)):  # as `numpy.save` holds a dict or None
                    return [("", item) for item in data]
                return _numbered(data) + [("shape", shape)] * (len(shape) > 1)
        return None


def _of_python(call: Instance) -> Any:
    match call.path, call.args:
        case "builtins.set" | "builtins.frozenset", (list() as items,):
            return [("", Members(items))]
        case "builtins.complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "collections.deque", (() | ((), int())):
            return _numbered(call.items)
        case "pathlib.PosixPath" | "pathlib.PurePosixPath", parts if _are_plain(parts):
            return str(PurePosixPath(*parts))
        case "pathlib.WindowsPath" | "pathlib.PureWindowsPath", parts if _are_plain(parts):
            return str(PureWindowsPath(*parts))
        case path, (() | (list(),)) if path in _DICTS and not call.items:
            given = call.args[0] if call.args else Pairs()
            if not isinstance(given, Pairs):  # Python 2 gave an OrderedDict a list of pairs
                given = Pairs(item for key, value in given for item in (key, value))
            # A state dict keeps its modules' versions there.
            extra = [part for part in _attributes(call.state) if part[0] != "_metadata"]
            return _keyed(given) + _keyed(call.pairs) + extra
    return None


def _of_any_class(call: Instance) -> Parts:
    args = call.args
    parts: Parts = [("__class__", call.maker)]
    parts += [("__args__", args[0] if len(args) == 1 else args)] if args else []
    parts += [("__kwargs__", call.kwargs)] if call.kwargs else []
    parts += _numbered(call.items) + _keyed(call.pairs)
    attributes = _attributes(call.state)
    if not {*_MODULE_PARTS} <= {key for key, _ in attributes}:
        return parts + attributes
    # A whole torch module. Its weights get the names that they have in its state dict.
    for key, item in attributes:
        meaning = _of_python(item) if isinstance(item, Instance) else None
        empty = meaning == [] or (isinstance(item, list) and not item)
        if not (empty and key.startswith("_")):
            parts.append(("" if key in _MODULE_PARTS else key, item))
    return parts


def _attributes(state: Any) -> Parts:
    slots = type(state) is tuple and len(state) == 2 and isinstance(state[1], Pairs)
    if slots and isinstance(state[0], Pairs | None):
        return _keyed(state[0] or Pairs()) + _keyed(state[1])
    if isinstance(state, Pairs):
        return _keyed(state)
    return [] if state is None else [("__state__", state)]


def _numbered(items: Iterable[Any]) -> Parts:
    return [(str(number), item) for number, item in enumerate(items)]


def _keyed(pairs: Pairs) -> Parts:
    parts: Parts = []
    for number, (key, item) in enumerate(zip(pairs[::2], pairs[1::2], strict=True)):
        if isinstance(key, Span) and key.text and key.data.size < 2**12:
            key = key.data.tobytes().decode(errors="surrogatepass")
        if _are_plain((key,)) or (type(key) is tuple and _are_plain(key)):
            parts.append((str(key) or "''", item))
        else:
            parts += [(f"{number}.__key__", key), (str(number), item)]
    return parts


def _are_plain(values: tuple[Any, ...]) -> bool:
    """Whether these are a few values that are short to print."""
    return len(values) <= 100 and all(
        len(v) < 2**12
        if type(v) is str
        else abs(v) < 2**256
        if type(v) is int
        else type(v) in _PLAIN
        for v in values
    )


def _field(array: Lazy, name: str) -> Lazy:
    kind = array.dtype[name]
    return Lazy(kind.base, array.shape + kind.shape, lambda: array.fetch()[name])


def _count(tree: _Tree) -> None:
    size = 0
    for key, part in tree.parts:
        inner = part if isinstance(part, _Tree) else _Tree([], 1, 0, 0, isinstance(part, _Link))
        size += inner.size
        tree.characters += inner.characters + inner.size * (len(key) + 1)
        tree.height = max(tree.height, inner.height + 1)
        tree.cyclic |= inner.cyclic
    tree.size = size
    if size > MAX_VALUES:
        raise LimitError(f"holds more than {MAX_VALUES:,} values")
    if tree.height > MAX_DEPTH + 1:
        raise LimitError(f"is nested more than {MAX_DEPTH} deep")
    if tree.characters > MAX_NAME_CHARACTERS:
        raise LimitError(f"has names of more than {MAX_NAME_CHARACTERS:,} characters in all")


def _order(member: Any) -> str:
    """Sort a set's members by their first values, since Python's own order changes by process."""

    def text(leaf: Any) -> str:
        if isinstance(leaf, Lazy):
            small = math.prod(leaf.shape) * leaf.dtype.itemsize <= 256
            return repr(leaf.fetch().tobytes() if small else leaf.shape)
        return repr(leaf) if _are_plain((leaf,)) else leaf[:200] if isinstance(leaf, str) else ""

    return " ".join(text(leaf) for _, leaf in itertools.islice(_leaves("", member), 20))
