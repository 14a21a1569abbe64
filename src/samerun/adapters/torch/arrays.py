"""Reading torch tensors as NumPy arrays, bit for bit."""

import re
import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from samerun.adapters.nests import is_distributed
from samerun.adapters.registry import loaded_type
from samerun.adapters.torch import compat, shards
from samerun.adapters.torch.compat import unnoticed
from samerun.core.entry import Shard
from samerun.core.precision import coarser
from samerun.core.protocols import ArrayAdapter

DENSE_BYTES = 256 * 2**20
"""A sparse tensor that would be larger than this when dense is kept as indices and values."""
DEVICES = {"cuda"}
"""The kinds of device whose tensors are copied to the host in the background."""
_BOUNDARY = "samerun_boundary"
_GRAPH_NODES = 100_000
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return `bfloat16` for `torch.bfloat16`."""
    return str(dtype).removeprefix("torch.")


def tensor_parts(tensor: torch.Tensor, /) -> list[tuple[Any, Any]] | None:
    """Split a tensor that no single array can hold; return None for any other."""
    with compat.without_subclasses():
        if tensor.is_nested:
            with unnoticed():
                return list(enumerate(tensor.detach().unbind()))
        if tensor.layout in _SPARSE and tensor.numel() * tensor.element_size() > DENSE_BYTES:
            with unnoticed():
                sparse = tensor.detach().to_sparse().coalesce()
                shape = np.array(sparse.shape)
                return [
                    ("indices", sparse.indices()),
                    ("values", sparse.values()),
                    ("shape", shape),
                ]
    return None


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether this thread is capturing a CUDA graph on the tensor's device."""
    if not tensor.is_cuda:
        return False
    with torch.cuda.device_of(tensor):
        return bool(torch.cuda.is_current_stream_capturing())


def to_numpy(tensor: torch.Tensor, /) -> NDArray[Any]:
    """Return the tensor's values on the host. The result may share the tensor's memory."""
    with unnoticed():
        if is_distributed(tensor):
            tensor = compat.local_tensor(tensor)
        if type(tensor).__name__ == "AsyncCollectiveTensor":  # the program's own collective
            tensor = cast(Any, tensor).trigger_wait()
        if is_captured(tensor):
            raise TypeError("a tensor has no values while a CUDA graph is being captured")
        if tensor.is_meta:
            raise TypeError("a tensor on the meta device has no values")
        tensor = tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        shape = tensor.shape
        if 0 in tensor.stride():  # a copy of an expanded view would hold every repeat
            tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        tensor = tensor.resolve_conj().resolve_neg().cpu()
        dtype = numpy_dtype(tensor.dtype)
        if dtype.itemsize in WORDS:
            tensor = tensor.view(WORDS[dtype.itemsize])
        # Not Tensor.numpy(), which would forbid the user ever to resize this storage again.
        array = np.from_dlpack(tensor).view(dtype)
        return array if array.shape == shape else np.broadcast_to(array, shape)


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the NumPy dtype with the same bits."""
    name = dtype_name(dtype)
    if name.startswith(("bfloat", "float8", "complex32")):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return np.dtype(name)
    if name in np.sctypeDict:
        return np.dtype(name)
    return np.dtype(f"u{dtype.itemsize}")  # packed and sub-byte types: their bits


def graph_precision(tensor: torch.Tensor, /) -> str | None:
    """Return the coarsest dtype in the autograd graph behind `tensor`; None without a graph."""
    start: Any = tensor.grad_fn
    if start is None:
        return None
    found, seen, pending = None, {start}, [start]
    while pending and len(seen) < _GRAPH_NODES:
        node = pending.pop()
        if "samerun_precision" in node.metadata:
            found = coarser(found, node.metadata["samerun_precision"])
            continue
        for output in compat.node_outputs(node):
            found = coarser(found, dtype_name(output.dtype))
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        pending += fresh
    start.metadata["samerun_precision"] = found
    return found


class Operations(NamedTuple):
    """What autograd shows of the code that made a tensor."""

    precision: str | None
    meets_model: bool
    kinked: bool


@cache
def _has_kink(node: str) -> bool:
    """Whether a node's gradient jumps as its input passes a threshold, or hides such a node."""
    kinks = "relu|selu|threshold|hard|clamp|abs|(?<!soft)max|min|where|l1|topk|sort|copyslices"
    return re.search(f"{kinks}|compiled", node.lower()) is not None


def since_boundary(tensor: torch.Tensor, *, mark: bool) -> Operations:
    """Follow a tensor's graph back to the module boundaries that fed it.

    With `mark`, the tensor becomes a boundary itself.
    """
    start: Any = tensor.grad_fn
    if start is None:
        return Operations(None, isinstance(tensor, torch.nn.Parameter), False)
    found, met, kinked, seen, pending = None, False, False, {start}, [start]
    while pending and len(seen) < _GRAPH_NODES:
        node = pending.pop()
        for output in compat.node_outputs(node):
            found = coarser(found, dtype_name(output.dtype))
        if _BOUNDARY in node.metadata or isinstance(
            getattr(node, "variable", 0), torch.nn.Parameter
        ):
            met = True
            continue
        kinked = kinked or _has_kink(type(node).__name__)
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        pending += fresh
    if mark:
        start.metadata[_BOUNDARY] = True
    return Operations(found, met or bool(pending), kinked)


def from_numpy(array: NDArray[Any], device: str) -> torch.Tensor:
    """Return a tensor that shares the array's memory or, where that device exists, is on it."""
    dtype = getattr(torch, array.dtype.name)
    words = array.view(f"i{array.itemsize}") if array.itemsize <= 8 else array
    with warnings.catch_warnings(action="ignore"):  # that a mapped file is read-only
        tensor = torch.from_numpy(words).view(dtype)
    place = torch.device(device)
    present = place.type != "cuda" or (place.index or 0) < torch.cuda.device_count()
    return tensor.to(place) if present else tensor


def can_transfer(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a plain one on an accelerator."""
    with compat.without_subclasses():
        return (
            tensor.device.type in DEVICES
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not (tensor.is_quantized or compat.is_transformed(tensor))
            and tensor.numel() > 0
            and not is_captured(tensor)
        )


def outline(tensor: torch.Tensor) -> NDArray[Any]:
    """Return an array of the tensor's dtype and shape that holds no data."""
    with compat.without_subclasses():
        return _outline(tensor.dtype, tensor.shape)


@lru_cache(maxsize=1024)
def _outline(dtype: torch.dtype, shape: torch.Size) -> NDArray[Any]:
    return np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)


class TorchTensors(ArrayAdapter):
    library, is_tensor = "torch", True
    parts = staticmethod(tensor_parts)
    to_numpy = staticmethod(to_numpy)
    from_numpy = staticmethod(from_numpy)
    lowest_precision = staticmethod(graph_precision)

    def recognises(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def device(self, value: Any) -> str:
        return str(value.device)

    def local_part(self, value: Any) -> tuple[Any, Shard | None]:
        if not is_distributed(value):
            return value, None
        with unnoticed():
            return shards.local_part(value)

    def is_independent(self, value: Any) -> bool:
        return bool(value.requires_grad) and not since_boundary(value, mark=False).meets_model

    def device_outline(self, value: Any) -> NDArray[Any] | None:
        return outline(value) if can_transfer(value) else None


class Distributions(ArrayAdapter):
    is_array = False

    def recognises(self, cls: type) -> bool:
        return issubclass(cls, loaded_type("torch.distributions", "Distribution"))

    def parts(self, value: Any) -> list[tuple[Any, Any]] | None:
        # Only what it holds already: reading a lazy property would compute and cache it.
        kinds = torch.Tensor, torch.distributions.Distribution
        return [
            (k, v) for k, v in vars(value).items() if isinstance(v, kinds) and k[0] != "_"
        ] or None

    def labels(self, value: Any) -> list[tuple[str, Any]]:
        # A Normal and a Laplace hold the same tensors, and so do two transforms of one.
        parts = [value, *vars(value).get("transforms", ())]
        return [("__class__", " ".join(type(part).__name__ for part in parts))]


ADAPTERS = [TorchTensors(), Distributions()]
