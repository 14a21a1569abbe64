"""The healthy trainings and planted faults of `health.py`. The answers are model-labelled."""

from dataclasses import dataclass, field
from functools import partial

import fault_cases
import torch
import transformers as hf
from fault_cases import WIDTH, WORDS, Backward, Case, small
from torch import nn
from torch.nn import functional

import samerun

CASES = fault_cases.CASES | {
    "Phi": Case(partial(small, hf.PhiForCausalLM), "model.layers.0.mlp.fc2"),
    "ELECTRA": Case(
        partial(small, hf.ElectraForMaskedLM), "electra.encoder.layer.0.attention.self.value"
    ),
}
AT = 4
"""The step in which a fault starts, unless it is there from the first."""


class Masked(nn.Module):
    """Masks of -inf in a buffer, an argument, the scores and the logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.softmax, self.head = nn.Softmax(-1), nn.Linear(WIDTH, WORDS + 8)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(16))

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        hidden = self.layer(self.softmax(q @ k.mT / 8 + self.causal) @ v, self.causal)
        return self.head(hidden).masked_fill(torch.arange(WORDS + 8) >= WORDS, -torch.inf)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Routed(nn.Module):
    """The last expert never gets a token. It is skipped, called with none, or weighted by 0."""

    def __init__(self, how):
        super().__init__()
        self.how, self.embed, self.gate = how, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WORDS) for _ in range(4))

    def forward(self, ids):
        x = self.embed(ids).flatten(0, 1)
        share, chosen = (self.gate(x) - torch.tensor([0, 0, 2, 99])).softmax(-1).max(-1)
        total = torch.zeros(len(x), WORDS)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            if self.how == "dense":
                total = total + expert(x) * (share * (chosen == number))[:, None]
            elif len(rows) or self.how == "empty":
                total = total.index_add(0, rows, expert(x[rows]) * share[rows, None])
        return total


def with_lora(model):
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name in ("q_proj", "v_proj", "query", "value"):
            if isinstance(getattr(parent, name, None), nn.Linear):
                setattr(parent, name, LoRA(getattr(parent, name)))


def freeze_half(model):
    parameters = list(model.parameters())
    for parameter in parameters[: len(parameters) // 2]:
        parameter.requires_grad_(False)


def with_checkpoints(model):
    model.gradient_checkpointing_enable()


@dataclass
class Training:
    """A model's name in `CASES` or a function that builds one, and how it is trained."""

    model: object
    steps: int = 12
    prepare: object = None
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    scale: float | None = None
    adam: bool = True
    warm_up: int = 0
    accumulate: int = 1
    evaluate: bool = False
    settings: dict = field(default_factory=dict)


HEALTHY = {
    "masks of -inf": Training(Masked),
    "masks of -inf, a GradScaler": Training(Masked, 20, autocast=torch.float16, scale=2.0**26),
    "Llama, a GradScaler": Training("Llama", 20, autocast=torch.float16, scale=2.0**26),
    "Llama, LoRA, warm-up from 0": Training("Llama", prepare=with_lora, warm_up=8),
    "Llama, checkpoints": Training("Llama", prepare=with_checkpoints, accumulate=2),
    "Llama, 300 steps": Training("Llama", 300, warm_up=50, settings={"lr": 3e-3}),
    "residual network, frozen layers": Training("residual network", prepare=freeze_half),
    "residual network, SGD": Training("residual network", 100, adam=False, evaluate=True),
    "experts that are skipped": Training(partial(Routed, "skip"), evaluate=True),
    "experts given no rows": Training(partial(Routed, "empty")),
    "experts weighted by 0": Training(partial(Routed, "dense")),
    "MiniLM, warm-up from 0": Training("MiniLM", 8, warm_up=1000),
    "MiniLM, LoRA": Training("MiniLM", 8, prepare=with_lora),
    "distilgpt2": Training("distilgpt2", 6),
    "DINOv2 small, SGD": Training("DINOv2 small", 6, adam=False),
}
HEALTHY_HELD_OUT = {
    "GPT-NeoX, bf16 autocast": Training("GPT-NeoX", autocast=torch.bfloat16),
    "GRU, 300 steps of SGD": Training("GRU", 300, adam=False, evaluate=True),
    "BERT, a GradScaler": Training("BERT", 20, autocast=torch.float16, scale=2.0**26, accumulate=2),
    "BERT, SGD, warm-up from 0": Training("BERT", adam=False, warm_up=100),
    "OPT, LoRA": Training("OPT", prepare=with_lora, warm_up=3),
    "E5 small, frozen layers": Training("E5 small", 6, prepare=freeze_half),
    "ResNet-50, SGD": Training("ResNet-50", 6, adam=False),
}


@dataclass
class Fault:
    """What goes wrong at a model's site, and the symptom that should lead the report."""

    kind: str
    phase: str
    step: int = AT
    output: object = None
    """Changes the site's output, from `step` on or, for a spike, in that step."""
    before_step: object = None
    """Is given the site and the optimizer, once."""
    groups: object = None
    """Gives the optimizer's groups, from the site's parameters and the others."""
    training: dict = field(default_factory=dict)


def one_nan(y):
    return y + torch.zeros(y.numel()).index_fill(0, torch.tensor(5), torch.nan).view_as(y).to(
        y.dtype
    )


def spoil_weight(site, _):
    site.weight.data.view(-1)[3] = torch.nan


def spoil_state(site, optimizer):
    optimizer.state[site.weight]["exp_avg_sq"].neg_()


def in_bfloat16(site, _):
    site.to(torch.bfloat16)
    site.register_forward_pre_hook(lambda _, given: given[0].bfloat16())
    site.register_forward_hook(lambda _, given, result: result.float())


def without_its_weights(site, _):
    forward, copies = site.forward, {k: v.detach() for k, v in site.named_parameters()}

    def bypass(x):
        own, site._parameters = site._parameters, {**site._parameters, **copies}
        try:
            return forward(x)
        finally:
            site._parameters = own

    site.forward = bypass


def own_rate(rate, own, others):
    return [{"params": own, "lr": rate}, {"params": others}]


SCALED = {"autocast": torch.float16, "scale": 1024.0}
FAULTS = {
    "root of a negative number": Fault("nonfinite", "forward", output=lambda y: y.sqrt()),
    "one NaN, in the first step": Fault("nonfinite", "forward", 0, one_nan),
    "log of zero": Fault("nonfinite", "forward", output=lambda y: y.relu().log()),
    "exp overflows": Fault("nonfinite", "forward", output=lambda y: (y / y.std() * 60).exp()),
    "float16 overflows under a GradScaler": Fault(
        "nonfinite", "forward", output=lambda y: y / y.std() * 6e4, training=SCALED
    ),
    "slope of a root at zero": Fault(
        "nonfinite", "backward", output=lambda y: y + (y - y.detach()).abs().sqrt()
    ),
    "the branch that where leaves out": Fault(
        "nonfinite", "backward", output=lambda y: torch.where(y > 0, y.sqrt(), y)
    ),
    "a GradScaler that never recovers": Fault(
        "nonfinite", "backward", output=lambda y: torch.where(y > 0, y.sqrt(), y),
        training={"autocast": torch.float16, "scale": 2.0},
    ),
    "a damaged weight": Fault("nonfinite", "forward", 0, before_step=spoil_weight),
    "a negative second moment": Fault("nonfinite", "update", before_step=spoil_state),
    "left out of the optimizer": Fault("not_optimized", "update", 0, groups=lambda _, rest: rest),
    "bfloat16 weights": Fault(
        "lost_update", "update", 0, before_step=in_bfloat16, groups=partial(own_rate, 2e-6)
    ),
    "a rate of 1e-13": Fault("lost_update", "update", 0, groups=partial(own_rate, 1e-13)),
    "a detached output": Fault("no_gradient", "backward", 0, output=lambda y: y.detach()),
    "detached weights": Fault("no_gradient", "backward", 0, before_step=without_its_weights),
    "an activation 50 times too large": Fault("spike", "forward", output=lambda y: y * 50),
    "a gradient 100 times too large": Fault(
        "spike", "backward", output=lambda y: Backward.apply(y, 100)
    ),
}  # fmt: skip


def train(path, training, fault=None):
    """Record a training's digests, and return the run's path."""
    case = CASES.get(training.model)
    torch.manual_seed(0)
    model = case.build() if case else training.model()
    model.to(training.dtype).train()
    if training.prepare:
        training.prepare(model)
    site, now = fault and model.get_submodule(case.site), [0]
    groups = list(model.parameters())
    if fault and fault.groups:
        own = list(site.parameters())
        groups = fault.groups(own, [p for p in groups if all(p is not q for q in own)])
    if fault and fault.output:
        forward = site.forward

        def faulty(x):
            due = now[0] == fault.step or (now[0] > fault.step and fault.kind != "spike")
            return fault.output(forward(x)) if due else forward(x)

        site.forward = faulty
    rate = (1e-3 if training.adam else 0.05) * (0.02 if case and case.pretrained else 1)
    kind = torch.optim.AdamW if training.adam else partial(torch.optim.SGD, momentum=0.9)
    optimizer = kind(groups, **{"lr": rate, **training.settings})
    rates = [group["lr"] for group in optimizer.param_groups]
    scaler = torch.amp.GradScaler("cpu", training.scale or 1, enabled=bool(training.scale))
    with samerun.record(path, overwrite=True, level="digest") as run:
        run.watch(model)
        for now[0] in range(training.steps):
            if fault and fault.before_step and now[0] == fault.step:
                fault.before_step(site, optimizer)
            for group, full in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = full * min(now[0] / training.warm_up, 1) if training.warm_up else full
            for _ in range(training.accumulate):
                scaler.scale(loss_of(model, case, training)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if training.evaluate and now[0] % 5 == 4:
                with torch.no_grad():
                    loss_of(model.eval(), case, training)
                model.train()
            samerun.step()
    return path


def loss_of(model, case, training):
    pretrained = bool(case and case.pretrained)
    if case and case.image:
        x = torch.randn(4, 3, case.image, case.image).to(training.dtype)
    else:
        x = torch.randint(WORDS, (4 - 2 * pretrained, 16)) + 1200 * pretrained
    with torch.autocast("cpu", training.autocast or torch.bfloat16, bool(training.autocast)):
        result = model(x)
    logits = (result if torch.is_tensor(result) else result[0]).float().flatten(0, -2)
    labels = torch.arange(len(logits)) if x.is_floating_point() else 7 * x.flatten() + 3
    return functional.cross_entropy(logits, labels % WORDS)
