"""NumPy's arrays."""

from typing import Any

import numpy as np

from samerun.adapters.registry import loaded_type
from samerun.core.protocols import ArrayAdapter


class NumpyArrays(ArrayAdapter):
    """Masked, structured and object arrays are split into plain ones."""

    is_tensor = True

    def recognises(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray)

    def parts(self, value: Any) -> list[tuple[Any, Any]] | None:
        if isinstance(value, loaded_type("numpy.ma", "MaskedArray")):
            return [("data", value.filled()), ("mask", np.ma.getmaskarray(value))]
        if value.dtype.names:
            return [(field, value[field]) for field in value.dtype.names]
        if value.dtype.hasobject:
            return list(enumerate(value.tolist() if value.ndim else [value.item()]))
        return None


ADAPTERS = [NumpyArrays()]
