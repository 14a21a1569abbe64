"""Handing entries to a writing thread, in bounded memory."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from samerun.adapters.nests import to_array
from samerun.core.description import Setup, storable
from samerun.core.entry import Entry, Unobserved
from samerun.core.errors import warn
from samerun.recording.options import Keep
from samerun.recording.ring import Ring
from samerun.storage import layout
from samerun.storage.documents import write_document

if TYPE_CHECKING:
    from samerun.core.digest import Summary
    from samerun.core.dtypes import Array
    from samerun.recording.device_copies import DeviceCopies
    from samerun.recording.device_digests import DeviceDigests
    from samerun.recording.writer import Writer

RING_BYTES = 64 * 2**20
_SMALL_BYTES = 32 * 2**10
_BATCH = 128
_QUEUED_BATCHES = 8
_MOSTLY_SEEN = ("parameter", "input", "gradient")
_OF_CALLS = ("parameter", "input", "output", "value")
"""What the flight recorder may want to keep."""
_LENT = 2
"""How many borrowed arrays may wait for the thread. The caller digests the others itself."""

Job = Callable[[], None]


class Background:
    """Writes a rank's folder from a thread. After a failure it warns once and drops the rest.

    Calls must not overlap; the recording's lock sees to that.
    """

    def __init__(self, home: Path, budget: int) -> None:
        self._home, self._budget = home, budget
        self._batch: list[Job] = []
        self._queue: queue.Queue[list[Job] | None] = queue.Queue(_QUEUED_BATCHES)
        self._failure: Exception | None = None
        self._warned = False
        self.borrowing = False
        """While set, arrays stay as they are until `settle`, so they need no copy."""
        self._lent = self._returned = 0
        self._copies: DeviceCopies | None = None
        self._digests: DeviceDigests | None = None
        self._thread = threading.Thread(target=self._work, name="samerun-writer", daemon=True)
        self._thread.start()

    @cached_property
    def _writer(self) -> Writer:
        # NumPy loads only now, so a script can still set its thread counts before it does.
        from samerun.recording.writer import Writer

        return Writer(self._home, self._budget)

    @cached_property
    def _ring(self) -> Ring:
        import numpy as np

        return Ring(np.empty(RING_BYTES, np.uint8))

    def add(self, step: int, entry: Entry, array: Array | None, keep: Keep) -> None:
        """Queue an entry. The caller may change `array` as soon as this returns."""
        if self._failed():
            return
        keep = _keep_of(entry, keep)
        add = partial(self._writer.add, step, entry)
        # Hashing is faster than copying, and is all that a tensor seen before needs.
        copies = not (self.borrowing or (keep == "nothing" and entry.kind in _MOSTLY_SEEN))
        expanded = array is not None and 0 in array.strides and not array.flags.c_contiguous
        if array is None or array.nbytes <= _SMALL_BYTES:
            self._hand_over(0, partial(add, None if array is None else array.copy(), None, keep))
        elif self.borrowing and array.flags.c_contiguous and self._lent - self._returned < _LENT:
            self._lent += 1
            self._send(partial(add, array, None, keep), self._give_back)
        elif copies and not expanded and (room := self._ring.take(array.nbytes)) is not None:
            copy = room.view(array.dtype).reshape(array.shape)
            from samerun.core.pieces import as_words

            as_words(copy)[...] = as_words(array)
            self._send(partial(add, copy, None, keep), self._ring.give_back)
        else:
            # The thread is behind, or the tensor is huge: do its work here rather than wait,
            # on the caller's own memory.
            if not (array.flags.c_contiguous or expanded) and array.nbytes <= RING_BYTES:
                array = array.copy()  # any other view is read in pieces, once for each pass
            summary = self._writer.summarise(array)
            if not self._writer.needs_values(entry, array.nbytes, keep):
                self._send(partial(add, None, self._writer.with_rows(summary, entry, array), keep))
            elif self.borrowing:
                self._lent += 1
                self._send(partial(add, array, summary, keep), self._give_back)
            else:
                self._drain(partial(add, array, summary, keep))

    def settle(self) -> None:
        """Wait until the thread has finished with the arrays that it has borrowed."""
        if self._lent != self._returned:
            self._drain()
            self._lent = self._returned = 0

    def _give_back(self) -> None:
        self._returned += 1

    def add_from_device(self, step: int, entry: Entry, tensor: Any, size: int, keep: Keep) -> None:
        """Queue an entry whose torch tensor is on an accelerator, without waiting for it. Only a
        tensor that may be kept is copied to the host."""
        if self._failed():
            return
        if self._copies is None or self._digests is None:
            from samerun.recording.device_copies import DeviceCopies
            from samerun.recording.device_digests import DeviceDigests

            self._copies = DeviceCopies(self._hand_over, self._drain)
            self._digests = DeviceDigests(partial(self._hand_over, 0))
        add, keep = self._writer.add, _keep_of(entry, keep)

        def write(array: Array | None, summary: Summary | None = None) -> None:
            gap = (
                "it could not leave its device, as when a step ends while a CUDA graph is captured"
            )
            lost = array is None and summary is None
            add(step, replace(entry, dtype=None, gap=gap) if lost else entry, array, summary, keep)

        whole = self._writer.needs_values(entry, size, keep)
        digested = self._digests.start(tensor, entry, write, whole=whole)
        if not (digested or self._copies.start(tensor, write)):
            self.add(step, entry, to_array(tensor), keep)

    @property
    def spoiled_steps(self) -> int:
        """In how many finished steps in a row an optimizer has left NaN in a weight."""
        return self._writer.spoiled_steps

    def restart(self) -> None:
        """Start the next step afresh, even if it has the number of the last."""
        self._send(self._writer.restart)

    def write(self, write: Callable[[Path], None] | None) -> None:
        """Have `write` store something in the rank's folder."""
        if write is not None:
            self._send(partial(write, self._home))

    def write_draft(self, step: int) -> None:
        """Store the unfinished step as it is so far."""
        self._send(partial(self._writer.write_draft, step))

    def write_setup(self, setup: Setup) -> None:
        """Store the setup, in place of an earlier one."""
        self._send(partial(write_document, self._home / layout.SETUP, storable(setup)))

    def write_note(self, name: str, body: object) -> None:
        """Store a fact about the whole run in a document of its own."""
        self._send(partial(write_document, self._home / name, body))

    def end_step(self, step: int, unobserved: list[Unobserved], *, finished: bool) -> None:
        """Write the step, and wait until it is on disk: a kill must lose no finished step."""
        try:
            if self._copies is not None and self._digests is not None:
                self._digests.land()
                self._copies.land(wait=True)
        except RuntimeError as error:  # the device has failed, which the program will see too
            self._failure = self._failure or error
        self._drain(partial(self._writer.write_part, step, unobserved, ends_step=finished))
        self._failed()

    def close(self, cut_short: str | None, never_called: list[str], command: list[str]) -> None:
        """Stop the thread and mark the end of the run."""
        self._queue.put(None)
        self._thread.join()
        self._copies = self._digests = None  # a finished recording holds no device memory
        if self._failed():
            cut_short = f"writing failed: {self._failure}"
        parts = self._writer.parts if "_writer" in vars(self) else 0
        try:
            ending = layout.Ending(
                parts, cut_short, never_called, (self._home / layout.SETUP).exists(), command
            )
            ending.has_coverage = (self._home / layout.COVERAGE).exists()
            ending.time = time.time() if (self._home / layout.START).exists() else 0.0
            write_document(self._home / layout.ENDING, ending)
        except (OSError, UnicodeError) as error:
            self._failure = self._failure or error
            self._failed()

    def _hand_over(self, size: int, *jobs: Job) -> None:
        """Send jobs that hold `size` bytes, in a batch with others unless the thread is idle."""
        self._batch += jobs
        if len(self._batch) >= _BATCH or (size > _SMALL_BYTES and not self._queue.qsize()):
            self._send()

    def _drain(self, *jobs: Job) -> None:
        self._send(*jobs)
        self._queue.join()

    def _send(self, *jobs: Job) -> None:
        batch, self._batch = [*self._batch, *jobs], []
        self._queue.put(batch)

    def _work(self) -> None:
        while (batch := self._queue.get()) is not None:
            try:
                while batch and self._failure is None:
                    batch.pop(0)()
            except Exception as error:
                self._failure = error.with_traceback(None)
            batch.clear()
            self._queue.task_done()

    def _failed(self) -> bool:
        if self._failure is not None and not self._warned:
            self._warned = True
            warn(
                f"recording into {self._home.parent} has stopped: {self._failure}. "
                "Finished steps are kept, and your program goes on."
            )
        return self._failure is not None


def _keep_of(entry: Entry, keep: Keep) -> Keep:
    return "nothing" if keep == "flight" and entry.kind not in _OF_CALLS else keep
