"""Launching the digest kernels, in bounded memory and without ever making the program wait.

Tensors join a batch, which owns some segments of one block of scratch memory. A full batch is
folded on a side stream, and its results cross to the host in one copy. Before a segment is used
again, the program's stream waits on the device for the batch that last had it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton.language as tl

from samerun.adapters.torch.arrays import WORDS, is_captured, numpy_dtype
from samerun.adapters.torch.digests import layout
from samerun.adapters.torch.digests.fold import fold
from samerun.adapters.torch.digests.layout import RESULT_BYTES, Job, numbers_of
from samerun.adapters.torch.digests.scan import scan, scan_small
from samerun.core.dtypes import Array
from samerun.core.pieces import slabs

SEGMENT_BYTES, SEGMENTS = 32 * 2**20, 6
PIECE_BYTES = 32 * 2**20
"""A tensor that is not contiguous is copied and scanned in pieces of this size."""
BATCH_TENSORS = 256
_SIDE_STREAMS = 4
_OPTIONS = {"enable_fp_fusion": True}
"""Triton warns where this is left to its default, which changes between releases."""

Receiver = Callable[[Array | None], None]
"""Gets the bytes that a tensor has sent, or None if they are lost."""


@dataclass
class _Batch:
    memory: torch.Tensor
    """It starts with a slot for each tensor's result."""
    segments: range
    stream: Any
    used: int = field(default_factory=lambda: BATCH_TENSORS * RESULT_BYTES)
    receivers: list[Receiver] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    small: dict[np.dtype[Any], list[Job]] = field(default_factory=dict)
    """The jobs that are scanned together, from snapshots, when the batch is full."""

    def take(self, size: int) -> int:
        """Reserve bytes, and return their offset."""
        start, self.used = self.used, self.used + _aligned(size)
        return start


class Batches:
    """The digests in progress on one device, which must be the current one for every call."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self.memory = self._allocate(SEGMENTS * SEGMENT_BYTES)
        # The allocator's last user of this memory may still be running on the current stream.
        self._last_use = [self._event(self._module.current_stream(device))] * SEGMENTS
        self._next_segment = 0
        self._sides = itertools.cycle([self._module.Stream(device) for _ in range(_SIDE_STREAMS)])
        self._tables: dict[np.dtype[Any], torch.Tensor] = {}
        self._batch: _Batch | None = None
        self._flying: deque[tuple[Any, torch.Tensor, list[Receiver]]] = deque()

    def send_whole(self, tensor: torch.Tensor, receive: Receiver) -> None:
        """Send the bytes of a tensor that is no larger than a digest."""
        batch = self._with_room(0)
        slot = len(batch.receivers) * RESULT_BYTES
        _copy(batch.memory[slot : slot + tensor.nbytes], tensor)
        batch.receivers.append(receive)

    def digest(self, tensor: torch.Tensor, width: int, receive: Receiver) -> None:
        """Send a larger tensor's digest, with a sketch of its rows if they have a `width`."""
        dtype, size = numpy_dtype(tensor.dtype), tensor.nbytes
        reading = numbers_of(dtype)
        numbers = size // reading.size
        spans = -(-numbers // reading.span)
        blocks = spans * reading.span * reading.size // layout.HASH_BLOCK_BYTES
        sizes = (
            blocks * layout.HASH_SUM_BYTES, 8 * spans * layout.RECORD_WORDS,
            numbers // width * layout.ROW_BYTES if width else 0, size if spans == 1 else 0,
        )  # fmt: skip
        batch = self._with_room(sum(map(_aligned, sizes)))
        base = batch.memory.data_ptr()
        hash_sums, records, rows, snapshot = (base + batch.take(part) for part in sizes)
        result = base + len(batch.receivers) * RESULT_BYTES
        job = Job(
            snapshot, numbers, size, spans, reading.wide, width, hash_sums, records, rows, result
        )
        if spans == 1:
            _copy(batch.memory[snapshot - base : snapshot - base + size], tensor)
            batch.small.setdefault(dtype, []).append(job)
        else:
            self._scan(tensor, dtype, job)
            batch.jobs.append(job)
        batch.receivers.append(receive)
        if not batch.segments:
            self.flush()

    def _scan(self, tensor: torch.Tensor, dtype: np.dtype[Any], job: Job) -> None:
        reading, tables = numbers_of(dtype), self._tables_of(dtype)
        for values, first_span, end_span in _stretches(tensor, job):
            first_row, end_row = (
                -(-min(span * reading.span, job.numbers) // job.width) if job.width else 0
                for span in (first_span, end_span)
            )
            scan[(end_span - first_span,)](
                tables, values, job.numbers, job.width, job.hash_sums, job.records, job.rows,
                job.result, first_span, first_row, end_row, *_constants(reading), **_OPTIONS,
            )  # fmt: skip

    def flush(self) -> None:
        """Fold the batch in progress, and start its results on their way."""
        batch, self._batch = self._batch, None
        if batch is None:
            return
        side = next(self._sides)
        try:
            side.wait_stream(batch.stream)
            with self._module.stream(side):
                self._fold(batch)
                results = batch.memory[: len(batch.receivers) * RESULT_BYTES]
                host = self._on_host(results.shape, torch.uint8).copy_(results, non_blocking=True)
        except BaseException:
            for receive in batch.receivers:
                receive(None)
            raise
        finally:
            done = self._event(side)
            for segment in batch.segments:
                self._last_use[segment] = done
            if not batch.segments:  # the allocator takes its memory back, for this stream to reuse
                done.wait(batch.stream)
        self._flying.append((done, host, batch.receivers))

    def _fold(self, batch: _Batch) -> None:
        if not (jobs := [*itertools.chain(*batch.small.values()), *batch.jobs]):
            return
        table = self._upload(np.array(jobs, np.int64))
        first = 0
        for dtype, small in batch.small.items():
            scan_small[(len(small),)](
                self._tables_of(dtype), table.data_ptr(), first, *_constants(numbers_of(dtype)),
                **_OPTIONS,
            )  # fmt: skip
            first += len(small)
        fold[(len(jobs), 2)](self._tables_of(np.dtype(np.float32)), table.data_ptr(), **_OPTIONS)

    def land(self, *, wait: bool) -> None:
        """Deliver the results that have arrived or, with `wait`, all of them."""
        if wait and is_captured(self.memory):  # to touch the device would break the capture
            self.abandon()
        elif wait:
            self.flush()
        while self._flying and (wait or self._flying[0][0].query()):
            done, host, receivers = self._flying[0]
            if wait:
                done.synchronize()
            self._flying.popleft()
            # A copy, since the writing thread must not be the one to free pinned memory.
            for receive, result in zip(
                receivers, host.numpy().reshape(-1, RESULT_BYTES).copy(), strict=True
            ):
                receive(result)

    def abandon(self) -> None:
        """Tell every receiver that waits that its result is lost."""
        waiting = [receivers for _, _, receivers in self._flying]
        waiting += [self._batch.receivers] if self._batch else []
        self._flying, self._batch = deque(), None
        for receive in itertools.chain(*waiting):
            receive(None)

    def _with_room(self, size: int) -> _Batch:
        """Return a batch for the current stream that has `size` bytes free."""
        stream, batch = self._module.current_stream(self._device), self._batch
        if (
            batch is not None
            and batch.stream == stream
            and len(batch.receivers) < BATCH_TENSORS
            and batch.used + size <= batch.memory.numel()
        ):
            return batch
        self.flush()
        self.land(wait=False)
        size += BATCH_TENSORS * RESULT_BYTES
        if (count := -(-size // SEGMENT_BYTES)) > SEGMENTS:
            self._batch = _Batch(self._allocate(size), range(0), stream)
            return self._batch
        first = self._next_segment if self._next_segment + count <= SEGMENTS else 0
        self._next_segment = end = first + count
        for done in self._last_use[first:end]:
            done.wait(stream)
        memory = self.memory[first * SEGMENT_BYTES : end * SEGMENT_BYTES]
        self._batch = _Batch(memory, range(first, end), stream)
        return self._batch

    def prepare(self, dtype: np.dtype[Any]) -> None:
        """Put a dtype's tables on the device. This waits, so that any stream can read them."""
        for needed in {dtype, np.dtype(np.float32)} - self._tables.keys():
            self._tables[needed] = self._upload(layout.constants(needed))
        self._event(self._module.current_stream(self._device)).synchronize()

    def _tables_of(self, dtype: np.dtype[Any]) -> int:
        return self._tables[dtype].data_ptr()

    def _upload(self, array: Array) -> torch.Tensor:
        source = torch.from_numpy(array)
        pinned = self._on_host(source.shape, source.dtype).copy_(source)
        return pinned.to(self._device, non_blocking=True)

    def _on_host(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")

    def _allocate(self, size: int) -> torch.Tensor:
        with torch.inference_mode(False):  # or it could be written only within that mode
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _event(self, stream: Any) -> Any:
        event = self._module.Event()
        event.record(stream)
        return event


def _stretches(tensor: torch.Tensor, job: Job) -> Iterator[tuple[int, int, int]]:
    """Yield ranges of spans, each with the address at which the tensor would start if all of it
    were contiguous. The memory is valid until the next range is asked for."""
    address = tensor.data_ptr()
    plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if plain and address and address % 8 == 0:
        yield address, 0, job.spans
        return
    reading, item = numbers_of(numpy_dtype(tensor.dtype)), tensor.itemsize
    span_bytes = reading.span * reading.size
    step = max(1, PIECE_BYTES // span_bytes)
    # A piece starts 64 bytes early for the end of the hash, and runs on to the end of its last row.
    room = tensor.new_empty(
        min(job.size, 64 + step * span_bytes + job.width * item), dtype=torch.uint8
    )
    for first in range(0, job.spans, step):
        start = max(0, first * span_bytes - 64)
        end, filled = min(job.size, (first + step) * span_bytes + job.width * item), 0
        for slab in slabs(tensor, start // item, end // item):
            _copy(room[filled : filled + slab.nbytes], slab)
            filled += slab.nbytes
        yield room.data_ptr() - start, first, min(first + step, job.spans)


def _copy(room: torch.Tensor, tensor: torch.Tensor) -> None:
    """Fill bytes with a tensor's elements, in row-major order."""
    if not (tensor.is_complex() or tensor.is_neg()):  # torch cannot copy every dtype that it holds
        tensor = tensor.view(WORDS[tensor.itemsize])
    room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _constants(reading: layout.Numbers) -> tuple[Any, int, Any, int]:
    kind = reading.kind if reading.kind in ("byte", "bfloat16") else getattr(tl, reading.kind)
    return kind, reading.size, tl.float64 if reading.wide else tl.float32, reading.span


def _aligned(size: int) -> int:
    return size + -size % 64
