"""Small models and loops that several tests share."""

import torch
from torch import nn

import samerun


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.act = nn.ReLU(inplace=True)
        self.scale = 0.5

    def forward(self, x):
        h = self.norm(x)
        return x + self.act(self.left(h)) + self.right(h * self.scale)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(step=0):
    return torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(step))


def train(model, steps=3, optimizer=None, data=batch):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        loss = model(data(step)).float().pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        samerun.log("loss", loss)
        samerun.step()
    return losses


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def arrays(run, kind):
    """Return a run's entries of one kind, by name or, for later calls, by name and call."""
    return {
        (entry.name, entry.call) if entry.call else entry.name: entry.array()
        for entry in samerun.load(run).entries
        if entry.kind == kind and entry.step == 0
    }
