"""Train a small network with DistributedDataParallel. It knows nothing of samerun.

`--fault data` spoils one of rank 1's batches, and `--fault sync` skips a gradient sync.
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fault", choices=["data", "sync"])
fault = parser.parse_args().fault

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.randn(5, 16, 8)):
    own = batch[rank::ranks]
    if fault == "data" and (step, rank) == (2, 1):
        own[3] = 0
    with model.no_sync() if fault == "sync" and step == 2 else nullcontext():
        (model(own) - own.sum(1, keepdim=True)).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
