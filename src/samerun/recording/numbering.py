"""Positions and call numbers within one step."""

from __future__ import annotations

import itertools
from array import array
from bisect import bisect_left, insort
from collections import defaultdict

import xxhash

Key = tuple[str, str | None, str]

_NAMES_HELD = 20_000


class Numbering:
    """Gives each entry a place in the execution order, and a call that no other of its name has."""

    def __init__(self) -> None:
        self._positions = itertools.count()
        self.taken = 0
        """How many positions have been given out."""
        self._calls: dict[Key, tuple[int, set[int] | None]] = {}
        self._once: defaultdict[int, array[int]] = defaultdict(lambda: array("Q"))
        """Sorted buckets with the hashes of names that were used once. A step with a million
        names would otherwise take 250 MB."""
        self._pack_at = _NAMES_HELD

    def next_position(self) -> int:
        """Return the next place in the execution order."""
        self.taken = (position := next(self._positions)) + 1
        return position

    def free_call(self, key: Key, call: int) -> int:
        """Return `call` or, if that is taken, the number after the highest so far."""
        following, skipped = self._calls.get(key) or (self._was_packed(key), None)
        if call < following and not (skipped and call in skipped):
            call = following
        if call > following:  # gradients arrive last call first
            skipped = skipped or set()
            skipped.update(range(following, call))
        elif skipped:
            skipped.discard(call)
        self._calls[key] = (max(following, call + 1), skipped)
        if len(self._calls) > self._pack_at:
            self._pack()
        return call

    def _pack(self) -> None:
        for key in [key for key, (following, _) in self._calls.items() if following == 1]:
            del self._calls[key]
            insort(self._once[(hash := _hash(key)) >> 54], hash)
        self._pack_at = 2 * len(self._calls) + _NAMES_HELD

    def _was_packed(self, key: Key) -> int:
        if not self._once:
            return 0
        bucket = self._once[(hash := _hash(key)) >> 54]
        return int((at := bisect_left(bucket, hash)) < len(bucket) and bucket[at] == hash)


def _hash(key: Key) -> int:
    return xxhash.xxh3_64_intdigest(ascii(key).encode())
