import warnings

import numpy as np
import pytest
import torch
from models import Net, arrays, batch, train
from torch import nn

import samerun

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


def train_on_gpu(model):
    return train(model, data=lambda step: batch(step).cuda())


def test_recording_changes_no_bit_and_a_fault_is_found(watched):
    losses = train_on_gpu(Net().cuda())
    reference = watched(Net().cuda(), lambda model: losses.extend(train_on_gpu(model)))
    faulty = Net().cuda()
    faulty.blocks[1].norm.eps = 1e-2

    assert losses[:3] == losses[3:]
    assert samerun.compare(reference, watched(Net().cuda(), train_on_gpu)).verdict == "identical"
    assert (
        samerun.compare(reference, watched(faulty, train_on_gpu)).culprit.module == "blocks.1.norm"
    )
    assert samerun.compare(reference, watched(Net(), train)).verdict == "close"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
@pytest.mark.parametrize("size", [3, 600, 6000])
def test_values_read_back_though_they_are_overwritten_at_once(folder, dtype, size):
    tensor = torch.randn(size, size, device="cuda").to(dtype).t()
    expected = tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()
    with samerun.record(folder()) as run:
        samerun.log("x", tensor)
        tensor.copy_(torch.zeros(size, size, device="cuda"))

    assert samerun.load(run.path).entries[0].array().tobytes() == expected


def test_tf32_convolutions_get_their_own_tolerance(watched):
    torch.manual_seed(0)
    conv, images = nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)
    on_cpu = watched(conv, lambda model: model(images))
    on_gpu = watched(conv.cuda(), lambda model: model(images.cuda()))

    assert samerun.compare(on_cpu, on_gpu).verdict == "close"


def test_cuda_graphs_can_be_captured_while_recording(watched):
    def program(model):
        x, graph = batch().cuda(), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(x)
            with torch.cuda.graph(graph):
                results.append(model(x))
        graph.replay()

    results = []
    run = watched(Net().cuda(), program)

    np.testing.assert_allclose(arrays(run, "output")["output"], results[0].cpu(), atol=1e-6)


def test_a_resume_on_the_gpu_is_identical(tmp_path):
    def run(name, start):
        model = nn.Sequential(Net(), nn.Dropout(0.3)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        checkpoint = samerun.Checkpoint(
            tmp_path / "saved", keep=9, model=model, optimizer=optimizer
        )
        with samerun.record(tmp_path / name) as recording:
            recording.watch(model)
            for step in range(checkpoint.restore(start) if start else 0, 4):
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    model(batch(step).cuda()).float().pow(2).mean().backward()
                optimizer.step()
                samerun.step()
                checkpoint.save(step + 1, background=step == 1)
        checkpoint.wait()
        return recording.path

    assert samerun.compare(run("whole", 0), run("resumed", 2)).verdict == "identical"


def test_logging_does_not_wait_for_the_device(folder):
    tensor = torch.arange(1000.0, device="cuda")
    with samerun.record(folder()) as run:
        samerun.log("warm", tensor)
        torch.cuda._sleep(2_000_000_000)
        for _ in range(20):
            samerun.log("x", tensor.add_(1))
        busy = not torch.cuda.current_stream().query()

    assert busy
    assert [entry.array()[0] for entry in samerun.load(run.path).entries] == list(range(21))


@pytest.mark.parametrize("level", ["digest", "auto"])
def test_a_training_step_never_synchronises(watched, level):
    def program(model):
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 64, 4, device="cuda")
        for mode in ("default", "error"):  # the first step checks the kernels, and waits for that
            torch.cuda.set_sync_debug_mode(mode)
            try:
                model(x).pow(2).mean().backward()
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            samerun.step()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        run = watched(Net().cuda(), program, level=level)

    assert [entry for entry in samerun.load(run).entries if entry.gap] == []


def test_digests_are_right_on_several_streams(folder):
    streams = [torch.cuda.Stream() for _ in range(3)]
    with samerun.record(folder(), level="digest") as run:
        for number in range(300):
            with torch.cuda.stream(streams[number // 5 % 3]):
                samerun.log("x", torch.full((2**22,), float(number), device="cuda"))

    digests = [entry.digest for entry in samerun.load(run.path).entries]
    assert [(d.low, d.high) for d in digests] == [(n, n) for n in range(300)]
    assert len({digest.hash for digest in digests}) == 300


@pytest.mark.parametrize("level", ["digest", "full"])
def test_device_memory_is_bounded(folder, level):
    tensor = torch.zeros(2**23, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with samerun.record(folder(), level=level) as run:
        for _ in range(40):
            samerun.log("x", tensor.add_(1))

    assert torch.cuda.max_memory_allocated() - before <= 2**28
    assert [entry.digest.high for entry in samerun.load(run.path).entries] == list(range(1, 41))
