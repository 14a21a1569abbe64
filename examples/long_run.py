"""A 2,000-step run with checkpoints. With `--faulty`, a clip wrongly tightens from step 1,317."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

import samerun


class Clip(nn.Module):
    limit = 6.0

    def forward(self, x):
        return x.clamp(-self.limit, self.limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", required=True)
    parser.add_argument("--faulty", type=int, nargs="?", const=1317, metavar="FROM_STEP")
    parser.add_argument("--resume", type=int, help="start from this step's checkpoint")
    parser.add_argument("--stop", type=int, default=2000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), Clip(), nn.Dropout(0.1), nn.Linear(32, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = samerun.resumable(DataLoader(torch.randn(512, 16), 16, shuffle=True), seed=0)
    checkpoint = samerun.Checkpoint(
        arguments.checkpoints, keep=20, model=model, optimizer=optimizer, loader=loader
    )

    step = checkpoint.restore(arguments.resume) if arguments.resume else 0
    while step < arguments.stop:
        for batch in loader:
            if arguments.faulty and step >= arguments.faulty:
                model[1].limit = 1.0
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            step += 1
            if step % 100 == 0:
                checkpoint.save(step)
            if step == arguments.stop:
                break


if __name__ == "__main__":
    main()
