"""Recording two forward passes of distilgpt2 and finding where they part, against TorchLens."""

import shutil

import torch
import torchlens
from harness import best, report, scratch
from torchlens.debug import first_divergence
from transformers import AutoModelForCausalLM

import samerun


def models():
    for eps in (1e-5, 1e-2):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
        model.transformer.h[3].ln_2.eps = eps
        yield model.eval()


def plain():
    for model in pair:
        model(tokens)


def ours(level="auto"):
    for name, model in zip("ab", pair, strict=True):
        with samerun.record(folder / "runs" / name, level=level) as run:
            run.watch(model)(tokens)
    comparison = samerun.compare(folder / "runs" / "a", folder / "runs" / "b")
    assert comparison.culprit.module == "transformer.h.3.ln_2"


def theirs():
    assert len(first_divergence(*(torchlens.trace(model, tokens) for model in pair)))


def clear():
    shutil.rmtree(folder / "runs", ignore_errors=True)


pair, times = list(models()), {}
with scratch() as folder, torch.no_grad():
    # TorchLens wraps torch's functions from its first trace on, so it goes last.
    for action in (plain, ours, lambda: ours("digest"), theirs):
        for shape in [(1, 32), (4, 128)]:
            tokens = torch.randint(0, 50000, shape, generator=torch.Generator().manual_seed(0))
            times.setdefault(shape, []).extend(best(action, repeat=4, between=clear))
for (samples, length), (bare, full, digest, peer) in times.items():
    report(
        f"distilgpt2, {samples} x {length} tokens: faster than TorchLens", peer / full, at_least=3
    )
    report("  as digests", peer / digest, at_least=3)
    report("  TorchLens over the two plain passes", peer / bare)
