"""Reused memory for copies in flight. Fresh pages would cost more than the copy itself."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samerun.core.dtypes import Array


class Ring:
    """One thread takes pieces of `memory`, and another gives them back in the same order."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        self._taken: deque[int] = deque()
        self._end = 0

    def take(self, size: int) -> Array | None:
        """Return `size` free bytes, or None if there is no room now."""
        try:
            oldest = self._taken[0]
        except IndexError:
            self._end, oldest = 0, -1
        if self._end > oldest and self._end + size <= self._memory.size:
            start = self._end
        elif self._end > oldest and size < oldest:
            start = 0
        elif self._end + size < oldest - 64:
            start = self._end
        else:
            return None
        self._taken.append(start)
        self._end = start + size + -size % 64
        return self._memory[start : start + size]

    def give_back(self) -> None:
        """Free the oldest piece."""
        self._taken.popleft()
