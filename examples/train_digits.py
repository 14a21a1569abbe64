"""Train a small convolutional network on the handwritten digits that ship with scikit-learn.

It knows nothing of samerun. `--refactored` plants the kind of slip that a refactor leaves.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(4, width, eps=eps)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Digits(nn.Module):
    def __init__(self, refactored, width=16):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        last = Block(width, eps=1e-3) if refactored else Block(width)
        self.blocks = nn.Sequential(Block(width), Block(width), last)
        self.head = nn.Linear(width * 8 * 8, 10)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).flatten(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--refactored", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    loader = DataLoader(TensorDataset(images, torch.tensor(digits.target)), 64, shuffle=True)
    model = Digits(arguments.refactored)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for batch, labels in loader:
        loss = nn.functional.cross_entropy(model(batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss after one epoch: {loss.item():.3f}")


if __name__ == "__main__":
    main()
