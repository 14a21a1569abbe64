"""Positions and call numbers within one step."""

import itertools


class Numbering:
    """Gives each entry a place in the execution order, and a call that no other of its name has."""

    def __init__(self) -> None:
        self._positions = itertools.count()
        self._calls: dict[tuple[str, str | None, str], tuple[int, set[int] | None]] = {}

    def next_position(self) -> int:
        """Return the next place in the execution order."""
        return next(self._positions)

    def free_call(self, key: tuple[str, str | None, str], call: int) -> int:
        """Return `call` or, if that is taken, the number after the highest so far."""
        following, skipped = self._calls.get(key, (0, None))
        if call < following and not (skipped and call in skipped):
            call = following
        if call > following:  # gradients arrive last call first
            skipped = skipped or set()
            skipped.update(range(following, call))
        elif skipped:
            skipped.discard(call)
        self._calls[key] = (max(following, call + 1), skipped)
        return call
