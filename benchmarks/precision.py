"""`samerun precision`: the largest error of clean models, and planted losses of precision.

Name models on the command line to run only those.
"""

import inspect
import sys

import torch
from harness import report, scratch
from health_cases import CASES, Training, loss_of
from torch import nn
from torch.nn import functional

import samerun
from samerun.comparison.policy.limits import unit_roundoff
from samerun.symptoms.precision import judge_precision

MODELS = (
    "Llama", "residual network", "mixture of experts", "GPT-NeoX", "GRU", "Phi", "MiniLM",
    "distilgpt2",
)  # fmt: skip
MODES = {
    "bf16 weights": (torch.bfloat16, None),
    "bf16 autocast": (torch.float32, torch.bfloat16),
    "fp16 autocast": (torch.float32, torch.float16),
}


def judged(folder, program):
    """Do in this process what `samerun.precision` does with a command."""
    half, wide = folder / "half", folder / "wide"
    for path, options in ((half, {}), (wide, {"widen": True, "replay": half})):
        with samerun.record(path, overwrite=True, level="full", ops="*", **options) as run:
            torch.manual_seed(0)
            program(run)
    runs = samerun.load(wide), samerun.load(half)
    return judge_precision(samerun.compare(*runs), *runs)


def clean(name, dtype, autocast):
    def program(run):
        model = run.watch(CASES[name].build().to(dtype).train())
        torch.manual_seed(1)
        loss = loss_of(model, CASES[name], Training(name, dtype=dtype, autocast=autocast))
        (loss * (1024 if autocast == torch.float16 else 1)).backward()

    return program


def rotary(x, dtype):
    frequencies = 1e4 ** -(torch.arange(16) / 16)
    angles = torch.arange(x.shape[1]).to(dtype)[:, None] * frequencies.to(dtype)  # lost
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    q = torch.cat([a * cos - b * sin, a * sin + b * cos], -1) / 8
    return functional.scaled_dot_product_attention(q, q, x, is_causal=True)


def variance(x, dtype):
    y = (x + 12).to(dtype)
    spread = y.square().mean(-1, keepdim=True) - y.mean(-1, keepdim=True).square()  # lost
    return (x * spread).to(x.dtype)


def running_sum(x, dtype):
    total = torch.zeros(x.shape[-1], dtype=dtype)
    for row in x[0].abs():
        total = total + row  # lost
    return (x * total).to(x.dtype)


def small_log(x, dtype):
    near_one = 1 + (x.abs() / 300).to(dtype)  # lost
    return near_one.log().to(x.dtype)


def squares_overflow(x, dtype):
    squares = (x * 400).to(dtype).square()  # lost
    return (x * squares.float().mean(-1, keepdim=True).rsqrt() * 400).to(x.dtype)


PLANTED = {
    rotary: torch.bfloat16,
    variance: torch.bfloat16,
    running_sum: torch.bfloat16,
    small_log: torch.bfloat16,
    squares_overflow: torch.float16,
}


class Site(nn.Module):
    def __init__(self, function, dtype):
        super().__init__()
        self.function, self.dtype = function, dtype

    def forward(self, x):
        return self.function(x, self.dtype)


def planted(function, half, inner):
    def program(run):
        model = nn.Sequential(nn.Embedding(64, 32), Site(function, inner), nn.Linear(32, 8))
        run.watch(model.to(half))(torch.randint(64, (1, 512)))

    return program


def losses(folder):
    first = named = passed = 0
    for function, half in PLANTED.items():
        culprit = judged(folder, planted(function, half, half)).culprit
        texts = [line.text for line in culprit.lines] if culprit and culprit.module == "1" else []
        right = [text.endswith("# lost") and text in inspect.getsource(function) for text in texts]
        first, named = first + any(right[:1]), named + any(right)
        passed += judged(folder, planted(function, half, torch.float32)).verdict == "close"
    report(f"of {len(PLANTED)} planted losses, the line is first", first, "")
    report("  the line is among those shown", named, "", at_least=len(PLANTED))
    report("  the same code in float32 passes", passed, "", at_least=len(PLANTED))


def alarms(folder, name):
    """A pretrained model runs in one mode, as half precision is slow on a CPU."""
    for mode, (dtype, autocast) in list(MODES.items())[: 1 if CASES[name].pretrained else None]:
        result = judged(folder, clean(name, dtype, autocast))
        roundings = (result.findings[0].rel_l2 or 0) / unit_roundoff(result.precision)
        report(f"{name}, {mode}: {result.verdict}; largest error", roundings, "roundings")
        if result.verdict != "close":
            print(result)


with scratch() as folder:
    if not sys.argv[1:]:
        losses(folder)
    for name in sys.argv[1:] or MODELS:
        alarms(folder, name)
