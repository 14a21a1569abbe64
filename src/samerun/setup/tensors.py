"""Describing tensors and data frames by their hash."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import xxhash

from samerun.adapters import nests, objects
from samerun.adapters.registry import adapter_of
from samerun.setup.graph import Node, ValueReader
from samerun.setup.introspection import qualified

SHOWN_ELEMENTS = 10
MAX_HASHED_ELEMENTS = 2**30
_PIECE = 2**20


def read_tensor(reader: ValueReader, tensor: Any) -> Node:
    """Describe a tensor. It is hashed in pieces, so a large one is never copied."""
    node = reader.node(tensor, type(tensor).__name__, qualified(type(tensor)), "tensor")
    shape = [int(length) for length in tensor.shape]
    size = math.prod(shape)
    node.arguments = {"shape": shape, "dtype": objects.dtype_name(tensor)}
    if nests.is_distributed(tensor):  # indexing it would start a collective
        tensor = adapter_of(tensor).local_part(tensor)[0]
        size = math.prod(shape := list(tensor.shape))
        node.arguments["local_shape"] = shape
    try:
        if node.arguments["dtype"] == "object":
            node.arguments["values"] = reader.read(tensor.reshape(-1).tolist())
            return node
        digest, hashed = xxhash.xxh3_64(), 0
        for piece in _pieces(tensor, shape):
            array = piece if getattr(piece.dtype, "names", None) else nests.to_array(piece)
            digest.update(array.tobytes())
            hashed += array.size
            if hashed >= MAX_HASHED_ELEMENTS and hashed < size:
                node.approximate = True
                break
        node.arguments["hash"] = digest.hexdigest()
        if size <= SHOWN_ELEMENTS:
            node.arguments["values"] = reader.read(nests.to_array(tensor).tolist())
    except Exception as error:
        node.arguments["hash"] = f"<unread: {type(error).__name__}>"
    return node


def _pieces(tensor: Any, shape: list[int]) -> Iterator[Any]:
    if math.prod(shape) <= _PIECE:
        yield tensor
    elif (row := math.prod(shape[1:])) > _PIECE:
        for index in range(shape[0]):
            yield from _pieces(tensor[index], shape[1:])
    else:
        for start in range(0, shape[0], _PIECE // row):
            yield tensor[start : start + _PIECE // row]


def read_frame(reader: ValueReader, frame: Any) -> Node:
    """Describe a pandas DataFrame or Series."""
    node = reader.node(frame, type(frame).__name__, qualified(type(frame)), "data")
    node.arguments = reader.read_all(objects.frame_settings(frame).items())
    return node
