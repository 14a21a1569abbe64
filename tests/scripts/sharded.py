"""Record one model in many parallel layouts, each into `<layout>-<world size>`."""

import os
import sys
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Net
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import samerun

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))
WHOLE = torch.arange(35.0).reshape(5, 7)


def build(layout):
    model = Net()
    model.embed.weight.data[1, 2] += "moved" in layout
    model.blocks[1].norm.eps *= 1000 if "eps" in layout else 1
    model.head = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    model.gain = torch.nn.Parameter(torch.ones(5, 1))  # unevenly shared, and the root's own
    model.head.register_forward_hook(lambda _, __, output: output * model.gain)
    if "fsdp" in layout or "hsdp" in layout:
        grid = (
            init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("a", "b"))
            if "hsdp" in layout
            else mesh
        )
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=grid)
    if "tp" in layout:
        parallelize_module(model.head, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return torch.nn.parallel.DistributedDataParallel(model) if "ddp" in layout else model


@contextmanager
def unsynced(model):
    set_sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    set_sync(False)
    with getattr(model, "no_sync", nullcontext)():
        yield
    set_sync(True)


def train(layout, model, optimizer, steps):
    for step in steps:
        batch = torch.randn(4, 5, 4, generator=torch.Generator().manual_seed(step))
        if "turns" in layout or "blocks" in layout:
            batch = batch[rank::size] if "turns" in layout else batch.chunk(size)[rank]
        if "spoilt" in layout and (step, rank) == (1, size - 1):
            batch[0, 0] = 0
        optimizer.zero_grad()
        if "twice" in layout:
            with unsynced(model):
                model(batch + 1).pow(2).mean().backward()
        with unsynced(model) if "unsynced" in layout and step == 2 else nullcontext():
            loss = model(batch).pow(2).mean()
            loss.backward()
        optimizer.step()
        samerun.log("loss", loss.item())
        samerun.step()


def start(layout):
    model = build(layout)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)


def weights(model):
    return [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def record(layout):
    counts, results = [], []
    for recorded in (False, True):
        model, optimizer = start(layout)
        counts.append(-collectives())
        if recorded:
            level = "digest" if "digest" in layout else "auto"
            with samerun.record(f"{layout}-{size}", level=level) as run:
                train(layout, run.watch(model), optimizer, range(3))
        else:
            train(layout, model, optimizer, range(3))
        counts[-1] += collectives()
        results.append(weights(model))
    assert counts[0] == counts[1], "recording added a collective"
    assert all(map(torch.equal, *results)), "recording changed the run"


def replay():
    for layout in ("fsdp", "tp"):
        counts = []
        for name, options in [("played", {}), ("replayed", {"replay": f"played-{layout}"})]:
            model, optimizer = start(layout)
            counts.append(-collectives())
            with samerun.record(f"{name}-{layout}", **options) as run, torch.autocast("cpu"):
                train(layout, run.watch(model), optimizer, range(1))
            counts[-1] += collectives()
            dist.barrier()
        assert counts[0] == counts[1], "the replay added a collective"
        assert samerun.compare(f"played-{layout}", f"replayed-{layout}").exit_status == 0


def log_placements():
    partial = DTensor.from_local(WHOLE * (rank + 1) / sum(range(size + 1)), mesh, [Partial()])
    placed = [distribute_tensor(WHOLE, mesh, [how]) for how in (Shard(0), Shard(1), Replicate())]
    with samerun.record(f"placed-{size}") as run:
        run.describe(tensor=placed[0])
        samerun.log("x", [*placed, partial, distribute_tensor(WHOLE[:1], mesh, [Shard(0)])])


def resume():
    model, optimizer = start("fsdp")
    train("turns", model, optimizer, range(2))
    before = collectives()
    samerun.Checkpoint("checkpoint", model=model, optimizer=optimizer).save(2)
    assert collectives() == before
    train("turns", model, optimizer, range(2, 4))
    again, fresh = start("fsdp")
    before = collectives()
    assert samerun.Checkpoint("checkpoint", model=again, optimizer=fresh).restore() == 2
    assert collectives() == before
    train("turns", again, fresh, range(2, 4))
    assert all(map(torch.equal, weights(model), weights(again))), "the resumed run differs"


def save_distributed():
    model, optimizer = start("fsdp")
    train("turns", model, optimizer, range(1))
    for name in ("saved", "changed"):
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=f"dcp-{name}")
        os.makedirs(f"parts-{name}", exist_ok=True)
        torch.save(weights, f"parts-{name}/rank{rank}.pt")
        if name == "saved":
            whole = {key: tensor.full_tensor() for key, tensor in weights.items()}
            torch.save({"model": whole}, f"whole-{rank}.pt")
        model.gain.data.to_local()[-1] += rank


def save_on_rank_zero():
    state = {"step": 0}
    checkpoint = samerun.Checkpoint("one-saver", state=state)
    for state["step"] in range(1, 6):
        if rank == 0:
            checkpoint.save(state["step"])
        dist.barrier()
    state["step"] = 0
    assert (checkpoint.restore(), state["step"], checkpoint.steps) == (5, 5, [4, 5])


for word in sys.argv[1:]:
    globals()[word]() if word in globals() else record(word)
dist.destroy_process_group()
