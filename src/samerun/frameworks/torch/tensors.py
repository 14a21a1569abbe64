"""Reading torch tensors as NumPy arrays, bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes

from samerun.frameworks.precision import coarser
from samerun.frameworks.values import is_distributed

DENSE_BYTES = 256 * 2**20
"""A sparse tensor that would be larger than this when dense is kept as indices and values."""
_GRAPH_NODES = 100_000
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return `bfloat16` for `torch.bfloat16`."""
    return str(dtype).removeprefix("torch.")


@contextmanager
def unnoticed() -> Iterator[None]:
    """Hide samerun's own tensor operations from the user's function and dispatch modes."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch._C.DisableTorchFunction(), modes:
        yield


def tensor_parts(tensor: torch.Tensor) -> list[tuple[Any, Any]] | None:
    """Split a tensor that no single array can hold; return None for any other."""
    with torch._C.DisableTorchFunction():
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


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Return the tensor's values on the host. The result may share the tensor's memory."""
    with unnoticed():
        if is_distributed(tensor):
            tensor = cast(Any, tensor)._local_tensor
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
        tensor = tensor.resolve_conj().resolve_neg().cpu()
        dtype = numpy_dtype(tensor.dtype)
        if dtype.itemsize in _WORDS:
            tensor = tensor.view(_WORDS[dtype.itemsize])
        # Not Tensor.numpy(), which would forbid the user ever to resize this storage again.
        return np.from_dlpack(tensor).view(dtype)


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


def graph_precision(tensor: torch.Tensor) -> str | None:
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
        for output in node._input_metadata:
            found = coarser(found, dtype_name(output.dtype))
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        pending += fresh
    start.metadata["samerun_precision"] = found
    return found
