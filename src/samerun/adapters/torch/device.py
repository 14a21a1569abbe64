"""Copying tensors from an accelerator into pinned memory, without making the program wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samerun.adapters.torch.arrays import is_captured
from samerun.adapters.torch.compat import unnoticed


@contextmanager
def working_on(tensor: torch.Tensor) -> Iterator[None]:
    """Make the tensor's device the current one, and hide the work from the user's modes."""
    with unnoticed(), torch.cuda.device_of(tensor):
        yield


def pinned_bytes(size: int, tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Return host memory that the tensor's device can write to by itself."""
    # On the current device, pinning could open a context on a GPU that this rank never uses.
    with working_on(tensor):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda).numpy()


class Transfer:
    """One copy on its way. `streams` keeps the side stream of each device."""

    def __init__(
        self, tensor: torch.Tensor, room: NDArray[np.uint8], streams: dict[Any, Any]
    ) -> None:
        with working_on(tensor):
            device = torch.get_device_module(tensor.device)
            side = streams[tensor.device] = streams.get(tensor.device) or device.Stream(
                tensor.device
            )
            # The compute stream may overwrite the tensor before the side stream has read it. The
            # snapshot is held until the copy is done, so that its memory is not used again.
            resolved = tensor.detach().resolve_conj().resolve_neg()
            self._snapshot = resolved.new_empty(resolved.numel())
            self._snapshot.view(resolved.shape).copy_(resolved)
            side.wait_stream(device.current_stream(tensor.device))
            with device.stream(side):
                torch.from_numpy(room).copy_(self._snapshot.view(torch.uint8), non_blocking=True)
            self._done = device.Event()
            self._done.record(side)

    def is_blocked(self) -> bool:
        """Whether asking about it now would break the capture of a CUDA graph."""
        return is_captured(self._snapshot)

    def has_arrived(self) -> bool:
        """Ask without waiting."""
        return bool(self._done.query())

    def wait(self) -> None:
        """Wait for this copy, and for no work that was queued after it."""
        self._done.synchronize()
