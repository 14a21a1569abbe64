"""Rounding or bug: planted faults in pretrained models, in bfloat16 and float16 against float32.

A replay judges each module alone, so one run carries one fault of every kind, each in a module of
its own. A fault's size is the relative L2 error that it gives its module. Name models on the
command line to run only those. With `--training`, it compares three clean AdamW steps in float32
instead, with eager attention against sdpa and against compiled code. With `--torchlens`, it asks
TorchLens instead, which patches torch and so needs a process of its own.
"""

import sys

import torch
from harness import scratch
from transformers import AutoModel

import samerun

# The limits were set on the first three.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", lambda: torch.randint(1000, 20000, (1, 16))),
    "MiniLM": (
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda: torch.randint(1000, 20000, (1, 16)),
    ),
    "ResNet-50": ("microsoft/resnet-50", lambda: torch.randn(1, 3, 64, 64)),
    "ViT (DINOv2 small)": ("facebook/dinov2-small", lambda: torch.randn(1, 3, 56, 56)),
    "whisper-tiny encoder": ("openai/whisper-tiny", lambda: torch.randn(1, 80, 3000)),
}
SIZES = (1e-4, 0.003, 0.01, 0.03)


def only(y, where):
    change = torch.zeros_like(y)
    change[where] = 1
    return change


# Each gives the direction in which a module's output goes wrong.
FAULTS = {
    "scale": lambda y: y,
    "offset": torch.ones_like,
    "noise": torch.randn_like,
    "one column": lambda y: only(y, (..., 0)),
    "one position": lambda y: only(y, (0, 0)),
    "shifted by one": lambda y: y.flatten().roll(1).view(y.shape) - y,
    "reversed": lambda y: y.flip(1) - y,
    "clipped": lambda y: y.clamp(max=y.mean()) - y,
    "saturating": lambda y: (y / y.std()).tanh() * y.std() - y,
    "sparse drops": lambda y: -y * (torch.rand_like(y) < 0.05),
}


def planted(direction, size):
    def hook(module, inputs, output):
        y = output.float()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            change = direction(y)
        return (y + change * (size * y.norm() / change.norm())).to(output.dtype)

    return hook


def load(name, dtype, attention="sdpa"):
    options = {} if "resnet" in name else {"attn_implementation": attention}
    model = AutoModel.from_pretrained(name, dtype=dtype, **options).eval()
    return model.encoder if "whisper" in name else model


def loss(model, data):
    hidden = model(data.to(model.dtype) if data.is_floating_point() else data).last_hidden_state
    return (hidden.float() * torch.randn(hidden.shape, generator=torch.Generator())).sum()


def run(path, model, data, backward=False, **options):
    exclude = [] if backward else [key for key, _ in model.named_parameters()]
    with (
        samerun.record(path, overwrite=True, level="full", exclude=exclude, **options) as run,
        torch.set_grad_enabled(backward),
    ):
        value = loss(run.watch(model), data)
        if backward:
            value.backward()
    return path


def three_steps(path, model, data):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with samerun.record(path, overwrite=True, level="full") as run:
        run.watch(model)
        for _ in range(3):
            loss(model, data).backward()
            optimizer.step()
            optimizer.zero_grad()
            samerun.step()
    return path


def training(folder, title, name, data):
    reference = three_steps(folder / "reference", load(name, torch.float32, "eager"), data)
    for label, change in (("sdpa", lambda model: model), ("compiled", torch.compile)):
        result = samerun.compare(
            reference, three_steps(folder / "run", change(load(name, torch.float32)), data)
        )
        print(f"| {title} | three steps, {label} | {result.verdict} |", flush=True)
        if result.exit_status:
            worst = max(f.rel_l2 or 0 for f in result.findings if f.status != "close")
            print(
                f"{result}\n  {result.counts}, at most {worst:.1e}\n  {result.first}",
                file=sys.stderr,
            )


def torchlens_row(title, name, data):
    """Say whether TorchLens's first divergence tells a clean run from one with a 3% fault."""
    import torchlens
    from torchlens.debug import first_divergence

    def trace(dtype, faulty):
        model = load(name, dtype, "eager")
        if faulty:  # in a weight, so that the graph stays the same
            [p for p in model.parameters() if p.ndim > 1][4].data *= 1.03
        with torch.no_grad():
            return torchlens.trace(model, data.to(dtype) if data.is_floating_point() else data)

    reference = trace(torch.float32, False)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        clean, faulty = (
            first_divergence(reference, trace(dtype, faulty)) for faulty in (False, True)
        )
        told = "finds the fault" if faulty and faulty != clean else "cannot tell"
        print(f"| {title} | {dtype} | {'false alarm' if clean else 'quiet'} | {told} |", flush=True)


def flagged_by_assert_close(reference, candidate):
    """Return how many module outputs it rejects, at its own tolerance for the coarse dtype."""
    outputs = [
        {
            (e.name, e.call): e
            for e in samerun.load(run).entries
            if e.kind == "output" and "float" in (e.dtype or "")
        }
        for run in (reference, candidate)
    ]
    rejected = 0
    for key, entry in outputs[1].items():
        dtype = getattr(torch, entry.dtype)
        try:
            torch.testing.assert_close(
                *(torch.tensor(side[key].array().astype("f4")).to(dtype) for side in outputs[::-1])
            )
        except AssertionError:
            rejected += 1
    return f"{rejected} of {len(outputs[1])}"


if not any(word.startswith("--") for word in sys.argv):
    print(
        "| Model | dtype | Clean: false alarms | Clean: `assert_close` rejects | "
        + " | ".join(f"Found at {s:.2%}" for s in SIZES)
        + " |"
    )
with scratch() as folder:
    for title, (name, make) in MODELS.items():
        chosen = [word for word in sys.argv[1:] if not word.startswith("--")]
        if chosen and not any(word in title for word in chosen):
            continue
        torch.manual_seed(0)
        data = make()
        if "--torchlens" in sys.argv:
            torchlens_row(title, name, data)
            continue
        if "--training" in sys.argv:
            training(folder, title, name, data)
            continue
        reference = run(
            folder / "reference", load(name, torch.float32, "eager"), data, backward=True
        )
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            model = load(name, dtype)
            called = {
                e.module
                for e in samerun.load(reference).entries
                if e.kind == "output" and len(e.shape) > 2
            }
            sites = [
                (p, m)
                for p, m in model.named_modules()
                if p in called and list(m.parameters(False)) and not list(m.children())
            ]
            sites = sites[1 :: len(sites) // len(FAULTS)][: len(FAULTS)]
            clean = samerun.compare(
                reference, run(folder / "run", model, data, True, replay=reference)
            )
            worst = max(
                (f for f in clean.findings if f.rel_l2 and f.reason == "values"),
                key=lambda f: f.rel_l2 / f.limit,
                default=None,
            )
            cells = [f"{len(clean.faults)} ({worst.rel_l2 / worst.limit if worst else 0:.0%})"]
            cells.append(flagged_by_assert_close(reference, run(folder / "run", model, data)))
            for size in SIZES:
                pairs = zip(sites, FAULTS.values(), strict=True)
                hooks = [
                    module.register_forward_hook(planted(fault, size))
                    for (_, module), fault in pairs
                ]
                result = samerun.compare(
                    reference, run(folder / "run", model, data, replay=reference)
                )
                blamed, guilty = (
                    {fault.module for fault in result.faults},
                    {path for path, _ in sites},
                )
                wrongly = f", {len(blamed - guilty)} wrongly" if blamed - guilty else ""
                cells.append(f"{len(blamed & guilty)} of {len(guilty)}{wrongly}")
                for hook in hooks:
                    hook.remove()
            print(
                f"| {title} | {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |",
                flush=True,
            )
            for fault in clean.faults[:4]:
                print(f"false alarm: {fault.finding}", file=sys.stderr)
