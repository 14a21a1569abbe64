"""Small training scripts, with harmless refactors and one-line faults as edits to their text.

An edit is `(old, new)`. A fault's line is the one that it edits. The answers are model-labelled.
"""

from typing import NamedTuple


class Case(NamedTuple):
    source: str
    refactors: list[tuple[str, str]]
    faults: list[tuple[str, str]]
    held_out: bool = False


HEADER = """
import math, os
import torch
from torch import nn
from torch.nn import functional as F
"""
LOOP = """
half = os.environ["PRECISION"] == "autocast"
torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(100):
    inputs, targets = batch()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        outputs = model(inputs)
    optimizer.zero_grad()
    objective(outputs.float(), targets).backward()
    optimizer.step()
"""

GPT = Case(
    """
class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).split(width, dim=-1)
        q, k, v = (t.view(batch, length, self.heads, -1).transpose(1, 2) for t in (q, k, v))
        scores = q @ k.transpose(-2, -1)
        scores = scores / math.sqrt(width // self.heads)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
        weights = torch.softmax(scores, dim=-1)
        mixed = weights @ v
        mixed = mixed.transpose(1, 2).reshape(batch, length, width)
        return self.out(mixed)

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attention = Attention(width, 4)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        attended = self.attention(self.norm1(x))
        x = x + attended
        hidden = self.up(self.norm2(x))
        hidden = F.gelu(hidden)
        update = self.down(hidden)
        return x + update

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(40, 32), nn.Embedding(20, 32)
        self.block, self.head = Block(32), nn.Linear(32, 40)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        x = self.tokens(ids) + self.places(positions)
        return self.head(self.block(x))

def batch():
    ids = torch.randint(40, (3, 13))
    return ids[:, :-1], ids[:, 1:]

def objective(logits, targets):
    flat = logits.view(-1, 40)
    return F.cross_entropy(flat, targets.reshape(-1))
""",
    [
        ("q @ k.transpose(-2, -1)", 'torch.einsum("bhid,bhjd->bhij", q, k)'),
        ("torch.softmax(scores, dim=-1)", "(scores - scores.logsumexp(-1, keepdim=True)).exp()"),
        ("F.gelu(hidden)", "0.5 * hidden * (1 + torch.erf(hidden / math.sqrt(2)))"),
        ("return x + update", "return torch.stack([x, update.to(x.dtype)]).sum(0)"),
        (
            "self.tokens(ids) + self.places(positions)",
            "self.tokens(ids).add(self.places(positions))",
        ),
        ("logits.view(-1, 40)", "logits.flatten(0, 1)"),
    ],
    [
        ("math.sqrt(width // self.heads)", "math.sqrt(width)"),
        (".triu(1)", ".triu(2)"),
        ('float("-inf")', "0.0"),
        ("torch.softmax(scores, dim=-1)", "torch.softmax(scores, dim=-2)"),
        ("q @ k.transpose(-2, -1)", "k @ q.transpose(-2, -1)"),
        ("weights @ v", "weights @ k"),
        ("mixed.transpose(1, 2).reshape(", "mixed.reshape("),
        ("q, k, v = self.qkv(x)", "q, v, k = self.qkv(x)"),
        ("F.gelu(hidden)", 'F.gelu(hidden, approximate="tanh")'),
        ("x = x + attended", "x = x + 0.9 * attended"),
        ("self.norm2 = nn.LayerNorm(width)", "self.norm2 = nn.LayerNorm(width, eps=1e-3)"),
        ("torch.arange(ids.shape[1])", "torch.arange(1, ids.shape[1] + 1)"),
        ("weights @ v", "weights.detach() @ v + 0 * weights @ v"),
        ("targets.reshape(-1))", "targets.reshape(-1), label_smoothing=0.1)"),
    ],
)

LLAMA = Case(
    """
def rotate(x, cos, sin):
    left, right = x.chunk(2, dim=-1)
    turned = torch.cat([-right, left], dim=-1)
    return x * cos + turned * sin

class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(width))
        self.eps = 1e-6

    def forward(self, x):
        wide = x.float()
        power = wide.pow(2).mean(-1, keepdim=True)
        wide = wide * torch.rsqrt(power + self.eps)
        return self.weight * wide.to(x.dtype)

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 16)
        self.out = nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        base = 10000.0
        rates = 1.0 / base ** (torch.arange(0, 8, 2) / 8)
        angles = torch.arange(x.shape[1])[:, None] * rates
        angles = torch.cat([angles, angles], dim=-1)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        opened = F.silu(gate)
        product = opened * up
        return self.down(product)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(40, 32), nn.Linear(32, 40)
        self.first, self.second, self.attention, self.mlp = Norm(32), Norm(32), Attention(), Gated()

    def forward(self, ids):
        x = self.tokens(ids) * 0.2
        x = x + self.attention(self.first(x))
        return self.head(x + self.mlp(self.second(x)))

def batch():
    ids = torch.randint(40, (2, 13))
    return ids[:, :-1], ids[:, 1:]

def objective(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets)
""",
    [
        ("wide.pow(2).mean(-1, keepdim=True)", "(wide * wide).sum(-1, keepdim=True) / x.shape[-1]"),
        ("wide * torch.rsqrt(power + self.eps)", "wide / (power + self.eps).sqrt()"),
        (
            "mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)",
            "scores = (q * 8**-0.5) @ k.mT\n"
            "        scores = scores + torch.full((12, 12), -1e9, dtype=scores.dtype).triu(1)\n"
            "        mixed = scores.softmax(-1) @ v",
        ),
        ("torch.cat([angles, angles], dim=-1)", "angles.repeat(1, 2)"),
        ("F.silu(gate)", "gate * torch.sigmoid(gate)"),
        ("product = opened * up", "product = torch.mul(up, opened)"),
    ],
    [
        ("[-right, left]", "[right, -left]"),
        ("x * cos + turned * sin", "x * sin + turned * cos"),
        ("self.eps = 1e-6", "self.eps = 1e-4"),
        ("wide.pow(2).mean(-1, keepdim=True)", "wide.var(-1, keepdim=True)"),
        ("return self.weight * wide", "return (1 + self.weight) * wide"),
        ("base = 10000.0", "base = 500000.0"),
        ("torch.arange(0, 8, 2) / 8", "torch.arange(0, 4) / 8"),
        ("torch.cat([angles, angles], dim=-1)", "angles.repeat_interleave(2, dim=-1)"),
        ("k, v = k.repeat_interleave(2, dim=1),", "k, v = k.repeat(1, 2, 1, 1),"),
        ("(q * 8**-0.5)", "(q * 32**-0.5)"),
        ("dtype=scores.dtype).triu(1)", "dtype=scores.dtype).tril(-1)"),
        ("gate, up = self.gate(x), self.up(x)", "up, gate = self.gate(x), self.up(x)"),
        ("torch.sigmoid(gate)", "torch.sigmoid(1.702 * gate)"),
        ("(power + self.eps).sqrt()", "(power.detach() + self.eps).sqrt()"),
    ],
)

CONVOLUTIONS = Case(
    """
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        opened = x.sigmoid()
        slope = opened * (1 + x * (1 - opened))
        return gradient * slope

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.squeeze = nn.Conv2d(8, 8, 3), nn.Linear(8, 8)

    def forward(self, x):
        y = self.conv(F.pad(x, (1, 1, 1, 1), mode="reflect"))
        mean = y.mean((2, 3), keepdim=True)
        spread = y.var((2, 3), keepdim=True, unbiased=False)
        y = (y - mean) / torch.sqrt(spread + 1e-5)
        y = Swish.apply(y)
        pooled = y.mean((2, 3))
        gate = torch.sigmoid(self.squeeze(pooled))
        y = y * gate[:, :, None, None]
        return F.leaky_relu(x + y, 0.1)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Conv2d(3, 8, 1), Block(), nn.Linear(8 * 16, 5)

    def forward(self, images):
        images = (images - 0.45) / 0.25
        x = self.block(self.stem(images))
        x = F.avg_pool2d(x, 2)
        return self.head(x.flatten(1))

def batch():
    images = torch.randint(256, (4, 3, 8, 8)) / 255
    return images, torch.randint(5, (4,))

def objective(logits, targets):
    chances = logits.log_softmax(-1)
    picked = chances.gather(1, targets[:, None])
    focal = (1 - picked.exp()) ** 2
    return -(focal * picked).mean()
""",
    [
        ("(y - mean) / torch.sqrt(spread + 1e-5)", "(y - mean) * (spread + 1e-5).rsqrt()"),
        ("pooled = y.mean((2, 3))", "pooled = F.adaptive_avg_pool2d(y, 1).flatten(1)"),
        ("gradient * slope", "slope.mul(gradient)"),
        ("(images - 0.45) / 0.25", "4 * (images - 0.45)"),
        ("x.flatten(1)", "x.reshape(len(x), -1)"),
        ("logits.log_softmax(-1)", "logits - logits.logsumexp(-1, keepdim=True)"),
    ],
    [
        ('mode="reflect"', 'mode="replicate"'),
        ("unbiased=False", "unbiased=True"),
        ("mean = y.mean((2, 3), keepdim=True)", "mean = y.mean((1, 2, 3), keepdim=True)"),
        ("(spread + 1e-5).rsqrt()", "(spread + 1e-2).rsqrt()"),
        ("pooled = y.mean((2, 3))", "pooled = y.amax((2, 3))"),
        ("torch.sigmoid(self.squeeze(pooled))", "F.hardsigmoid(self.squeeze(pooled))"),
        ("x + y, 0.1)", "x + y, 0.01)"),
        ("(1 + x * (1 - opened))", "(1 + x * opened)"),
        ("F.avg_pool2d(x, 2)", "F.max_pool2d(x, 2)"),
        ("x.flatten(1)", "x.permute(0, 2, 3, 1).flatten(1)"),
        ("/ 255", "/ 256"),
        ("picked.exp()) ** 2", "picked.exp().detach()) ** 2"),
        ("(focal * picked).mean()", "(focal * picked).sum()"),
    ],
)

RECURRENT = Case(
    """
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(12, 64), nn.Linear(16, 64)
        self.forget_bias = 1.0

    def forward(self, x, state, memory):
        gates = self.from_input(x) + self.from_state(state)
        enter, forget, new, leave = gates.chunk(4, dim=-1)
        kept = torch.sigmoid(forget + self.forget_bias) * memory
        added = torch.sigmoid(enter) * torch.tanh(new)
        memory = (kept + added).clamp(-3, 3)
        shown = torch.tanh(memory)
        return torch.sigmoid(leave) * shown, memory

class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 1)

    def forward(self, states):
        lengths = torch.tensor([4, 2, 3])
        real = torch.arange(4)[None, :] < lengths[:, None]
        energy = self.score(states).squeeze(-1) / 0.5
        shares = energy.masked_fill(~real, -1e4).softmax(1)
        attended = (shares[..., None] * states).sum(1)
        average = (states * real[..., None]).sum(1) / lengths[:, None]
        return torch.cat([attended, average], dim=-1)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.pooling, self.head = Cell(), Pooling(), nn.Linear(32, 2)

    def forward(self, frames):
        state = memory = frames.new_zeros(3, 16)
        states = []
        for frame in frames.unbind(1):
            state, memory = self.cell(frame, state, memory)
            states.append(state)
        stacked = torch.stack(states, dim=1)
        return self.head(self.pooling(stacked))

def batch():
    return torch.randn(3, 4, 12), 2 * torch.randn(3, 2)

def objective(predicted, targets):
    errors = predicted - targets
    return F.huber_loss(errors, torch.zeros_like(errors), delta=1.0)
""",
    [
        (
            "shown = torch.tanh(memory)",
            "shown = 2 * torch.sigmoid(2 * memory.float()).sub(0.5).to(memory.dtype)",
        ),
        ("torch.sigmoid(enter) * torch.tanh(new)", "new.tanh() / (1 + enter.neg().exp())"),
        ("(shares[..., None] * states).sum(1)", 'torch.einsum("bt,btd->bd", shares, states)'),
        (
            "torch.arange(4)[None, :] < lengths[:, None]",
            "~(torch.arange(4) >= lengths.unsqueeze(1))",
        ),
        ("torch.stack(states, dim=1)", "torch.stack(states).transpose(0, 1)"),
        ("errors = predicted - targets", "errors = -(targets - predicted)"),
    ],
    [
        ("enter, forget, new, leave =", "enter, new, forget, leave ="),
        ("self.forget_bias = 1.0", "self.forget_bias = 0.0"),
        ("+ self.from_state(state)", "- self.from_state(state)"),
        (".clamp(-3, 3)", ".clamp(-0.3, 0.3)"),
        ("return torch.sigmoid(leave) * shown", "return torch.sigmoid(leave) * memory"),
        ("self.forget_bias) * memory", "self.forget_bias) * memory.detach()"),
        ("torch.arange(4) >= lengths", "torch.arange(4) > lengths"),
        (".squeeze(-1) / 0.5", ".squeeze(-1) * 0.5"),
        (".softmax(1)", ".softmax(0)"),
        ("/ lengths[:, None]", "/ 4"),
        ("[attended, average]", "[average, attended]"),
        ("frames.unbind(1)", "frames.flip(1).unbind(1)"),
        ("delta=1.0", "delta=0.5"),
    ],
    held_out=True,
)

EXPERTS = Case(
    """
def patches(images, size):
    rows = images.unfold(2, size, size).unfold(3, size, size)
    rows = rows.permute(0, 2, 3, 1, 4, 5)
    return rows.flatten(3).flatten(1, 2)

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(24, 4)
        self.inner = nn.Parameter(torch.randn(4, 24, 16) / 5)
        self.outer = nn.Parameter(torch.randn(4, 16, 24) / 4)

    def forward(self, x):
        tokens = F.layer_norm(x, (24,)).flatten(0, 1)
        chances = self.router(tokens).float().softmax(-1)
        best, chosen = chances.topk(2, dim=-1)
        best = best / best.sum(-1, keepdim=True)
        shares = torch.zeros_like(chances).scatter(1, chosen, best)
        hidden = torch.einsum("td,edh->teh", tokens, self.inner)
        hidden = F.relu(hidden) ** 2
        each = torch.einsum("teh,ehd->ted", hidden, self.outer)
        mixed = (each * shares[..., None].to(each.dtype)).sum(1)
        return x + mixed.view_as(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.experts, self.head = nn.Linear(12, 24), Experts(), nn.Linear(24, 10)

    def forward(self, images):
        x = self.embed(patches(images, 2))
        waves = torch.arange(9)[:, None] * torch.exp(-torch.arange(12) / 3)
        x = x + torch.cat([waves.sin(), waves.cos()], -1).to(x.dtype)
        pooled = self.experts(x).mean(1)
        features = self.head(pooled)
        return F.normalize(features, dim=-1)

def batch():
    return torch.randn(4, 3, 6, 6), F.normalize(torch.randn(4, 10))

def objective(features, captions):
    similar = features @ captions.T / 0.07
    labels = torch.arange(4)
    return (F.cross_entropy(similar, labels) + F.cross_entropy(similar.T, labels)) / 2
""",
    [
        (
            "tokens = F.layer_norm(x, (24,)).flatten(0, 1)",
            "centred = x.float() - x.float().mean(-1, keepdim=True)\n"
            "        deviation = (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()\n"
            "        tokens = (centred / deviation).to(x.dtype).flatten(0, 1)",
        ),
        ("F.relu(hidden) ** 2", "hidden * hidden.clamp(min=0)"),
        ("rows.permute(0, 2, 3, 1, 4, 5)", "rows.movedim(1, 3)"),
        ("self.experts(x).mean(1)", "self.experts(x).sum(1) / 9"),
        ("features @ captions.T / 0.07", "(features / 0.07) @ captions.T"),
    ],
    [
        ("+ 1e-5).sqrt()", "+ 1e-2).sqrt()"),
        ("x.float().mean(-1, keepdim=True)", "x.float().mean(1, keepdim=True)"),
        (".float().softmax(-1)", ".float().sigmoid()"),
        ("chances.topk(2, dim=-1)", "chances.topk(3, dim=-1)"),
        ("best / best.sum(-1, keepdim=True)", "best / chances.sum(-1, keepdim=True)"),
        ("best / best.sum(-1, keepdim=True)", "best / best.sum(-1, keepdim=True).detach()"),
        ("F.relu(hidden) ** 2", "F.relu(hidden) * 2"),
        (".to(each.dtype)).sum(1)", ".to(each.dtype)).mean(1)"),
        ("return x + mixed.view_as(x)", "return (tokens + mixed).view_as(x)"),
        ("rows.movedim(1, 3)", "rows.movedim(1, 5)"),
        ("[waves.sin(), waves.cos()]", "[waves.cos(), waves.sin()]"),
        ("F.normalize(features, dim=-1)", "F.normalize(features, p=1, dim=-1)"),
        ("F.cross_entropy(similar.T, labels)", "F.cross_entropy(similar, labels)"),
    ],
    held_out=True,
)

CASES = {
    "gpt": GPT,
    "llama": LLAMA,
    "convolutions": CONVOLUTIONS,
    "recurrent": RECURRENT,
    "experts": EXPERTS,
}
