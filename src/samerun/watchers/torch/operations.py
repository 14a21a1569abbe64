"""The listener that records each operation inside the chosen modules, forward and backward.

A dispatch mode sees the operators below autograd, so the graph stays as it is. A function mode
would switch off fused fast paths. Autograd numbers its nodes as it makes them, which leads each
backward operation to its forward one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import dtype_name, is_captured, to_numpy
from samerun.adapters.torch.modules import join
from samerun.comparison.measure.masks import MASK_BELOW, MASK_OVER_REST
from samerun.core.digest import summarise
from samerun.core.dtypes import Array, family
from samerun.core.globs import Globs
from samerun.core.hashing import content_hash
from samerun.core.operation import SCRIPT, Operation, Value
from samerun.core.protocols import Sink
from samerun.watchers.torch.calls import Call, CallStream, Listener
from samerun.watchers.torch.fused import inner_values
from samerun.watchers.torch.patching import outside_graphs, replaced
from samerun.watchers.torch.stacks import Stacks

_UNINITIALISED = ("empty", "new_empty", "resize", "set")
_OVERWRITES = frozenset(
    {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}
)
"""Operators that do not read the tensor which they write into. It may hold anything before."""
_REMEMBERED = 4096


class _Mode(compat.DispatchMode):
    def __init__(self, listener: Operations) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass such as DTensor goes first, and calls plain ones
        return outside_graphs(self._listener.operate, func, args, kwargs or {})


compat.never_compile(_Mode.__torch_dispatch__)


class _Thread(threading.local):
    next_node = 0
    """The autograd nodes from this number on have not been given to an operation."""
    wrote_view: Operation | None = None


class Operations(Listener):
    """Hears operations until `undo` is closed."""

    def __init__(self, sink: Sink, stream: CallStream, chosen: Globs, undo: ExitStack) -> None:
        self._sink, self._stream, self._chosen = sink, stream, chosen
        self._mode, self._stacks, self._thread = _Mode(self), Stacks(), _Thread()
        self._in_script, self._open = SCRIPT in chosen, True
        self._count = 0
        self._forward: dict[int, Operation] = {}
        """The operation behind each autograd node of this step."""
        self._values: dict[tuple[str, torch.dtype], Value] = {}
        self._made_at = WeakIdKeyDictionary()
        undo.callback(setattr, self, "_open", False)
        engine, construct = getattr(torch.autograd, compat.RUN_BACKWARD), nn.Module.__init__

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with self._listening() if self._forward else nullcontext():
                return engine(*args, **kwargs)

        @wraps(construct)
        def constructed(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            construct(module, *args, **kwargs)
            if not is_dynamo_compiling():
                outside_graphs(self._note_construction, module)

        self._backward_starts = run_backward.__code__
        undo.enter_context(replaced(torch.autograd, compat.RUN_BACKWARD, run_backward))
        undo.enter_context(replaced(nn.Module, "__init__", constructed))
        if self._in_script:
            self._thread.next_node = compat.next_node_number()
            undo.enter_context(self._mode)

    def _note_construction(self, module: nn.Module) -> None:
        if self._open:
            line, stack = self._stacks.read(sys._getframe(), None)
            of_torch = type(module).__module__.startswith("torch.")
            outside = tuple(each for each in stack if each.origin != "torch")
            near = outside[0] if outside else line
            self._made_at[module] = {"made_at": near if of_torch else None, "construction": outside}

    def end_step(self) -> None:
        """Start the next step."""
        self._count, self._forward = 0, {}

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        path, model = call.member.path, call.model.name
        names = path, f"{model}.{path}" if path else model
        inside = call.outer is not None and call.outer.notes.get(self)
        call.notes[self] = inside or any(name in self._chosen for name in names)
        if call.notes[self] and call.compiled:
            where = join(model, path)
            self._sink.not_covered(f"Operations inside the compiled {where} (--eager sees them).")

    def run(self, call: Call, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not call.notes.get(self) or call.compiled:
            return proceed(*args, **kwargs)
        with self._listening():
            return proceed(*args, **kwargs)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        wanted = self._open and self._sink.wants_operations()
        if not wanted or self._mode in compat.dispatch_modes():
            yield
            return
        self._thread.next_node = compat.next_node_number()
        with self._mode:
            yield

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and record it if it is chosen."""
        started = self._stream.quietly(self._before, func, args, kwargs) if self._open else None
        result = func(*args, **kwargs)
        if started is not None:
            self._stream.quietly(self._after, *started, result)
        return result

    def _before(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        thread = self._thread
        first, thread.next_node = thread.next_node, compat.next_node_number()
        nodes = range(first, thread.next_node)
        if thread.wrote_view is not None and nodes:  # its node is made once it has run
            self._forward[nodes[0]], nodes = thread.wrote_view, nodes[1:] or nodes
        thread.wrote_view = None
        schema = compat.operator_schema(func)
        if schema is None or (operation := self._locate()) is None:
            return None
        name = schema.name.partition("::")[2].strip("_")
        # Under a mode, torch itself detaches what a factory function has made.
        if name.startswith(_UNINITIALISED) or (name == "detach" and not args[0].requires_grad):
            return None
        given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
        writes = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        written = [tensor for key in writes for tensor in _tensors(given.get(key))]
        # Writing into a view changes its base, which is what later operations read.
        bases = [base for tensor in written if (base := compat.view_base(tensor)) is not None]
        unread = writes if name in _OVERWRITES else ["out"]
        read = [t for key, value in given.items() if key not in unread for t in _tensors(value)]
        operation = replace(
            operation, name=name, operands=self._digests([*read, *bases], operands=True),
            arguments=_constants(given),
        )  # fmt: skip
        return operation, nodes, given, written, bases

    def _after(
        self, operation: Operation, nodes: range, given: dict[str, Any],
        written: list[torch.Tensor], bases: list[torch.Tensor], result: Any,
    ) -> None:  # fmt: skip
        made = {id(tensor): tensor for tensor in (*_tensors(result), *written, *bases)}
        results = self._digests(list(made.values()))
        if not (results or operation.operands):
            return
        inner: list[Value] = []
        if operation.phase == "forward" and not written and results and results[0].size:
            with torch.no_grad():
                inner += (
                    v for t in inner_values(operation.name, given) for v in self._digests([t])
                )
        operation = replace(operation, number=self._count, results=results, inner=tuple(inner))
        self._count += 1
        if operation.phase == "forward":
            self._forward.update(dict.fromkeys(nodes[-64:], operation))
            followed = any(value.tracked for value in operation.operands)
            self._thread.wrote_view = operation if bases and followed else None
        self._sink.operation(operation)

    def _locate(self) -> Operation | None:
        """Return where the running operation belongs, or None if it is not to be recorded."""
        if not self._sink.wants_operations() or compat.is_tracing() or get_worker_info():
            return None
        call, frame = self._stream.current, sys._getframe()
        node = compat.running_node() if compat.in_backward() else None
        if node is not None and not (call and call.recomputed):
            if (forward := self._forward.get(compat.node_number(node))) is None:
                return None
            line, stack = self._stacks.read(frame, self._backward_starts)
            return replace(
                forward, phase="backward", node=type(node).__name__, forward=forward.number,
                forward_line=forward.line, line=line or forward.line, stack=stack or forward.stack,
            )  # fmt: skip
        if call is not None and (call.compiled or not call.builds_graph):
            return None
        # A method that the program calls directly, such as `training_step`, is part of its script.
        in_script = self._in_script and (call is None or call.method not in ("", "forward"))
        if not (in_script or (call is not None and call.notes.get(self))):
            return None
        line, stack = self._stacks.read(frame, None)
        if call is None:
            return Operation(name="", line=line, stack=stack) if line else None
        return Operation(
            name="", model=call.model.name, module=call.member.path, call=call.number, line=line,
            stack=stack, **self._made_at.get(call.module, {}),
        )  # fmt: skip

    def _digests(self, tensors: list[torch.Tensor], operands: bool = False) -> tuple[Value, ...]:
        return tuple(
            replace(self._digest(t), shape=tuple(t.shape), tracked=operands and t.requires_grad)
            for t in tensors
            if _is_readable(t)
        )

    def _digest(self, tensor: torch.Tensor) -> Value:
        """Most operands are an earlier result, and cost only a hash."""
        array = to_numpy(tensor.detach().contiguous())
        key = content_hash(array), tensor.dtype
        if key not in self._values:
            if len(self._values) >= _REMEMBERED:
                self._values.clear()
            self._values[key] = _summarised(array, key[0], dtype_name(tensor.dtype))
        return self._values[key]


def _summarised(array: Array, hash: str, dtype: str) -> Value:
    """A mask of huge numbers would drown the rest of a sketch, so it counts as -inf there."""
    digest, sketch, _ = summarise(array, hash)
    unmasked, total = None, 0.0
    if family(dtype) == "float" and digest.low <= min(
        MASK_BELOW, -MASK_OVER_REST * abs(digest.high)
    ):
        array = np.where(array <= MASK_BELOW, array.dtype.type(-np.inf), array)
        unmasked, sketch, _ = summarise(array, "")
    if (peak := (unmasked or digest).peak) and family(dtype) != "complex":
        with np.errstate(all="ignore"):
            finite = np.isfinite(array) if (unmasked or digest).nonfinite else True
            total = float(np.nan_to_num(array.sum(dtype=np.float64, where=finite))) / peak
    return Value(dtype, (), digest, sketch.tobytes(), total, unmasked=unmasked)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            yield item


def _is_readable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_captured(tensor)
    return plain and not special and not compat.is_zero_tensor(tensor)


def _constants(given: dict[str, Any]) -> str:
    """Return the arguments that decide values, and not only where or how they are stored."""
    kinds = bool | int | float | complex | str | torch.dtype
    return ", ".join(
        f"{name}={value!r}"
        for name, value in given.items()
        if name not in ("pin_memory", "non_blocking")
        and all(isinstance(v, kinds) for v in (value if isinstance(value, list) else [value]))
    )[:200]
