"""SciPy's sparse matrices, which are read as dense ones."""

from typing import Any

from samerun.adapters.registry import ancestry
from samerun.core.protocols import ArrayAdapter


class SparseMatrices(ArrayAdapter):
    def recognises(self, cls: type) -> bool:
        return not ancestry(cls).isdisjoint({"scipy.spmatrix", "scipy.sparray"})

    def to_numpy(self, value: Any) -> Any:
        return value.toarray()


ADAPTERS = [SparseMatrices()]
