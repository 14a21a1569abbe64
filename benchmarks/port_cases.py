"""Ports for `ports.py`. Each case builds a reference and its port, and says how each is run."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn import functional


class Port(NamedTuple):
    """`sites` maps the port's modules that get a fault to the reference's that are to be blamed."""

    reference: nn.Module
    run_reference: Callable
    port: nn.Module
    run_port: Callable
    sites: dict[str, tuple[str, ...]]


def same(*names):
    return {name: (name,) for name in names}


def data(model, x):
    return x.to(next(model.parameters()).dtype)


def streamed_recurrence():
    """A GRU over a whole sequence, against a cell that is called frame by frame."""

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.gru = nn.Linear(12, 32), nn.GRU(32, 48, batch_first=True)
            self.head = nn.Linear(48, 10)

        def forward(self, x):
            return self.head(self.gru(self.front(x))[0])

    class Streamed(nn.Module):
        def __init__(self, whole):
            super().__init__()
            self.pre, self.cell, self.post = whole.front, nn.GRUCell(32, 48), whole.head
            self.cell.load_state_dict({k[:-3]: v for k, v in whole.gru.state_dict().items()})
            self.state = None

        def forward(self, frame):
            self.state = self.cell(self.pre(frame), self.state)
            return self.post(self.state)

    whole, x = Whole(), torch.randn(3, 9, 12)
    return Port(
        whole, lambda m: m(x), Streamed(copy.deepcopy(whole)),
        lambda m: [m(frame) for frame in data(m, x).unbind(1)],
        {"pre": ("front",), "cell": ("gru",), "post": ("head",)},
    )  # fmt: skip


def stacked_experts():
    """Softly weighted experts in a loop, against one einsum over their stacked weights."""

    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.gate = nn.LayerNorm(32), nn.Linear(32, 4)
            self.experts = nn.ModuleList(nn.Linear(32, 40, bias=False) for _ in range(4))
            self.down = nn.Linear(40, 32)

        def forward(self, x):
            shares = self.gate(h := self.norm(x)).softmax(-1)
            each = (shares[..., [n]] * expert(h).tanh() for n, expert in enumerate(self.experts))
            return x + self.down(sum(each))

    class Stacked(nn.Module):
        def __init__(self, looped):
            super().__init__()
            self.ln, self.router, self.out = looped.norm, looped.gate, looped.down
            self.weights = nn.Parameter(torch.stack([e.weight.T for e in looped.experts]))

        def forward(self, x):
            each = torch.einsum("td,edf->tef", h := self.ln(x), self.weights).tanh()
            return x + self.out((self.router(h).softmax(-1)[..., None] * each).sum(1))

    looped, x = nn.Sequential(Looped(), Looped()), torch.randn(2, 11, 32)
    port = nn.Sequential(*map(Stacked, copy.deepcopy(looped)))
    sites = {"0.ln": ("0.norm",), "1.router": ("1.gate",), "0.out": ("0.down",), "1": ("1",)}
    return Port(looped, lambda m: m(x), port, lambda m: m(data(m, x).flatten(0, 1)), sites)


def folded_batch_norm():
    """Convolutions with batch norm, against the folded form that is deployed one image a call."""
    layers = []
    for before, after in ((3, 12), (12, 16), (16, 16)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), norm := nn.BatchNorm2d(after), nn.ReLU()]
        for tensor in (norm.running_var, norm.weight.data):
            tensor.uniform_(0.5, 1.5)
        norm.running_mean.normal_(0, 0.2)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 9, 12)).eval()
    fold = nn.utils.fuse_conv_bn_eval
    folded = [m for n in (0, 3, 6) for m in (fold(net[n], net[n + 1]), nn.ReLU())]
    port, x = nn.Sequential(*folded, *copy.deepcopy(net[9:])), torch.randn(4, 3, 24, 24)
    sites = {"0": ("0", "1"), "2": ("3", "4"), "3": ("5",), "7": ("10",)}
    return Port(net, lambda m: m(x), port, lambda m: [m(i[None]) for i in data(m, x)], sites)


def language_model(kind, **more):
    config = kind.config_class(
        vocab_size=60, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, initializer_range=0.08, **more,
    )  # fmt: skip
    return kind(config).eval()


def left_padding():
    """Prompts one at a time, against a batch that is padded on the left."""
    net = language_model(hf.Qwen2ForCausalLM, num_key_value_heads=2)
    prompts = [torch.randint(1, 60, (length,)) for length in (3, 11, 7)]
    ids = nn.utils.rnn.pad_sequence(prompts, True, padding_side="left")
    mask = (ids != 0).long()
    sites = same("model.layers.0.mlp.up_proj", "model.layers.1.self_attn.o_proj", "model.norm")
    return Port(
        net, lambda m: [m(p[None]) for p in prompts], copy.deepcopy(net),
        lambda m: m(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)), sites,
    )  # fmt: skip


def packed_sequences():
    """A padded batch, against its sequences packed end to end under a block-diagonal mask."""
    net = language_model(hf.GPTNeoXForCausalLM)
    texts = [torch.randint(1, 60, (length,)) for length in (9, 4, 12)]
    ids = nn.utils.rnn.pad_sequence(texts, True)
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    owner = (positions == 0).cumsum(0)
    mask = (owner[:, None] == owner).tril()[None, None]
    layer = "gpt_neox.layers"
    sites = same(f"{layer}.0.attention.query_key_value", f"{layer}.1.mlp.act", "gpt_neox.embed_in")
    return Port(
        net, lambda m: m(ids, attention_mask=(ids != 0).long()), copy.deepcopy(net),
        lambda m: m(torch.cat(texts)[None], attention_mask=mask, position_ids=positions[None]),
        sites,
    )  # fmt: skip


def reordered_heads():
    """torch's attention layer, against separate projections with heads and neurons reordered."""

    class Spelled(nn.Module):
        def __init__(self, layer):
            super().__init__()
            heads, neurons = torch.arange(32).view(4, 8)[[2, 0, 3, 1]].ravel(), torch.randperm(48)
            attention, self.one, self.two = layer.self_attn, layer.norm1, layer.norm2
            parts = zip(
                attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
            )
            self.q, self.k, self.v = (linear(w[heads], b[heads]) for w, b in parts)
            self.o = linear(attention.out_proj.weight[:, heads], attention.out_proj.bias)
            self.up = linear(layer.linear1.weight[neurons], layer.linear1.bias[neurons])
            self.down = linear(layer.linear2.weight[:, neurons], layer.linear2.bias)

        def forward(self, x):
            q, k, v = (m(x).unflatten(-1, (4, 8)).transpose(1, 2) for m in (self.q, self.k, self.v))
            mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = self.one(x + self.o(mixed))
            return self.two(x + self.down(self.up(x).relu()))

    def linear(weight, bias):
        made = nn.Linear(*weight.shape[::-1])
        made.load_state_dict({"weight": weight, "bias": bias})
        return made

    net = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 48, 0.0) for _ in range(2)))
    port, x = nn.Sequential(*map(Spelled, copy.deepcopy(net))), torch.randn(10, 3, 32)
    sites = {
        "0.o": ("0.self_attn",),
        "1.up": ("1.linear1",),
        "1.down": ("1.linear2",),
        "0.two": ("0.norm2",),
    }
    return Port(net, lambda m: m(x), port, lambda m: m(data(m, x).transpose(0, 1)), sites)


def decoded_translation():
    """An encoder-decoder with the whole target at once, against decoding it token by token."""
    config = hf.T5Config(vocab_size=60, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    net, source, target = (
        hf.T5ForConditionalGeneration(config).eval(),
        *torch.randint(1, 60, (2, 2, 9)),
    )

    def decode(model):
        cache = None
        for token in target[:, :6].split(1, dim=1):
            cache = model(source, decoder_input_ids=token, cache=cache).cache

    sites = same(
        "encoder.block.1.layer.1.DenseReluDense.wi", "decoder.block.0.layer.1.EncDecAttention.o",
        "decoder.final_layer_norm",
    )  # fmt: skip
    whole = lambda m: m(source, decoder_input_ids=target[:, :6])  # noqa: E731
    return Port(net, whole, copy.deepcopy(net), decode, sites)


def looped_cell():
    """An LSTM's last state, against a loop over a cell, sequence first."""

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = nn.Embedding(20, 16), nn.LSTM(16, 40, batch_first=True)
            self.head = nn.Linear(40, 12)

        def forward(self, ids):
            return self.head(self.lstm(self.table(ids))[1][0][-1])

    class Loop(nn.Module):
        def __init__(self, whole):
            super().__init__()
            self.words, self.cell, self.out = whole.table, nn.LSTMCell(16, 40), whole.head
            self.cell.load_state_dict({k[:-3]: v for k, v in whole.lstm.state_dict().items()})

        def forward(self, ids, state=None):
            for column in ids:
                state = self.cell(self.words(column), state)
            return self.out(state[0])

    whole, ids = Whole(), torch.randint(20, (5, 7))
    sites = {"words": ("table",), "out": ("head",)}
    return Port(whole, lambda m: m(ids), Loop(copy.deepcopy(whole)), lambda m: m(ids.T), sites)


def pointwise_chunks():
    """Pointwise convolutions over a signal, against linear layers on its chunks."""
    net = nn.Sequential(nn.Conv1d(6, 24, 1), nn.GELU(), nn.Conv1d(24, 10, 1))
    port, x = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 10)), torch.randn(2, 6, 20)
    port.load_state_dict({name: w.squeeze(-1) for name, w in net.state_dict().items()})
    chunks = lambda m: [m(chunk) for chunk in data(m, x).mT.split(5, 1)]  # noqa: E731
    return Port(net, lambda m: m(x), port, chunks, same("0", "1"))


def removed_weight_norm():
    """An upsampler with weight norm, against its plain weights in a shuffled batch."""
    port = nn.Sequential(
        nn.Conv1d(8, 16, 3, padding=1), nn.LeakyReLU(), nn.ConvTranspose1d(16, 12, 4, 2, 1),
        nn.LeakyReLU(), nn.Conv1d(12, 1, 5, padding=2), nn.Tanh(),
    )  # fmt: skip
    net, x = copy.deepcopy(port), torch.randn(3, 8, 30)
    for layer in net[::2]:
        nn.utils.parametrizations.weight_norm(layer)
    return Port(net, lambda m: m(x), port, lambda m: m(data(m, x).roll(1, 0)), same("0", "2", "4"))


def repeated_heads():
    """Grouped-query attention, against plain attention whose keys and values are copies."""
    net = language_model(hf.MistralForCausalLM, num_key_value_heads=2, head_dim=16)
    port = language_model(hf.MistralForCausalLM, num_key_value_heads=4, head_dim=16)
    weights, ids = net.state_dict(), torch.randint(60, (2, 10))
    for name in [name for name in weights if name.endswith(("k_proj.weight", "v_proj.weight"))]:
        weights[name] = weights[name].view(2, 16, 64).repeat_interleave(2, 0).flatten(0, 1)
    port.load_state_dict(weights)
    sites = same(*(f"model.layers.1.self_attn.{name}_proj" for name in "qvo"))
    return Port(net, lambda m: m(ids), port, lambda m: m(ids), sites)


FITTED = [stacked_experts, folded_batch_norm, reordered_heads, decoded_translation]
"""These led to changes in the alignment."""
HELD_OUT = [
    streamed_recurrence, left_padding, packed_sequences, looped_cell, pointwise_chunks,
    removed_weight_norm, repeated_heads,
]  # fmt: skip
CASES = FITTED + HELD_OUT
