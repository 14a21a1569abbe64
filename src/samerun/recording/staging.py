"""Tensors on their way from an accelerator to the writing thread, in bounded memory.

Only the program's own threads touch the device. A call from the writing thread would break the
capture of a CUDA graph.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from samerun.frameworks.torch.transfer import Transfer, outline, pinned_bytes
from samerun.recording.ring import Ring
from samerun.store.dtypes import Array

PINNED_BYTES = 256 * 2**20

Job = Callable[[], None]


class Staging:
    """`send` passes jobs to the writing thread, and `drain` waits until it has done them all."""

    def __init__(self, send: Callable[[Job, Job], None], drain: Job) -> None:
        self._send, self._drain = send, drain
        self._ring = Ring(pinned_bytes(PINNED_BYTES))
        self._flying: deque[tuple[Transfer | None, Job]] = deque()
        self._streams: dict[Any, Any] = {}

    def start(self, tensor: Any, write: Callable[[Array], None]) -> bool:
        """Begin a copy, which `write` gets later. Return False if it must be copied directly."""
        like = outline(tensor)
        if like.nbytes > PINNED_BYTES:
            return False
        if (room := self._ring.take(like.nbytes)) is None:
            self.land(wait=True)
            self._drain()
            if (room := self._ring.take(like.nbytes)) is None:  # the writing thread has failed
                return False
        try:
            transfer = Transfer(tensor, room, self._streams)
        except RuntimeError:  # most likely no room on the device for the snapshot
            self._flying.append((None, lambda: None))
            return False
        self._flying.append((transfer, partial(write, room.view(like.dtype).reshape(like.shape))))
        self.land(wait=False)
        return True

    def land(self, *, wait: bool) -> None:
        """Pass on the copies that have arrived or, with `wait`, all of them."""
        while self._flying:
            transfer, write = self._flying[0]
            if transfer is not None and not transfer.has_arrived():
                if not wait:
                    return
                transfer.wait()
            self._flying.popleft()
            self._send(write, self._ring.give_back)
