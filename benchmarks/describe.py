"""What describing costs."""

import timeit

import numpy as np
import torch
from harness import best, heap, report
from transformers import AutoModelForCausalLM

import samerun


class Plain:
    def __init__(self, a, b, c, d=None):
        self.a, self.b, self.c, self.d = a, b, c, d


@samerun.traceable
class Traced:
    def __init__(self, a, b, c, d=None):
        self.a, self.b, self.c, self.d = a, b, c, d


for call in ("cls(1, 2.0, 'relu', d=True)", "cls(1, 2.0, 'relu', d=[64, 64])"):
    plain, traced = (
        min(timeit.repeat(call, globals={"cls": cls}, number=50_000, repeat=9))
        for cls in (Plain, Traced)
    )
    report(f"traceable over plain: {call}", traced / plain, at_most=6)

small, large = (
    torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(n))) for n in (1000, 10_000)
)
few, many = best(lambda: samerun.describe(small), lambda: samerun.describe(large))
report("describing 10,000 modules over 1,000", many / few, at_most=12)

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(0, 50000, (4, 128))


def step():
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


describing, training = best(lambda: samerun.describe(model), step, repeat=3)
report(
    "describing distilgpt2, as a share of a training step",
    100 * describing / training,
    "%",
    at_most=5,
)

arguments = [np.ones(2**27), list(range(10**6))]
report("heap for a 1 GB array and a million-entry list", heap(lambda: Traced(*arguments, 0)), "MB")
