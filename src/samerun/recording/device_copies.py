"""Tensors on their way from an accelerator to the writing thread, in bounded memory.

Only the program's own threads touch the device. A call from the writing thread would break the
capture of a CUDA graph.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from samerun.adapters.torch.arrays import outline
from samerun.adapters.torch.device import Transfer, pinned_bytes
from samerun.core.dtypes import Array
from samerun.recording.ring import Ring

PINNED_BYTES = 256 * 2**20

Job = Callable[[], None]


Write = Callable[[Array | None], None]
"""Stores an entry, given its values, or None where they could not be waited for."""


class DeviceCopies:
    """`send` passes jobs that free so many bytes to the writing thread, and `drain` waits until it
    has done them all."""

    def __init__(self, send: Callable[[int, Job, Job], None], drain: Job) -> None:
        self._send, self._drain = send, drain
        self._ring: Ring | None = None
        self._unpinnable = False
        self._flying: deque[tuple[Transfer | None, Array, Write]] = deque()
        self._streams: dict[Any, Any] = {}

    def start(self, tensor: Any, write: Write) -> bool:
        """Begin a copy, which `write` gets later. Return False if it must be copied directly."""
        like = outline(tensor)
        if like.nbytes > PINNED_BYTES or (ring := self._pinned(tensor)) is None:
            return False
        if (room := ring.take(like.nbytes)) is None:
            self.land(wait=True)
            self._drain()
            if (room := ring.take(like.nbytes)) is None:  # the writing thread has failed
                return False
        try:
            transfer = Transfer(tensor, room, self._streams)
        except RuntimeError:  # most likely no room on the device for the snapshot
            self._flying.append((None, room, lambda _: None))
            return False
        self._flying.append((transfer, room.view(like.dtype).reshape(like.shape), write))
        self.land(wait=False)
        return True

    def land(self, *, wait: bool) -> None:
        """Pass on the copies that have arrived or, with `wait`, all of them."""
        while self._flying and self._ring is not None:
            transfer, array, write = self._flying[0]
            blocked = transfer is not None and transfer.is_blocked()
            if blocked or (transfer is not None and not transfer.has_arrived()):
                if not wait:
                    return
                if transfer is not None and not blocked:
                    transfer.wait()
            self._flying.popleft()
            self._send(
                array.nbytes, partial(write, None if blocked else array), self._ring.give_back
            )

    def _pinned(self, tensor: Any) -> Ring | None:
        if self._ring is None and not self._unpinnable:
            try:
                self._ring = Ring(pinned_bytes(PINNED_BYTES, tensor))
            except RuntimeError:
                self._unpinnable = True
        return self._ring
