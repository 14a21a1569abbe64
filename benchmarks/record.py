"""What recording costs."""

import shutil
import statistics
import subprocess
import sys
import time
import timeit

import numpy as np
import torch
from harness import best, recorded, report, scratch
from transformers import AutoModelForCausalLM

import samerun


def tensors(folder, count):
    arrays = list(np.random.default_rng(0).random((count, 2**27 // count), np.float32))

    def write():
        (folder / "out").mkdir()
        for number, array in enumerate(arrays):
            (folder / "out" / str(number)).write_bytes(array.data)

    copy, digest, raw, full = best(
        lambda: [array.copy() for array in arrays],
        lambda: recorded(folder / "out", arrays, level="digest"),
        write,
        lambda: recorded(folder / "out", arrays),
        between=lambda: shutil.rmtree(folder / "out", ignore_errors=True),
    )
    name = f"{count} tensors of {512 // count} MB"
    report(f"{name}: digests over a copy", digest / copy, at_most=2)
    report(f"{name}: full over a raw write", full / raw, at_most=3)


def training(folder):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        tokens = torch.randint(0, 50000, (4, 128))
        start = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        samerun.step()
        return time.perf_counter() - start

    step()
    times = {"plain": [], "digest": [], "auto": []}
    for _ in range(4):
        times["plain"] += [step(), step()]
        for level, steps in (("digest", 3), ("auto", 1)):
            with samerun.record(folder / "run", overwrite=True, level=level) as run:
                run.watch(model)
                times[level] += [step() for _ in range(steps)]
    plain, digest, full = map(statistics.median, times.values())
    report("distilgpt2 step, 4 x 128 tokens: digests over plain", digest / plain, at_most=1.2)
    with samerun.record(folder / "run", overwrite=True) as run:
        run.watch(model)
        default = statistics.mean(step() for _ in range(10))
    report("distilgpt2, ten steps at the default level: over plain", default / plain, at_most=1.3)
    report("distilgpt2 step, 4 x 128 tokens: full over plain", full / plain, at_most=1.3)


def idle():
    call = min(timeit.repeat("log('x', 1)", globals={"log": samerun.log}, number=10**6))
    report("log outside a recording", call * 1000, "ns", at_most=100)
    code = "import time; t = time.perf_counter(); import samerun; print(time.perf_counter() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    report("import samerun", seconds, "s", at_most=0.2)


idle()
with scratch() as folder:
    for count in (2, 128, 512):
        tensors(folder, count)
    training(folder)
