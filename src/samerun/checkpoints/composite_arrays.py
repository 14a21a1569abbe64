"""Arrays that no one block of numbers holds: sparse tensors, and NumPy's masked, structured and
object arrays. Each is saved as a dict of plain arrays and values."""

from typing import Any

import numpy as np

from samerun.adapters.nests import is_torch_tensor
from samerun.adapters.registry import ancestry


def is_sparse(value: Any) -> bool:
    """Whether `value` is a torch tensor in any of the sparse layouts."""
    return is_torch_tensor(value) and "sparse" in str(value.layout)


def take_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the kind of a composite array and its parts, or None for any other value."""
    if is_sparse(value):
        from samerun.adapters.torch.state import sparse_parts

        return "sparse", sparse_parts(value)
    if not isinstance(value, np.ndarray):
        return None
    if "numpy.MaskedArray" in ancestry(type(value)):
        mask, fill = np.ma.getmaskarray(value), np.asarray(np.ma.array(value).fill_value)
        return "masked", {"data": np.asarray(value), "mask": mask, "fill": fill}
    if value.dtype.names is not None:
        fields = {name: np.asarray(value[name]) for name in value.dtype.names}
        return "structured", {"shape": value.shape, "fields": fields}
    if value.dtype.kind in "OT":  # T is NumPy 2's text of any length
        parts = {"shape": value.shape, "items": list(value.flat), "dtype": value.dtype.kind}
        return "objects", parts
    return None


def put_together(kind: str, parts: dict[str, Any]) -> Any:
    """Undo `take_apart`."""
    if kind == "sparse":
        from samerun.adapters.torch.state import sparse_from_parts

        return sparse_from_parts(parts)
    if kind == "masked":
        return np.ma.array(parts["data"], mask=parts["mask"], fill_value=parts["fill"][()])
    shape = parts["shape"]
    if kind == "objects":
        array = np.fromiter(parts["items"], object).reshape(shape)
        return array.astype("T") if parts["dtype"] == "T" else array
    fields = parts["fields"].items()
    if any(field.shape[: len(shape)] != shape for _, field in fields):
        raise ValueError("a field does not have its array's shape")
    array = np.empty(shape, [(name, f.dtype, f.shape[len(shape) :]) for name, f in fields])
    for name, field in fields:
        array[name] = field
    return array


def fits(live: Any, saved: Any) -> bool:
    """Whether `overwrite` can make `live` equal to `saved`."""
    if is_torch_tensor(saved):
        return is_torch_tensor(live) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if not isinstance(live, np.ndarray) or np.ma.isMA(live) != np.ma.isMA(saved):
        return False
    alike = live.shape == saved.shape and np.can_cast(saved.dtype, live.dtype, "equiv")
    return bool(alike and live.flags.writeable)


def overwrite(live: Any, saved: Any) -> None:
    """Give `live` the contents of `saved`, in place."""
    if is_torch_tensor(live):
        from samerun.adapters.torch.state import overwrite_sparse

        overwrite_sparse(live, saved)
    elif np.ma.isMA(live):
        hard = live.hardmask
        live.soften_mask()
        live.data[...], live.mask, live.fill_value = saved.data, saved.mask, saved.fill_value
        if hard:
            live.harden_mask()
    else:
        live[...] = saved
