"""What digests add to a bfloat16 training step on a GPU, in time and in device memory."""

import statistics
import sys
import time
import warnings

import torch
import transformers
from harness import report, scratch

import samerun

if not torch.cuda.is_available():
    print("gpu.py needs a CUDA device, and has measured nothing")
    sys.exit()
warnings.simplefilter("error", samerun.SamerunWarning)  # so a fall back to the host is printed


def gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    tokens = torch.randint(0, 50000, (8, 1024), device="cuda")
    return model, {"input_ids": tokens, "labels": tokens}


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images = torch.randn(128, 3, 224, 224, device="cuda")
    return model, {"pixel_values": images, "labels": torch.randint(0, 1000, (128,), device="cuda")}


def measure(name, model, batch, folder):
    optimizer = torch.optim.AdamW(model.cuda().train().parameters(), lr=1e-5, fused=True)

    def step():
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        samerun.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def steps():
        """Return the median time and the peak memory, after three steps that compile and check."""
        torch.cuda.reset_peak_memory_stats()
        times = [step() for _ in range(13)]
        return statistics.median(times[3:]), torch.cuda.max_memory_allocated() / 2**20

    plain, memory = steps()
    report(f"{name}: the plain step", 1000 * plain, "ms")
    for depth, target in ((None, 1.25), (3, 1.1)):
        with samerun.record(folder / "run", overwrite=True, level="digest", depth=depth) as run:
            run.watch(model)
            recorded, peak = steps()
        report(f"  digests, depth {depth}: over plain", recorded / plain, at_most=target)
        report("  extra device memory", peak - memory, "MB", at_most=256)


print(torch.cuda.get_device_name())
with scratch() as folder:
    measure("GPT-2 small, 8 x 1,024 tokens", *gpt2(), folder)
    measure("ResNet-50, batch 128", *resnet(), folder)
