"""Saving, restoring and resumable loading."""

import os
import shutil

import torch
from harness import best, heap, recorded, report, scratch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM

import samerun

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
optimizer = torch.optim.AdamW(model.parameters())
for parameter in model.parameters():
    parameter.grad = torch.randn_like(parameter)
optimizer.step()
megabytes = 3 * sum(parameter.nbytes for parameter in model.parameters()) / 2**20

with scratch() as folder:
    checkpoint = samerun.Checkpoint(folder / "out" / "ours", model=model, optimizer=optimizer)

    def clear():
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()

    def torch_save():
        with (folder / "out" / "theirs.pt").open("wb") as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())

    ours, theirs = best(lambda: checkpoint.save(1), torch_save, between=clear)
    report("distilgpt2 with AdamW: save over torch.save with fsync", ours / theirs, at_most=1)
    report(
        "heap of a save over the state's size",
        heap(lambda: checkpoint.save(1)) / megabytes,
        at_most=0.25,
    )
    ours, theirs = best(checkpoint.restore, lambda: torch.load(folder / "out" / "theirs.pt"))
    report("distilgpt2 with AdamW: restore over torch.load", ours / theirs, at_most=1)

    run = recorded(folder / "run", list(torch.randn(1000, 10_000)), level="digest")
    size = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    report("a digest on disk", size / 1000 / 1024, "KB", at_most=1.5)

for batch_size in (1, 32):
    loader = DataLoader(TensorDataset(torch.randn(10_000, 8)), batch_size, shuffle=True)
    wrapped = samerun.resumable(loader)
    ours, plain = best(lambda w=wrapped: list(w), lambda p=loader: list(p), repeat=3)
    report(
        f"resumable, batches of {batch_size}: added to each sample",
        (ours - plain) / 10,
        "ms",
        at_most=0.25,
    )
