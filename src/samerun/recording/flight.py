"""The flight recorder: digests throughout, and in full the call where a NaN is born.

Whether a NaN does harm is known only when its step ends. By then an optimizer has changed the
weights, so copies of the step's tensors wait in memory until then.
"""

from collections import OrderedDict
from operator import attrgetter

from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.symptoms.births import FORWARD, call_of, entries_of_call, habit_of, may_be_mask
from samerun.symptoms.nonfinite import Episode, NonFinite
from samerun.symptoms.steps import SortedStep

_MOST_CALLS = 3
"""Gradients can look harmful in one step and be dropped in the next. So many get the benefit."""


class FlightRecorder:
    """Holds the latest `size` bytes of a step's tensors."""

    def __init__(self, size: int) -> None:
        self._size, self._checks = size, NonFinite()
        self._held: OrderedDict[str, Array] = OrderedDict()
        self._bytes = 0
        self._may_drop: int | None = None
        """Once a step has a NaN, how many more bytes from before it may make room."""
        self._saved: list[Episode] = []

    @property
    def _is_done(self) -> bool:
        faults = [episode for episode in self._checks.episodes if episode.is_fault]
        return bool(faults) or len(self._saved) >= _MOST_CALLS

    def hold(self, entry: Entry, array: Array) -> None:
        """Copy the tensor of an entry that has its digest."""
        assert entry.digest is not None
        if self._is_done or array.nbytes > self._size:
            return
        odd = entry.digest.nonfinite and entry.kind in FORWARD and not may_be_mask(entry)
        if odd and self._may_drop is None and habit_of(entry) not in self._checks.habits:
            self._may_drop = self._bytes - self._size // 2
        if entry.digest.hash in self._held:
            self._held.move_to_end(entry.digest.hash)
            return
        while self._bytes + array.nbytes > self._size:
            oldest = next(iter(self._held.values())).nbytes
            if self._may_drop is not None:
                if oldest > self._may_drop:
                    return
                self._may_drop -= oldest
            self._held.popitem(last=False)
            self._bytes -= oldest
        self._held[entry.digest.hash] = array.copy()
        self._bytes += array.nbytes

    def end_part(self, step: int, entries: list[Entry]) -> list[tuple[int, str, Array]]:
        """Take a step's entries, or the next part of them. Return the index, hash and tensor of
        each one that is to be stored."""
        held, self._held, self._bytes, self._may_drop = self._held, OrderedDict(), 0, None
        if self._is_done:
            return []
        self._checks.read(sorted_step := SortedStep(0, step, sorted(entries, key=_POSITION)))
        episode = self._checks.suspect()
        if episode is None or episode.first != step or any(episode is e for e in self._saved):
            return []
        self._saved.append(episode)
        call = call_of(sorted_step, episode.birth)
        needed = [episode.birth.entry, *(entries_of_call(sorted_step, *call) if call else ())]
        positions = set(map(_POSITION, needed))
        return [
            (at, entry.digest.hash, held[entry.digest.hash])
            for at, entry in enumerate(entries)
            if entry.position in positions and entry.sketch and entry.digest
            if entry.digest.hash in held
        ]


_POSITION = attrgetter("position")
