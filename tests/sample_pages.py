"""The results whose pages the tests open. Each function records into a folder of its own."""

import shutil
from dataclasses import replace

import numpy as np
import torch
from hostile import CONTROLS, MARKUP
from jobs import as_rank
from models import Net, batch, train
from sick import fit, network
from torch import nn

import samerun
from samerun.core.inquiry import Experiment, Inquiry

NAN, INF = float("nan"), float("inf")
RESULTS = {}


def write(name, folder):
    RESULTS[name] = globals()[name](folder)
    samerun.save_report(RESULTS[name], folder / "page.html")
    shutil.rmtree(folder / "runs", ignore_errors=True)  # where runs of several GB go
    return folder / "page.html"


def watched(path, model, program=train, **options):
    with samerun.record(path, **options) as run:
        program(run.watch(model))
    return path


def logged(path, steps, **options):
    with samerun.record(path, **options):
        for values in steps:
            for name, value in values.items():
                samerun.log(name, value)
            samerun.step()
    return path


def compare_logged(folder, pairs, **options):
    runs = [logged(folder / str(n), [{k: v[n] for k, v in pairs.items()}]) for n in (0, 1)]
    return samerun.compare(*runs, **options)


def failing(folder):
    faulty = Net()
    faulty.blocks[1].norm.eps = 1e-2
    return samerun.compare(watched(folder / "a", Net()), watched(folder / "b", faulty))


def passing(folder):
    runs = [watched(folder / side, Net(), exclude="blocks.1.*") for side in "ab"]
    result = samerun.compare(*runs, ignore="head.bias")
    return replace(result, shared_faults=("at step 1, forward pass, in embed: NaN or infinity",))


class Jitter(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x + self.size * torch.tensor([1.0, -1.0]).repeat(32)


def undecided(folder):
    """The error is above the limit, but under twice that."""

    def record(size):
        return watched(folder / str(size), nn.Sequential(Jitter(size)), lambda m: m(torch.ones(64)))

    return samerun.compare(record(0), record(1.4e-5))


class Deep(nn.Module):
    """It calls its layers from last to first, so `layers.20` comes before `layers.2`."""

    def __init__(self, slope):
        super().__init__()
        self.layers = nn.ModuleList(nn.LeakyReLU(slope if n == 20 else 0.5) for n in range(22))

    def forward(self, x):
        return [layer(x) for layer in reversed(self.layers)][-1]


def many_layers(folder):
    def program(model):
        model(-torch.ones(4))

    return samerun.compare(*(watched(folder / str(s), Deep(s), program) for s in (0.5, 0.6)))


def nested(folder):
    def record(name, layer):
        for _ in range(40):
            layer = nn.Sequential(layer)
        return watched(folder / name, layer, lambda model: model(torch.ones(2)))

    return samerun.compare(record("a", nn.Softmax(0)), record("b", nn.LogSoftmax(0)))


def replayed(folder):
    def program(model):
        model(batch())

    faulty, reference = Net(), watched(folder / "a", Net(), program)
    faulty.blocks[0].norm.eps, faulty.blocks[1].norm.eps, faulty.blocks[1].scale = 1e-4, 0.1, 0.51
    return samerun.compare(reference, watched(folder / "b", faulty, program, replay=reference))


def long_run(folder):
    """The error grows from step 300, only every tenth step after that has a figure, and the
    candidate ends at step 500 of 900."""

    def steps(count, error):
        for step in range(count):
            value = np.full(2, 1.0 + error * max(step - 299, 0))
            yield {"x": value} if step < 300 or step % 10 == 0 else {"text": str(error)}

    return samerun.compare(
        logged(folder / "a", steps(900, 0)), logged(folder / "b", steps(501, 1e-3))
    )


def odd_losses(folder):
    """The first and the last loss are offset, which changes no gradient."""

    def record(offset):
        def program(model):
            for step in range(3):
                (model(batch()).square().mean() + offset * (step != 1)).backward()
                samerun.step()

        return watched(folder / str(offset), Net(), program)

    return samerun.compare(record(0), record(1))


def distilgpt2(folder):
    from transformers import AutoModelForCausalLM

    def step(model):
        torch.manual_seed(0)
        tokens = torch.randint(0, 50000, (4, 128))
        model(tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters()).step()

    for side, eps in [("a", 1e-5), ("b", 1e-2)]:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        model.transformer.h[3].ln_2.eps = eps
        watched(folder / "runs" / side, model, step)
    return samerun.compare(folder / "runs" / "a", folder / "runs" / "b")


def scaled(folder):
    ones = np.ones(4, np.float32)
    return compare_logged(folder, {"x": (ones, ones * np.float32(1.001))})


def tensors(folder):
    ones, wide = np.ones((2, 3, 4), np.float32), np.ones((100, 300), np.float32)
    spotted, pooled = ones.copy(), wide.copy()
    spotted[1, 2, 3], spotted[0, 1, 0], spotted[1, 0, 1], pooled[99, 299] = 1.5, 1.00042, NAN, 3
    images = np.random.default_rng(0).random((2, 3, 20, 30), np.float32)
    return compare_logged(
        folder,
        {
            "spotted": (ones, spotted),
            "pooled": (wide, pooled),
            "images": (images, images[:, ::-1]),
            "nan": (np.array([1, NAN, -INF]), np.array([NAN, NAN, INF])),
            "huge": (np.array([1e308, -1e308]), np.array([-1e308, 5e-324])),
            "tiny": (np.zeros(2), np.array([0, 1e-300])),
            "integers": (np.array([2**53, 0]), np.array([2**53 + 1, 0])),
            "complex": (np.array([1j, 2]), np.array([2j, 2])),
            "flags": (np.array([True, False]), np.array([True, True])),
            "empty": (np.zeros((0, 3)), np.zeros((0, 4))),
            "list": ([1.0, 2.0], [1.0]),
            "same": ("same", "same"),
            "words": ("one", "other"),
            "number": (1.0, 2.0),
        },
    )


def digests(folder):
    runs = (logged(folder / str(n), [{"x": np.arange(200.0) * n}], level="digest") for n in (1, 2))
    return samerun.compare(*runs, rtol=1e-3, atol=5)


def nothing(folder):
    return compare_logged(folder, {})


def renamed(folder):
    np.savez(folder / "a.npz", same=[1.0], w=np.eye(3)[:2], skipped=1, later=[1.0])
    np.savez(folder / "b.npz", same=[1.0], v=2 * np.eye(3)[:2].T, skipped=2, later=[3.0])
    options = {"rename": {"v": {"to": "w", "axes": [1, 0]}}, "ignore": "skip*", "first": True}
    return samerun.compare(folder / "a.npz", folder / "b.npz", **options)


def gone(folder):
    result = compare_logged(folder, {"x": (np.ones(3), np.zeros(3))})
    shutil.rmtree(folder / "1")
    return result


def changed(folder):
    result = gone(folder)
    logged(folder / "1", [{"x": np.full(3, 7.0)}])
    return result


def ranks(folder):
    for rank in range(2):
        with as_rank(rank, 2):
            watched(folder / "run", Net(), lambda model: train(model, 1))
    return samerun.compare_ranks(folder / "run")


def hostile(folder):
    def record(side, value, source):
        with samerun.record(folder / side / MARKUP.replace("/", "")) as run:
            model = Net()
            model.add_module(MARKUP, model.embed)
            run.watch(model, MARKUP)
            run.describe(config={MARKUP: value, "text": source})
            samerun.log(MARKUP + CONTROLS, value)
            samerun.log("长" * 100_000, [value, object()])
            train(model, 1)
        return run.path

    return samerun.compare(record("a", MARKUP, f"a\n{MARKUP}"), record("b", CONTROLS, "a\nb"))


class Halve(nn.Module):
    def forward(self, x):
        return x.tanh() / 2


class Third(nn.Module):
    def forward(self, x):
        return x.tanh() / 3


def explained(folder):
    """What `explain` returns, without its four processes."""
    runs = [
        watched(folder / side, nn.Sequential(layer), lambda model: model(batch()), ops="*")
        for side, layer in [("a", Halve()), ("b", Third())]
    ]
    experiment = Experiment("reference", "1 step", "to find the line", 1.25)
    commands = dict.fromkeys(("reference", "candidate"), ("--exec", "python train.py"))
    inquiry = Inquiry(("main", "now"), (experiment,))
    return replace(samerun.compare(*runs), inquiry=inquiry, commands=commands)


def aligned(folder):
    def model(names, slope):
        torch.manual_seed(0)
        made, layers = nn.Sequential(), [nn.Linear(4, 8), nn.LeakyReLU(slope), nn.Linear(8, 2)]
        for name, layer in zip(names, layers, strict=True):
            made.add_module(name, layer)
        return made

    ours = watched(folder / "a", model(["up", "act", "down"], 0.1), lambda m: m(batch()))
    theirs = watched(folder / "b", model(["w1", "gate", "w2"], 0.2), lambda m: m(batch().flip(0)))
    return samerun.compare(ours, theirs, align=True)


def sick(folder):
    model = nn.Sequential()
    model.add_module("<img src=x onerror=alert(1)>\x1b[31m", network(torch.sqrt, [4]))
    optimizer = torch.optim.SGD(model[0].last.parameters(), 0.1)
    return samerun.health(fit(folder / "run", model, 6, optimizer, exclude="*.norm.*"))


def trained(folder):
    """It warms up, and logs no loss."""
    with samerun.record(folder / "run", exclude="head.bias") as run:
        rest, _ = samerun.split(list(range(100)), 0.2, seed=7)
        run.describe(small=samerun.split(rest, 10, seed=8)[1])
        model = run.watch(Net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
        for step in range(3):
            model(batch(step)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            samerun.log("tokens", 15 * step)
            samerun.step()
    return samerun.load(run.path)


def hostile_run(folder):
    model = nn.Sequential()
    model.add_module(MARKUP[:30], nn.Linear(4, 4))
    with samerun.record(folder / "#a<b>") as run:
        run.describe(**{MARKUP: {MARKUP: CONTROLS, "long": "Ж" * 10**6, "link": {"$ref": "gone"}}})
        run.watch(model, MARKUP + "m")(batch())
        for value in (1e308, -1e308, NAN, INF):
            samerun.log(MARKUP, value)
            samerun.log("never finite", NAN)
            samerun.log("flat", [0, True, 5e-324])
            samerun.step()
    return samerun.load(run.path)
