"""Write the fixtures of a two-rank FSDP2 job into the folder that is named. See `jobs.launch`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

import samerun

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
model = torch.nn.Linear(2, 3)
model.load_state_dict({"weight": torch.arange(6.0).reshape(3, 2), "bias": torch.ones(3)})
fully_shard(model, mesh=mesh)
with samerun.record(f"{sys.argv[1]}/ranks-run") as run:
    run.leave_out_of_setup("git", "argv", "variables", "os", "cpu", "packages")
    run.watch(model)(torch.full((1, 2), rank + 1.0)).mean(0).sum().backward()
    samerun.log("sum", DTensor.from_local(torch.full((2,), rank + 1.0), mesh, [Partial()]))
samerun.Checkpoint(f"{sys.argv[1]}/ranks-checkpoint", model=model, own={"rank": rank}).save(1)
dist.destroy_process_group()
