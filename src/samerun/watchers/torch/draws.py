"""The listener that notes which code drew random numbers, and from which generator state."""

import threading
from typing import Any

import xxhash

from samerun.adapters.randomness import fingerprints, is_generator
from samerun.watchers.torch.calls import Call, Listener


class Draws(Listener):
    """Reads the generators at every module boundary. What moved them since the last boundary was
    the code of the call that ran in between."""

    def __init__(self) -> None:
        self._thread = threading.local()

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        self._read(call.outer)
        held = (*vars(call.module).values(), *(value for _, value in arguments))
        if own := [value for value in held if is_generator(value)]:
            call.notes["generators"] = own, fingerprints(own)[-len(own) :]

    def exited(self, call: Call, result: object) -> None:
        self._read(call)
        if "generators" in call.notes:
            own, before = call.notes["generators"]
            self._note(call, before, fingerprints(own)[-len(own) :])

    def of(self, call: Call | None) -> str | None:
        """Return a hash of the states that the call's own code has drawn from, if it has."""
        return call.notes.get(self) if call else None

    def _read(self, call: Call | None) -> None:
        now = fingerprints()
        before, self._thread.states = getattr(self._thread, "states", now), now
        if call is not None and before != now:
            self._note(call, before, now)

    def _note(self, call: Call, before: list[Any], now: list[Any]) -> None:
        if moved := [old for old, new in zip(before, now, strict=False) if old != new]:
            call.notes[self] = xxhash.xxh3_64_hexdigest(repr((self.of(call), moved)).encode())
