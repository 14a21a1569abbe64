"""Reading live objects into a checkpoint's state."""

from __future__ import annotations

import enum
import math
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

from samerun.adapters import nests, objects, randomness, variables
from samerun.adapters.registry import ancestry
from samerun.checkpoints import composite_arrays, plain_values
from samerun.core import dtypes
from samerun.core.dtypes import Array
from samerun.core.entry import Shard
from samerun.core.errors import UsageError
from samerun.setup.introspection import stored_attributes
from samerun.setup.traceable import attribute_lists, is_traceable
from samerun.storage.capture import own_part, storable
from samerun.storage.checkpoints.folder import State, Tagged

ATTRIBUTE_BYTES = 2**20
"""A traceable object's attribute above this size is left out unless it is whitelisted."""
SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
}
MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


class NotRestorableError(UsageError):
    """The message names the member and key."""


def is_restorable(value: object, memory_limit: int = 0) -> tuple[bool, int]:
    """Return whether a `Checkpoint` can save `value`, and the size of its data in bytes.

    Args:
        value: Any object.
        memory_limit: Answer False for a value of more bytes than this. 0 is no limit.

    Example:
        >>> import numpy as np
        >>> samerun.is_restorable(np.zeros(100, "float32"))
        (True, 400)
        >>> samerun.is_restorable(np.zeros(100, "float32"), memory_limit=256)
        (False, 400)
        >>> samerun.is_restorable(lambda x: x)
        (False, 0)
    """
    encoder = Encoder()
    try:
        encoder.encode(value, "value")
    except NotRestorableError:
        return False, encoder.size
    return not memory_limit or encoder.size <= memory_limit, encoder.size


def has_state_dict(value: object) -> bool:
    """Whether `value` saves and loads its own state."""
    return all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def module_state(module: Any) -> dict[str, Any]:
    """Return a torch module's state dict, keyed as if it had no wrappers."""
    from samerun.adapters.torch.state import plain_keys

    state = module.state_dict()
    return dict(zip(plain_keys(module, list(state)), state.values(), strict=True))


class Encoder:
    """Collects state. Tensors are not read yet: `tensors` holds a function that reads each."""

    def __init__(self) -> None:
        self.tensors: list[Callable[[], Array]] = []
        self.shards: dict[int, Shard] = {}
        self.size = 0
        self.left_out: list[str] = []
        self._open: list[int] = []
        self._in_state_dict = False

    def encode(self, value: Any, path: str) -> State:
        """Return the state of `value`, or raise `NotRestorableError`."""
        kind = type(value)
        plain: State = value
        self.size += (
            len(value) if kind in (str, bytes, bytearray) else 8 * (kind in (bool, int, float))
        )
        if value is None or kind is bool or (kind is str and storable(value) == value):
            return plain
        if kind is int:
            return value if value.bit_length() < 64 else Tagged("int", note=hex(value))
        if kind is float:
            return value if math.isfinite(value) else Tagged("float", note=str(value))
        if id(value) in self._open and is_traceable(kind):  # a child's link to its parent
            return Tagged("live")
        if id(value) in self._open or len(self._open) >= nests.MAX_DEPTH:
            raise NotRestorableError(f"{path[:80]} contains itself, or is nested too deeply")
        self._open.append(id(value))
        try:
            return self._tagged(value, kind, path)
        finally:
            self._open.pop()

    def _parts(self, items: Iterable[tuple[Any, Any]], path: str) -> list[tuple[State, State]]:
        return [(self.encode(key, path), self.encode(item, f"{path}.{key}")) for key, item in items]

    def _tagged(self, value: Any, kind: type, path: str) -> Tagged:
        if (text := plain_values.to_text(value)) is not None:
            return Tagged(text[0], note=text[1])
        if (composite := composite_arrays.take_apart(value)) is not None:
            return Tagged("composite", [("", self.encode(composite[1], path))], composite[0])
        if isinstance(value, enum.Enum):
            return Tagged("enum", note=value.name)
        if isinstance(value, PurePath):
            return Tagged("path", [("", self.encode(str(value), path))])
        if objects.is_tensor(kind) or "numpy.generic" in ancestry(kind):
            return self._tensor(value, path)
        if objects.is_frame(kind):
            from samerun.adapters.pandas import take_apart

            return Tagged("frame", [("", self.encode(take_apart(value), path))])
        if randomness.is_generator(value):
            return Tagged("generator", [("", self.encode(randomness.get_state(value), path))])
        if (held := variables.held_variables(value)) is not None:
            parts: list[tuple[State, State]] = [
                (f"{n}.{v.name}", self._tensor(v, path)) for n, v in enumerate(held)
            ]
            optimizer = getattr(value, "optimizer", None)
            extra = (
                self._parts([("optimizer", optimizer)], path)
                if variables.held_variables(optimizer)
                else []
            )
            metrics = len(getattr(value, "metrics_variables", ()))
            return Tagged("variables", [*parts, *extra], len(held) - metrics)
        if has_state_dict(value) or is_traceable(kind):
            return self._object(value, path)
        base: Any
        if base := next((base for base in plain_values.BASES if isinstance(value, base)), None):
            (plain,) = base.__getnewargs__(value)
            own = self._parts(stored_attributes(value).items(), path)
            return Tagged("subclass", [("", self.encode(plain, path)), *own], kind.__name__)
        if isinstance(value, Mapping):
            name = next(
                (name for name, base in MAPPINGS.items() if isinstance(value, base)), "dict"
            )
            return Tagged(name, self._parts(value.items(), path))
        for name, base in SEQUENCES.items():
            if isinstance(value, base):
                items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
                parts = [(None, self.encode(item, f"{path}.{n}")) for n, item in enumerate(items)]
                return Tagged(name, parts, getattr(value, "maxlen", None))
        code = isinstance(value, types.FunctionType | types.MethodType | type | partial)
        if self._in_state_dict and (code or objects.inline(value) is not None):
            return Tagged("live")  # part of how its owner was built, which the fresh one has too
        raise NotRestorableError(
            f"{path} is a {kind.__name__}, which a checkpoint cannot keep. Make "
            "its class traceable, or give it a state_dict"
        )

    def _tensor(self, tensor: Any, path: str) -> Tagged:
        scalar = not objects.is_tensor(type(tensor))
        tensor, shard = own_part(tensor)
        try:
            if isinstance(tensor, nests.Gap):
                raise TypeError(tensor.reason)
            if getattr(getattr(tensor, "dtype", None), "names", None):
                raise TypeError("it is one record of a structured array")
            origin = ["scalar"] if scalar else variables.origin(tensor)
            name = objects.dtype_name(tensor)
            item = dtypes.by_name(
                dtypes.name_of(tensor.dtype)
                if origin[0] in ("numpy", "scalar") and hasattr(tensor.dtype, "hasobject")
                else name
            )
            self.size += math.prod(tensor.shape) * item.itemsize
        except (TypeError, ValueError, RuntimeError) as error:
            raise NotRestorableError(f"{path} cannot be kept: {error}") from error
        if shard is not None:
            self.shards[len(self.tensors)] = shard
        self.tensors.append(partial(nests.to_array, tensor))
        return Tagged("tensor", note=[len(self.tensors) - 1, *origin])

    def _object(self, value: Any, path: str) -> Tagged:
        parts: list[tuple[State, State]] = []
        torch_module = objects.is_torch_module(type(value))
        if has_state_dict(value):
            before, self._in_state_dict = self._in_state_dict, True
            try:
                parts.append(
                    (
                        "",
                        self.encode(
                            module_state(value) if torch_module else value.state_dict(), path
                        ),
                    )
                )
            finally:
                self._in_state_dict = before
        if torch_module:
            from samerun.adapters.torch.modules import unwrap

            value = unwrap(value)
        whitelist, blacklist = attribute_lists(type(value))
        attributes = stored_attributes(value) if is_traceable(type(value)) else {}
        if torch_module:
            from samerun.adapters.torch.compat import MODULE_BOOKKEEPING as BOOKKEEPING

            blacklist |= BOOKKEEPING
        for name, item in attributes.items():
            unlisted = whitelist or (parts and parts[0][0] == "" and not torch_module)
            if name not in blacklist and (name in whitelist or not unlisted):
                parts += self._attribute(name, item, f"{path}.{name}", required=name in whitelist)
        return Tagged("module" if torch_module else "object", parts, type(value).__name__)

    def _attribute(
        self, name: str, item: Any, path: str, *, required: bool
    ) -> list[tuple[State, State]]:
        size, count = self.size, len(self.tensors)
        try:
            state = self.encode(item, path)
            if required or self.size - size <= ATTRIBUTE_BYTES:
                return [(name, state)]
            self.left_out.append(path)
        except NotRestorableError:
            if required:
                raise
        self.size = size
        for number in range(count, len(self.tensors)):
            self.shards.pop(number, None)
        del self.tensors[count:]
        return []
