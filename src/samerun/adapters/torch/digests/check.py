"""Holding the kernels against the host, before a dtype's first digest on a device is trusted."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samerun.adapters.torch.arrays import numpy_dtype
from samerun.adapters.torch.digests.batches import Batches
from samerun.adapters.torch.digests.layout import RESULT_BYTES, numbers_of, read_result
from samerun.core.digest import Summary, mix, summarise
from samerun.core.dtypes import Array, as_bytes, family, name_of
from samerun.core.hashing import content_hash
from samerun.core.rows import sketch_rows

_WIDTH = 72
_ROUNDINGS = 8
"""How far two sketches of one tensor may be apart. A comparison allows them as much."""


def check(batches: Batches, device: torch.device, dtype: torch.dtype) -> None:
    """Digest a few tensors on the device, wait, and raise if the host finds anything else."""
    batches.prepare(numpy_dtype(dtype))
    arrays, results = list(_examples(numpy_dtype(dtype))), list[Any]()
    width = _WIDTH if family(name_of(numpy_dtype(dtype))) == "float" else 0
    batches.flush()  # so that a kernel which fails takes none of the program's tensors with it
    try:
        for array in arrays:
            tensor = torch.from_numpy(as_bytes(array)).to(device).view(dtype).view(array.shape)
            batches.digest(tensor, width, results.append)
    finally:
        batches.land(wait=True)
    for array, result in zip(arrays, results, strict=True):
        got = read_result(result, name_of(array.dtype), len(array) if width else 0)
        if (field := disagreement(got, array, rows=bool(width))) is not None:
            raise ArithmeticError(f"the {field} of a {array.dtype} tensor differs from the host's")


def disagreement(got: Summary, array: Array, *, rows: bool) -> str | None:
    """Name the first part of a device's summary that is not what the host finds for `array`."""
    digest, sketch, _ = summarise(array, content_hash(array))
    for field in ("hash", "low", "high", "nonfinite_kinds", "nonfinite_sum"):
        if getattr(got.digest, field) != getattr(digest, field):
            return field
    limit = _ROUNDINGS * float(np.finfo(sketch.dtype).eps)
    if not math.isclose(got.digest.norm, digest.norm, rel_tol=limit, abs_tol=1e-323):
        return "norm"
    if not np.linalg.norm(got.sketch - sketch) <= limit * np.linalg.norm(sketch):
        return "sketch"
    table = sketch_rows(array, digest.peak) if rows else None
    if table is None or got.rows is None:
        return None if table is got.rows else "row sketch"
    # Every row counts as 1 in it, and the sums of a bucket grow as a square root.
    change = got.rows.astype(np.float64) - table
    allowed = _ROUNDINGS * float(np.finfo(np.float32).eps)
    close = np.linalg.norm(change[:-2]) <= allowed * max(
        float(np.linalg.norm(table[:-2])), math.sqrt(len(table))
    )
    return None if close and abs(change[-2:].sum()) <= allowed else "row sketch"


def _examples(dtype: np.dtype[Any]) -> Iterator[Array]:
    """Yield a tensor for each kernel. The small one has random bits, so it holds NaNs and extreme
    values; the other has ordinary values and two spans."""
    count = _WIDTH * (2 * RESULT_BYTES // _WIDTH)
    bits = mix(np.arange(count * 2, dtype=np.uint64)).view(np.uint8)[: count * dtype.itemsize]
    yield (bits & 1 if dtype.kind == "b" else bits).view(dtype).reshape(-1, _WIDTH)
    count = _WIDTH * (numbers_of(dtype).span // _WIDTH + 2)
    ordinary = (mix(np.arange(count, dtype=np.uint64)) >> np.uint64(58)).astype(np.float32) / 7
    yield ordinary.astype(dtype).reshape(-1, _WIDTH)
