"""The cost of `diff --align`: SmolLM2-135M against a fused port with a cache, and how it grows."""

import copy
import os
import subprocess
import sys

import torch
import transformers as hf
from harness import report, scratch
from torch import nn
from torch.nn import functional

import samerun

DECODED = 16


class Product(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.kernel = nn.Parameter(torch.cat([layer.weight for layer in layers]).T.contiguous())

    def forward(self, x):
        return x @ self.kernel


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.n1, self.n2 = map(
            copy.deepcopy, (layer.input_layernorm, layer.post_attention_layernorm)
        )
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.widths, self.head = [p.out_features for p in projections], attention.head_dim
        self.qkv, self.out = Product(*projections), Product(attention.o_proj)
        self.wide, self.back = Product(mlp.gate_proj, mlp.up_proj), Product(mlp.down_proj)
        self.past = None

    def forward(self, x, cos, sin):
        parts = self.qkv(self.n1(x)).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head)).transpose(0, 1) for part in parts)
        half = self.head // 2
        q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        if self.past:
            k, v = (torch.cat(both, 1) for both in zip(self.past, (k, v), strict=True))
        self.past = k, v
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=len(x) > 1, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(0, 1).flatten(1))
        gate, up = self.wide(self.n2(x)).chunk(2, -1)
        return x + self.back(functional.silu(gate) * up)


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        body = model.model
        self.table, self.last, self.turn = map(
            copy.deepcopy, (body.embed_tokens, body.norm, body.rotary_emb)
        )
        self.blocks, self.logits = nn.ModuleList(map(Block, body.layers)), Product(model.lm_head)

    def forward(self, tokens, positions):
        x = self.table(tokens)
        cos, sin = self.turn(x, positions[None])
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.logits(self.last(x))


@torch.no_grad()
def record(folder, model, tokens, twin=False):
    ids = torch.randint(
        model.config.vocab_size, (tokens,), generator=torch.Generator().manual_seed(0)
    )
    options = {"level": "full", "overwrite": True}
    for name, attention in [("a", "sdpa"), ("twin", "eager")][: 1 + twin]:
        model.set_attn_implementation(attention)
        with samerun.record(folder / name, **options) as run:
            run.watch(model)(ids[None], use_cache=False)
    with samerun.record(folder / "port", **options) as run:
        port = run.watch(Port(model))
        for positions in torch.arange(tokens).split([tokens - DECODED, *[1] * DECODED]):
            port(ids[positions], positions)


def diff(*words):
    """Return a fresh process's CPU seconds, and its peak memory in GB, mapped files included."""
    launcher = (
        "import os, subprocess, sys; p = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "_, s, u = os.wait4(p.pid, 0); print(s, u.ru_utime + u.ru_stime, u.ru_maxrss / 2**20)"
    )  # from a small process, since a child's peak starts at its parent's size
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "samerun", "diff", *words]
    status, seconds, peak = subprocess.check_output(command, env=os.environ).split()
    assert status == b"0", f"{words} did not pass"
    return float(seconds), float(peak)


def small(layers):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=500, hidden_size=64, intermediate_size=96, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config).eval()


with scratch() as folder:
    aligned = folder / "a", folder / "port", "--align"
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    record(folder, hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 512, True)
    plain, (seconds, peak) = diff(folder / "a", folder / "twin")[0], diff(*aligned)
    report("SmolLM2-135M, 512 tokens: over a plain diff with a twin", seconds / plain, at_most=10)
    report("  its CPU time", seconds, "s")
    report("  its peak memory", peak, "GB", at_most=2)
    times = {}
    for layers, tokens in ((4, 512), (4, 5120), (40, 512)):
        record(folder, small(layers), tokens)
        times[layers, tokens] = diff(*aligned)[0]
    report("Ten times the tokens", times[4, 5120] / times[4, 512], at_most=15)
    report("Ten times the layers", times[40, 512] / times[4, 512], at_most=15)
