"""The weights of an ONNX graph, each under the module that reads it."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from samerun.core.dtypes import Array
from samerun.core.precision import mantissa_bits
from samerun.watchers._shared import is_within, join
from samerun.watchers.onnxruntime.graph import Graph, Node

onnx: Any = import_module("onnx")
_QUANTISED, _SCALE, _ZERO_POINT = "_quantized", "_scale", "_zero_point"
"""What ONNX Runtime's quantiser adds to a weight's name."""


class Weight(NamedTuple):
    """A weight. A quantised one holds the numbers that it stands for, and says how it is stored."""

    name: str
    module: str
    array: Array
    stored_as: str | None = None


def weights_by_module(graph: Graph, proto: Any, folder: str) -> dict[str, list[Weight]]:
    """Return the weights that each module's own operations read. External data is in `folder`."""
    stored = _Stored(graph, proto, folder)
    found: dict[str, list[Weight]] = {}
    names: set[str] = set()
    seen: set[tuple[str, str]] = set()
    for call in graph.root.walk():
        for node in call.nodes:
            for name, array, stored_as in stored.read_by(node):
                if (call.path, name) in seen:
                    continue
                seen.add((call.path, name))
                # An exporter keeps a parameter's name, unless it has transposed or folded it.
                kept = is_within(name, call.path) and "::" not in name and "/" not in name
                floats = mantissa_bits(array.dtype.name) is not None
                if array.ndim < 2 and not (floats and (array.size > 1 or (kept and call.path))):
                    continue  # shapes, axes and single numbers are settings of their operation
                name = name if kept else join(call.path, "weight" if array.ndim > 1 else "bias")
                free = (f"{name}_{number}" if number else name for number in range(len(names) + 1))
                names.add(name := next(other for other in free if other not in names))
                module = name.rpartition(".")[0] if kept and name != call.path else call.path
                found.setdefault(call.path, []).append(Weight(name, module, array, stored_as))
    return found


class _Stored:
    def __init__(self, graph: Graph, proto: Any, folder: str) -> None:
        self._makers, self._folder = graph.constants, folder
        self._tensors = {tensor.name: tensor for tensor in proto.initializer}
        self._arrays: dict[str, Array] = {}

    def read_by(self, node: Node) -> Iterator[tuple[str, Array, str | None]]:
        """Yield the stored tensors that a node reads, directly or through constant operations."""
        pending, seen = [(name, name, node.proto) for name in node.constants[::-1]], set()
        while pending:
            name, label, reader = pending.pop()
            maker = self._makers[name]
            if name in seen or self._describes_another(name):
                continue
            seen.add(name)
            if maker is None or maker.op_type == "Constant":
                if (array := self._array(name)) is not None:
                    yield self._dequantised(name, label, array, reader)
            elif maker.op_type == "Identity":  # an exporter stores equal parameters once
                pending.append((maker.input[0], label, reader))
            else:
                pending += [(other, other, maker) for other in maker.input[::-1] if other]

    def _array(self, name: str) -> Array | None:
        if name not in self._arrays:
            tensor, maker = self._tensors.get(name), self._makers[name]
            if maker is not None:
                tensor = next((item.t for item in maker.attribute if item.name == "value"), None)
            if tensor is None or tensor.data_type == onnx.TensorProto.STRING:
                return None
            copy = onnx.TensorProto()  # reading external data would change the graph's own
            copy.CopyFrom(tensor)
            self._arrays[name] = onnx.numpy_helper.to_array(copy, self._folder)
        return self._arrays[name]

    def _describes_another(self, name: str) -> bool:
        stems = (name.removesuffix(end) for end in (_SCALE, _ZERO_POINT) if name.endswith(end))
        return any(self._scale_of(stem + _QUANTISED) for stem in stems)

    def _scale_of(self, name: str) -> str | None:
        scale = name.removesuffix(_QUANTISED) + _SCALE
        there = name.endswith(_QUANTISED) and name in self._tensors and scale in self._tensors
        return scale if there else None

    def _dequantised(
        self, name: str, label: str, array: Array, reader: Any
    ) -> tuple[str, Array, str | None]:
        if (scale_name := self._scale_of(name)) is None:
            return label, array, None
        stem = name.removesuffix(_QUANTISED)
        scale = self._array(scale_name)
        zero = self._array(stem + _ZERO_POINT) if stem + _ZERO_POINT in self._tensors else None
        assert scale is not None
        default = (
            1 if reader.op_type == "DequantizeLinear" else 0 if "Conv" in reader.op_type else -1
        )
        axis = next((item.i for item in reader.attribute if item.name == "axis"), default)
        shape = [1] * array.ndim
        if scale.size > 1:
            shape[axis] = -1
        offset = 0 if zero is None else zero.astype(np.float32).reshape(shape)
        values = (array.astype(np.float32) - offset) * scale.reshape(shape)
        return stem, values.astype(scale.dtype), array.dtype.name
