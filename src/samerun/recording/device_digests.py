"""Digests that an accelerator makes of its own tensors, on their way to the writing thread.

Only the program's own threads touch the device, as in `device_copies`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from samerun.adapters.torch.device import working_on
from samerun.adapters.torch.digests.layout import RESULT_BYTES, read_result
from samerun.core.digest import Summary
from samerun.core.dtypes import Array, by_name
from samerun.core.entry import Entry
from samerun.core.errors import warn
from samerun.core.rows import has_row_sketch, row_width

if TYPE_CHECKING:
    from samerun.adapters.torch.digests.batches import Batches

Job = Callable[[], None]
Write = Callable[[Array | None, Summary | None], None]
"""Stores an entry, given its values or its summary, or neither if they could not be waited for."""


class DeviceDigests:
    """`send` passes a job to the writing thread."""

    def __init__(self, send: Callable[[Job], None]) -> None:
        self._send = send
        self._batches: dict[Any, Batches] = {}
        self._checked: set[tuple[Any, Any]] = set()
        self._given_up = False

    def start(self, tensor: Any, entry: Entry, write: Write, *, whole: bool) -> bool:
        """Begin a digest, which `write` gets later. Return False if the tensor must be copied to
        the host instead. One that is no larger than a digest is sent itself, with the others."""
        with working_on(tensor):
            small = tensor.nbytes <= RESULT_BYTES
            if self._given_up or (whole and not (small and tensor.device in self._batches)):
                return False
            try:
                batches = self._batches_for(tensor, checked=not small)
                if small:
                    batches.send_whole(
                        tensor.detach(), partial(self._arrived, _values, entry, write)
                    )
                else:
                    width = row_width(entry.shape) if has_row_sketch(entry) else 0
                    receive = partial(self._arrived, _summary, entry, write)
                    batches.digest(tensor.detach(), width, receive)
            except Exception as error:  # no Triton, no compiler for it, an old GPU, no memory
                self._given_up = True
                reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
                warn(
                    f"digests cannot be computed on {tensor.device} ({reason}). Tensors are copied "
                    "to the host instead, which gives the same digests more slowly."
                )
                return False
        return True

    def land(self) -> None:
        """Wait for every digest that has been started, and pass it on."""
        for batches in self._batches.values():
            with working_on(batches.memory):
                batches.land(wait=True)

    def _batches_for(self, tensor: Any, *, checked: bool) -> Batches:
        device, dtype = tensor.device, tensor.dtype
        if device not in self._batches:
            from samerun.adapters.torch.digests.batches import Batches

            self._batches[device] = Batches(device)
        if checked and (device, dtype) not in self._checked:
            from samerun.adapters.torch.digests.check import check

            check(self._batches[device], device, dtype)
            self._checked.add((device, dtype))
        return self._batches[device]

    def _arrived(
        self, store: Callable[[Entry, Write, Array], None], entry: Entry, write: Write,
        result: Array | None,
    ) -> None:  # fmt: skip
        self._send(
            partial(write, None, None) if result is None else partial(store, entry, write, result)
        )


def _values(entry: Entry, write: Write, result: Array) -> None:
    dtype = by_name(entry.dtype or "")
    write(result[: entry.size * dtype.itemsize].view(dtype).reshape(entry.shape), None)


def _summary(entry: Entry, write: Write, result: Array) -> None:
    rows = entry.size // row_width(entry.shape) if has_row_sketch(entry) else 0
    write(None, read_result(result, entry.dtype or "", rows))
