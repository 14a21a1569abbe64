"""The path of accelerator tensors, driven with torch's CPU streams and events that finish late.
`tests/adapters/torch/test_cuda.py` drives it with a real device."""

import itertools
import threading

import numpy as np
import pytest
import torch
from models import Net, train

import samerun
from samerun.adapters.torch import arrays, device
from samerun.recording import device_copies


@pytest.fixture
def waits(monkeypatch):
    """Treat the CPU as a device whose copies arrive only when waited for. Lists those waits."""
    waited, numbers = [], itertools.count()

    class Event:
        def record(self, stream):
            self.last = latest[0] = next(numbers)

        def query(self):
            assert threading.current_thread().name != "samerun-writer"
            return bool(waited) and self.last <= waited[-1]

        def synchronize(self):
            waited.append(latest[0])

    latest = [0]
    monkeypatch.setattr(arrays, "DEVICES", {"cpu"})
    monkeypatch.setattr(torch.cpu, "Event", Event)
    monkeypatch.setattr(device_copies, "PINNED_BYTES", 2**20)
    return waited


def test_a_step_waits_once_and_records_the_same(watched, request):
    direct = watched(Net(), train)
    waits = request.getfixturevalue("waits")

    assert samerun.compare(direct, watched(Net(), train)).verdict == "identical"
    assert len(waits) == 3 + 1  # and once for the weights that the run ends with


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_values_survive_a_full_ring_and_being_overwritten(folder, waits, dtype):
    expected = []
    with samerun.record(folder()) as run:
        for side in [1, 300, 7, 340, 1100, 250, 3, 330] * 3:
            tensor = torch.randn(side, side).to(dtype).t().conj()
            expected.append(
                tensor.resolve_conj().flatten().clone().view(torch.uint8).numpy().tobytes()
            )
            samerun.log("x", tensor)
            tensor.zero_()

    assert [entry.array().tobytes() for entry in samerun.load(run.path).entries] == expected
    assert 1 < len(waits) < len(expected)


def test_without_pinned_memory_tensors_are_copied_directly(logged, waits, monkeypatch):
    def refuse(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(device_copies, "pinned_bytes", refuse)

    assert samerun.load(logged(torch.ones(2))).entries[0].array().tolist() == [1, 1]


def test_a_step_that_ends_in_a_graph_capture_leaves_the_device_alone(folder, waits, monkeypatch):
    with samerun.record(folder()) as run:
        samerun.log("x", torch.ones(2))
        monkeypatch.setattr(device, "is_captured", lambda _: True)

    assert (samerun.compare(run.path, run.path).counts["unchecked"], waits) == (1, [])


def test_a_device_with_no_room_for_the_snapshot_is_copied_directly(logged, waits, monkeypatch):
    def refuse_every_other(*arguments, turns=itertools.count()):  # noqa: B008
        if next(turns) % 2:
            raise torch.OutOfMemoryError
        return device.Transfer(*arguments)

    monkeypatch.setattr(device_copies, "Transfer", refuse_every_other)

    run = samerun.load(logged([torch.full((100_000,), n) for n in range(9)]))

    assert [np.unique(entry.array()).tolist() for entry in run.entries] == [[n] for n in range(9)]
