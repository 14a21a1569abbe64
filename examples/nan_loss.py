"""A small metric-learning model whose loss turns NaN. docs/nan.md finds the line."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fixed", action="store_true", help="keep the root away from zero")
EPSILON = 1e-12 if parser.parse_args().fixed else 0.0


class Distance(nn.Module):
    def forward(self, left, right):
        squares = (left - right).square().sum(-1)
        return (squares + EPSILON).sqrt()


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
        self.distance = Distance()

    def forward(self, left, right):
        return self.distance(self.encoder(left), self.encoder(right))


torch.manual_seed(0)
labels = torch.arange(512) % 4
points = torch.randn(4, 16)[labels] + torch.randn(512, 16)
partners = torch.randperm(511) + 1
partners[300] = 0  # one pair in the data is a point and itself

model = Twins()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step, left in enumerate(torch.arange(504).split(8)):
    right = (left + partners[left]) % 512
    distances = model(points[left], points[right])
    same = labels[left] == labels[right]
    loss = torch.where(same, distances, (2 - distances).relu()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
