"""Recordings whose digests are made on the device."""

import sys

import pytest
import torch
from torch import nn

import samerun
from samerun.adapters.torch.arrays import numpy_dtype
from samerun.adapters.torch.digests import batches, check, layout
from samerun.recording import device_copies


def program(model):
    weight = next(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data = torch.randn(30, 32, generator=torch.Generator().manual_seed(0)).to(weight.device)
    model(data).pow(2).mean().backward()
    optimizer.step()


def layer(device, bias=0.0):
    torch.manual_seed(0)
    model = nn.Linear(32, 40)
    model.bias.data += bias
    return model.to(device)


@pytest.fixture
def unchecked(monkeypatch):
    """Skip the self-check, which is slow in the interpreter."""
    monkeypatch.setattr(check, "check", lambda queue, _, dtype: queue.prepare(numpy_dtype(dtype)))


@pytest.fixture
def copied(monkeypatch):
    """List the sizes of the tensors that are copied to the host one by one."""
    sizes, start = [], device_copies.DeviceCopies.start

    def counted(self, tensor, write):
        sizes.append(tensor.nbytes)
        return start(self, tensor, write)

    monkeypatch.setattr(device_copies.DeviceCopies, "start", counted)
    return sizes


def test_a_run_equals_the_hosts_and_no_tensor_crosses(watched, device, on_device, copied):
    on_host = watched(layer(device), program, level="full")
    rounded, faulty = (watched(layer(device, b), program, level="digest") for b in (1e-8, 1e-2))
    on_device()
    copied.clear()

    run = watched(layer(device), program, level="digest")

    assert copied == []
    assert samerun.compare(on_host, run).verdict == "identical"
    assert samerun.compare(rounded, run).verdict == "close"
    assert samerun.compare(run, faulty).first.name == "bias"


def test_only_what_is_kept_crosses(logged, device, on_device, copied, unchecked):
    on_device()
    tensors = [torch.full((1000,), float(step), device=device) for step in range(4)]

    run = samerun.load(logged(*tensors, budget=5000))

    assert [(e.full, e.digest.high) for e in run.entries] == [(n == 0, n) for n in range(4)]
    assert copied == [4000, 4000]  # the second shows that the budget is spent


def test_a_step_waits_only_at_its_end(folder, device, on_device, unchecked, monkeypatch):
    events, module = [], torch.get_device_module(device)

    class Late(module.Event):
        def query(self):
            return False

        def synchronize(self):
            events.append("host waits")
            super().synchronize()

        def wait(self, stream):
            events.append(self)
            super().wait(stream)

    on_device()
    monkeypatch.setattr(module, "Event", Late)
    monkeypatch.setattr(batches, "BATCH_TENSORS", 1)
    monkeypatch.setattr(batches, "SEGMENTS", 2)
    tensor = torch.zeros(1000, device=device)
    with samerun.record(folder(), level="digest") as run:
        samerun.log("x", tensor)
        events.clear()
        for _ in range(3):
            samerun.log("x", tensor.add_(1))
        within = list(events)

    # Each batch makes the device wait for another one: the last to have had its memory.
    assert len(set(within)) == 3
    assert "host waits" not in within
    assert [entry.digest.high for entry in samerun.load(run.path).entries] == [0, 1, 2, 3]


def test_a_kernel_that_disagrees_is_not_used(logged, device, on_device, monkeypatch):
    tensors = [torch.arange(2000.0, device=device)] * 2
    on_host, constants = logged(*tensors), layout.constants
    on_device()
    monkeypatch.setattr(layout, "constants", lambda dtype: constants(dtype) ^ 1)

    with pytest.warns(samerun.SamerunWarning, match="hash of a float32 tensor differs") as warned:
        run = logged(*tensors, level="digest")

    assert [w.category for w in warned].count(samerun.SamerunWarning) == 1
    assert samerun.compare(on_host, run).verdict == "identical"


def test_a_kernel_that_does_not_build_loses_nothing(logged, device, on_device, monkeypatch):
    tensors = {"small": torch.ones(3, device=device), "large": torch.ones(2000, device=device)}
    on_host = logged(tensors)
    on_device()
    monkeypatch.setattr(batches, "scan_small", None)

    with pytest.warns(samerun.SamerunWarning, match="TypeError"):
        run = logged(tensors, level="digest")

    assert samerun.compare(on_host, run).verdict == "identical"


def test_without_triton_the_host_does_the_work(logged, device, on_device, monkeypatch):
    tensors = [torch.arange(2000.0, device=device)] * 2
    on_host = logged(*tensors)
    on_device()
    monkeypatch.delitem(sys.modules, batches.__name__)
    monkeypatch.setitem(sys.modules, "triton.language", None)

    with pytest.warns(samerun.SamerunWarning, match="triton.*copied to the host") as warned:
        run = logged(*tensors, level="digest")

    assert len(warned) == 1
    assert samerun.compare(on_host, run).verdict == "identical"


def test_a_moved_infinity_is_found_against_the_host(logged, device, on_device, unchecked):
    def scores(place, scale):
        tensor = torch.linspace(0, scale, 2000, device=device)
        tensor[:2], tensor[place] = 0, -torch.inf
        return tensor

    same, moved = (logged(scores(place, 1 + 1e-7), level="digest") for place in (0, 1))
    on_device()
    run = logged(scores(0, 1), level="digest")

    assert samerun.compare(same, run).verdict == "close"
    assert samerun.compare(moved, run).first.reason == "nonfinite"


def test_a_step_that_ends_in_a_graph_capture_has_gaps(folder, device, on_device, monkeypatch):
    on_device()
    with samerun.record(folder(), level="digest") as run:
        samerun.log("x", torch.ones(5, device=device))
        monkeypatch.setattr(batches, "is_captured", lambda _: True)

    assert samerun.compare(run.path, run.path).counts["unchecked"] == 1
