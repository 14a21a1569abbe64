"""The models, harmless changes and planted faults of `faults.py`."""

import copy
from functools import cache, partial
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import samerun

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
WORDS, WIDTH = 128, 64
PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16 autocast": (torch.float32, torch.bfloat16),
    "fp16 autocast": (torch.float32, torch.float16),
    "bf16 weights": (torch.bfloat16, None),
}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)) for _ in range(2)
        )

    def forward(self, x):
        return functional.relu(x + self.second(functional.relu(self.first(x))))


def residual_network():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, WORDS)
    return nn.Sequential(*stem, Residual(), Residual(), *head)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.gate = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 4),
        )
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(4)
        )

    def forward(self, x):
        tokens = self.mix(self.norm(x)).flatten(0, 1)
        shares, chosen = self.gate(tokens).float().softmax(-1).topk(2)
        total = torch.zeros(tokens.shape)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            total = total.index_add(0, rows, expert(tokens[rows]) * shares[rows, slots, None])
        return x + total.view_as(x).to(x.dtype)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gru, self.norm = nn.GRU(WIDTH, WIDTH, 2, batch_first=True), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.norm(self.gru(self.inner(self.embed(ids)).tanh())[0]))


class Headed(nn.Module):
    """A pretrained body, with a small new head on each of its tokens or pixels."""

    def __init__(self, name, width):
        super().__init__()
        self.body, self.head = hf.AutoModel.from_pretrained(name), nn.Linear(width, WORDS)
        if "resnet" not in name and "dino" not in name:
            self.body.resize_token_embeddings(2048)  # most of the weights, and none of the work

    def forward(self, data):
        hidden = self.body(data).last_hidden_state
        return self.head(hidden.mean((2, 3)) if hidden.ndim == 4 else hidden)


def small(kind, **more):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "vocab_size": WORDS, "initializer_range": 0.1}
    return kind(kind.config_class(**sizes, **more))


class Case(NamedTuple):
    build: object
    site: str
    """The module that faults are planted in."""
    image: int = 0
    pretrained: bool = False


def pretrained(name, width, site, image=0):
    return Case(partial(Headed, name, width), f"body.{site}", image, True)


FITTED = {
    "Llama": Case(partial(small, hf.LlamaForCausalLM), "model.layers.1.mlp.up_proj"),
    "residual network": Case(residual_network, "5.first.0", 12),
    "mixture of experts": Case(
        lambda: nn.Sequential(
            nn.Embedding(WORDS, WIDTH), Experts(), Experts(), nn.Linear(WIDTH, WORDS)
        ),
        "1.mix",
    ),
    "MiniLM": pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", 384, "encoder.layer.3.intermediate.dense"
    ),
    "distilgpt2": pretrained("distilbert/distilgpt2", 768, "h.3.mlp.c_fc"),
    "DINOv2 small": pretrained("facebook/dinov2-small", 384, "encoder.layer.6.mlp.fc1", 56),
    "E5 small": pretrained("intfloat/e5-small-v2", 384, "encoder.layer.7.attention.self.value"),
    "ResNet-50": pretrained(
        "microsoft/resnet-50", 2048, "encoder.stages.1.layers.1.layer.1.convolution", 32
    ),
}
HELD_OUT = {
    "GPT-NeoX": Case(partial(small, hf.GPTNeoXForCausalLM), "gpt_neox.layers.1.attention.dense"),
    "GRU": Case(Recurrent, "inner"),
    "BERT": Case(partial(small, hf.BertForMaskedLM), "bert.encoder.layer.1.output.dense"),
    "MiniLM reranker": pretrained(
        "cross-encoder/ms-marco-MiniLM-L6-v2", 384, "encoder.layer.4.attention.self.value"
    ),
    "DistilBERT": pretrained(
        "distilbert/distilbert-base-uncased", 768, "transformer.layer.3.ffn.lin1"
    ),
    "OPT": Case(partial(small, hf.OPTForCausalLM, ffn_dim=128), "model.decoder.layers.1.fc1"),
}
CASES = FITTED | HELD_OUT


def product(module, x, weight, bias):
    if isinstance(module, nn.Conv2d):
        return functional.conv2d(x, weight, bias, module.stride, module.padding)
    return functional.linear(x, weight if isinstance(module, nn.Linear) else weight.T, bias)


def has_product(module):
    return isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D"


def in_two_halves(module, x):
    """The same product, with its sum split in two, and the bias added to the second half."""
    axis, inner = (1, 1) if x.ndim == 4 else (-1, int(isinstance(module, nn.Linear)))
    (a, b), (u, v) = x.chunk(2, axis), module.weight.chunk(2, inner)
    return product(module, a, u, None) + product(module, b, v, module.bias)


def spelled_out_norm(module, x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    normal = centred / (centred.square().mean(-1, keepdim=True) + module.eps).sqrt()
    return (normal * module.weight + module.bias).to(x.dtype)


def make_harmless(model, changes):
    for module in model.modules():
        if (
            "kernels" in changes
            and isinstance(module, hf.PreTrainedModel)
            and module._supports_sdpa
        ):
            module.set_attn_implementation("sdpa")
        if "kernels" in changes and type(module) is nn.LayerNorm:
            module.forward = partial(spelled_out_norm, module)
        if "sums" in changes and has_product(module):
            module.forward = partial(in_two_halves, module)
    if "kernels" in changes:
        model.to(memory_format=torch.channels_last)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def one_token(y, size):
    factors = torch.ones_like(y)
    factors[(1, 3) if y.ndim > 2 else 19] = 1 - size  # in an image, one feature map
    return y * factors


MODULE_FAULTS = {
    "scale": lambda y, size: y * (1 + size),
    "token": one_token,
    "backward": lambda y, size: Backward.apply(y, 1 + size),
    "noise": lambda y, size: (
        y + size * y.detach().std() * torch.randn(y.shape, generator=torch.Generator())
    ),
}


def faulty(module, fault, size, x):
    """Compute in float32, go wrong, and only then round, as a fault inside a kernel would."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    with torch.autocast("cpu", enabled=False):
        wide = (t if t is None else t.to(dtype).float() for t in (x, module.weight, module.bias))
        return MODULE_FAULTS[fault](product(module, *wide), size).to(dtype)


@cache
def built(name):
    torch.manual_seed(0)
    model = CASES[name].build()
    for module in model.modules():
        if isinstance(module, hf.PreTrainedModel):
            module.set_attn_implementation("eager")
    return model.eval() if CASES[name].pretrained else model


def train(path, name, precision, steps, harmless="", fault="", size=0.0, adam=True, **options):
    """Record a training run, and return its path."""
    case, (dtype, autocast) = CASES[name], PRECISIONS[precision]
    model = copy.deepcopy(built(name)).to(dtype)
    make_harmless(model, harmless)
    if fault in MODULE_FAULTS:
        site = model.get_submodule(case.site)
        site.forward = partial(faulty, site, fault, size)
    rate = (1e-3 if adam else 0.05) * (0.02 if case.pretrained else 1)
    settings = {
        "lr": rate * (1 + size * (fault == "rate")),
        "weight_decay": 0.01 * (1 + size * (fault == "decay")),
        "foreach": "kernels" in harmless,
    }
    kind = torch.optim.AdamW if adam else partial(torch.optim.SGD, momentum=0.9)
    optimizer = kind(model.parameters(), **settings)
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=autocast == torch.float16)
    data, samples = torch.Generator().manual_seed(1), 2 if case.pretrained else 4
    torch.manual_seed(2)
    with samerun.record(path, overwrite=True, **{"level": "full", **options}) as run:
        run.watch(model)
        for _ in range(steps):
            if case.image:
                x = torch.randn(2 * samples, 3, case.image, case.image, generator=data).to(dtype)
            else:
                x = (
                    torch.randint(WORDS, (samples, 4 * samples), generator=data)
                    + 1200 * case.pretrained
                )
            with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
                result = model(x)
            logits = (result if torch.is_tensor(result) else result[0]).float().flatten(0, -2)
            labels = (
                torch.arange(len(logits)) % WORDS if case.image else (7 * x.flatten() + 3) % WORDS
            )
            scaler.scale(functional.cross_entropy(logits, labels)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.25 * (1 + size * (fault == "clip")))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            samerun.step()
    return path
