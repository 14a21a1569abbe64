"""Deciding which tensors are kept in full."""

import math
from collections.abc import Callable
from pathlib import Path

from samerun.core.dtypes import Array
from samerun.storage.tensor_store import TensorStore


class Budget:
    """Stores tensors until `size` bytes are spent. Activations have first claim.

    Weights are seen before the activations that they produce, so within a step they are stored on
    trial, and taken back when an activation needs the room.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._activations = TensorStore(folder, "values")
        self._weights = TensorStore(folder, "weights")
        self._size = self._left = size
        self._overflowed = False
        self.largest: float = math.inf
        """No larger tensor can be stored any more. It never grows, so any thread may read it."""

    def locate(self, hash: str) -> str | None:
        """Return the file with this content, if it is stored."""
        return self._activations.locate(hash) or self._weights.locate(hash)

    def offer(self, hash: str, array: Array, *, weight: bool, limited: bool) -> None:
        """Store a tensor, unless it is there already, or is `limited` and does not fit."""
        if self.locate(hash):
            return
        if limited:
            if not weight and self._left < array.nbytes <= self._left + self._weights.fresh_bytes():
                while self._left < array.nbytes:
                    self._left += self._weights.drop_one()
            if array.nbytes > self._left:
                self._overflowed |= not weight
                if self._overflowed:
                    self.largest = self._left + self._weights.fresh_bytes()
                return
            self._left -= array.nbytes
        (self._weights if weight else self._activations).put(hash, array)

    def save(self) -> Callable[[str], str | None]:
        """Write what can be written in the middle of a step, and return how to locate that.
        Weights that take up much of the budget stay on trial."""
        self._activations.flush()
        if self._weights.fresh_bytes() > self._size / 100:
            return self._activations.locate
        self._weights.flush()
        return self.locate

    def flush(self) -> None:
        """Make what is stored final. Once an activation has not fitted, later steps get digests."""
        self._activations.flush()
        self._weights.flush()
        if self._overflowed:
            self._left = self.largest = 0
