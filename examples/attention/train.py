"""Train a small language model with the attention of `old.py` or `new.py`, as the argument says.

It knows nothing of samerun. `new.py` is a refactor of `old.py`, with one slip in it.
"""

import importlib
import sys
from pathlib import Path

import torch
from torch import nn

Attention = importlib.import_module(sys.argv[1]).Attention


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(width), Attention(width, heads=2)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


torch.manual_seed(0)
text = torch.tensor(list(Path(__file__).read_bytes()))
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(200):
    batch = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss after 200 steps: {loss.item():.3f}")
