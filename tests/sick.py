"""A small model and loop in which the tests of `health` plant their faults."""

import torch
from torch import nn

import samerun


class Apply(nn.Module):
    """Applies `function` in the steps `when`, which count its calls."""

    def __init__(self, function=None, when=range(10**6)):
        super().__init__()
        self.function, self.when, self.calls = function, when, -1

    def forward(self, x):
        self.calls += 1
        return self.function(x) if self.function and self.calls in self.when else x * 1


def network(function=None, when=range(10**6)):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(8, 16), "site": Apply(function, when), "norm": nn.LayerNorm(16)}
    model = nn.Sequential()
    for name, layer in {**layers, "last": nn.Linear(16, 8)}.items():
        model.add_module(name, layer)
    return model


def squared_error(output, step):
    return (output.float() - 0.5).square().mean()


def fit(
    path, model, steps=6, optimizer=None, *, loss=squared_error, data=lambda x, step: x,
    before=lambda step: None, between=lambda step: None, scale=None, **options,
):  # fmt: skip
    """Record a training, and return its path. With `scale`, it runs in float16 under a scaler."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    draws, dtype = torch.Generator().manual_seed(1), next(model.parameters()).dtype
    with samerun.record(path, **{"level": "digest", **options}) as run:
        run.watch(model)
        for step in range(steps):
            before(step)
            with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
                output = model(data(torch.randn(6, 8, generator=draws), step).to(dtype))
            scaler.scale(loss(output, step)).backward()
            between(step)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
            samerun.step()
    return path


def places(symptoms):
    return [(s.kind, s.reason, s.step, s.phase, s.module) for s in symptoms]
