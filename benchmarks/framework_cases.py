"""A small transformer and a convolutional network in torch, and their ports to each JAX library.

A port uses its library's own layers, other names, and the mistakes that `fault` names.
"""

from typing import Any

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

HEADS = 4

FAULTS = {
    "transformer": {
        "default epsilon": "blocks.0.norm1",
        "tanh GELU": "blocks.1.mlp",
        "no attention scale": "blocks.0.attn",
        "no causal mask": "blocks.1.attn",
        "heads split the other way": "blocks.1.attn",
        "square weight not transposed": "blocks.0.attn.proj",
        "bias not loaded": "blocks.1.mlp.fc2",
        "residual after the norm": "blocks.1",
        "positions from 1": "",
        "head scaled by 0.1%": "head",
    },
    "convnet": {
        "SAME padding": "stem",
        "BatchNorm epsilon": "block.norm",
        "variance not loaded": "norm",
        "kernel flipped": "block.conv",
        "no shortcut": "block",
        "leaky ReLU": "",
        "average for max pool": "",
        "height and width swapped": "stem",
    },
}
"""Each fault's right answer, as a path in the torch model. They are model-labelled."""


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.fc2(nn.functional.gelu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, width=32, depth=2, length=12, words=50):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(words, width), nn.Embedding(length + 1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.block, self.head = Residual(), nn.Linear(8, 10)

    def forward(self, x):
        x = self.block(self.norm(self.stem(x)).relu())
        return self.head(nn.functional.max_pool2d(x, 2).mean((2, 3)))


def original(name, **sizes):
    """Return a torch model whose norms are not as fresh ones are, and a batch for it."""
    torch.manual_seed(0)
    model = (Transformer if name == "transformer" else Convnet)(**sizes).eval()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
            for tensor in module.state_dict().values():
                if tensor.ndim:
                    tensor.add_(torch.rand_like(tensor) / 2)
    return model, torch.randint(50, (3, 12)) if name == "transformer" else torch.randn(3, 3, 12, 12)


def fixed(array):
    return lambda *_, **__: jnp.asarray(array)


class Linen:
    """Makes a library's layers from arrays in torch's layout."""

    channels = -1

    def module(self, name, call, **parts):
        fields = {"__annotations__": dict.fromkeys(parts, Any), "__call__": call}
        return type(name, (linen.Module,), fields)(**parts)

    def linear(self, w, b):
        return linen.Dense(len(b), kernel_init=fixed(w.T), bias_init=fixed(b))

    def embedding(self, w):
        return linen.Embed(*w.shape, embedding_init=fixed(w))

    def layer_norm(self, w, b, eps):
        return linen.LayerNorm(eps, scale_init=fixed(w), bias_init=fixed(b))

    def conv(self, w, b, stride, padding):
        kernel = fixed(w.transpose(2, 3, 1, 0))
        return linen.Conv(len(b), (3, 3), stride, padding, kernel_init=kernel, bias_init=fixed(b))

    def batch_norm(self, w, b, mean, var, eps):
        self.statistics = [*getattr(self, "statistics", []), {"mean": mean, "var": var}]
        return linen.BatchNorm(True, epsilon=eps, scale_init=fixed(w), bias_init=fixed(b))

    def at(self, layer, x, state=None):
        return layer(x)

    def finish(self, model, x):
        """Return the model, its weights, and a function of those and a batch."""
        variables = jax.jit(model.init)(jax.random.key(0), x)
        if "batch_stats" in variables:
            first, second = self.statistics
            variables["batch_stats"] = {"bn": first, "res": {"bn": second}}
        return model, variables, jax.jit(model.apply)


class Nnx(Linen):
    def module(self, name, call, **parts):
        made = type(name, (nnx.Module,), {"__call__": call})()
        for key, part in parts.items():
            setattr(made, key, part)
        return made

    def linear(self, w, b):
        return nnx.Linear(*w.T.shape, kernel_init=fixed(w.T), bias_init=fixed(b), rngs=nnx.Rngs(0))

    def embedding(self, w):
        return nnx.Embed(*w.shape, embedding_init=fixed(w), rngs=nnx.Rngs(0))

    def layer_norm(self, w, b, eps):
        inits = {"scale_init": fixed(w), "bias_init": fixed(b)}
        return nnx.LayerNorm(len(w), epsilon=eps, **inits, rngs=nnx.Rngs(0))

    def conv(self, w, b, stride, padding):
        inits = {"kernel_init": fixed(w.transpose(2, 3, 1, 0)), "bias_init": fixed(b)}
        return nnx.Conv(
            w.shape[1], len(b), (3, 3), stride, padding=padding, **inits, rngs=nnx.Rngs(0)
        )

    def batch_norm(self, w, b, mean, var, eps):
        norm = nnx.BatchNorm(len(w), use_running_average=True, epsilon=eps, rngs=nnx.Rngs(0))
        for variable, value in zip(
            (norm.scale, norm.bias, norm.mean, norm.var), (w, b, mean, var), strict=True
        ):
            variable.set_value(jnp.asarray(value))
        return norm

    def finish(self, model, x):
        return model, model, nnx.jit(lambda model, x: model(x))


class Equinox:
    """Its layers take one sample, and one token."""

    channels = 0
    key = jax.random.key(0)

    def module(self, name, call, **parts):
        fields = {"__annotations__": dict.fromkeys(parts, Any), "__call__": call}
        return type(name, (eqx.Module,), fields)(**parts)

    def _loaded(self, layer, w, b):
        return eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, (w, b))

    def linear(self, w, b):
        return self._loaded(eqx.nn.Linear(*w.T.shape, key=self.key), w, b)

    def embedding(self, w):
        return eqx.nn.Embedding(weight=jnp.asarray(w))

    def layer_norm(self, w, b, eps):
        return self._loaded(eqx.nn.LayerNorm(len(w), eps), w, b)

    def conv(self, w, b, stride, padding):
        layer = eqx.nn.Conv2d(w.shape[1], len(b), 3, stride, padding, key=self.key)
        return self._loaded(layer, w, b[:, None, None])

    def batch_norm(self, w, b, mean, var, eps):
        norm = eqx.nn.BatchNorm(len(w), "batch", eps, inference=True, mode="ema")
        norm = eqx.tree_at(lambda norm: norm.ema_state_index.init, norm, (mean, var))
        return self._loaded(norm, w, b)

    def at(self, layer, x, state=None):
        if isinstance(layer, eqx.nn.BatchNorm):
            return layer(x, state)[0]
        return jax.vmap(layer)(x) if x.ndim == 2 or x.dtype == jnp.int32 else layer(x)

    def finish(self, model, x):
        state = eqx.nn.State(model)
        return model, model, eqx.filter_jit(lambda model, x: jax.vmap(model, (0, None))(x, state))


LIBRARIES = {"Linen": Linen, "NNX": Nnx, "Equinox": Equinox}


def port_transformer(kit, w, fault):
    at = kit.at

    def pair(path):
        return w[f"{path}.weight"], w[f"{path}.bias"]

    def layer(number):
        path = f"blocks.{number}"

        def wrong(name):
            return fault == name and FAULTS["transformer"][name].startswith(path)

        def attend(self, x):
            qkv = at(self.to_qkv, x).reshape(*x.shape[:-1], 3, -1)
            q, k, v = (qkv[..., part, :].reshape(*x.shape[:-1], HEADS, -1) for part in range(3))
            if wrong("heads split the other way"):
                q = q.reshape(*x.shape[:-1], -1, HEADS).swapaxes(-1, -2)
            scale, causal = (
                1.0 if wrong("no attention scale") else None,
                not wrong("no causal mask"),
            )
            mixed = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal)
            return at(self.to_out, mixed.reshape(x.shape))

        def feed(self, x):
            return at(self.down, jax.nn.gelu(at(self.up, x), wrong("tanh GELU")))

        def both(self, x):
            normed = at(self.pre, x)
            x = (normed if wrong("residual after the norm") else x) + self.mixer(normed)
            return x + self.ffn(at(self.post, x))

        out, (down, bias) = pair(f"{path}.attn.proj"), pair(f"{path}.mlp.fc2")
        out = (out[0].T, out[1]) if wrong("square weight not transposed") else out
        return kit.module(
            "Layer", both,
            pre=kit.layer_norm(*pair(f"{path}.norm1"), 1e-6 if wrong("default epsilon") else 1e-5),
            mixer=kit.module(
                "Mixer", attend, to_qkv=kit.linear(*pair(f"{path}.attn.qkv")),
                to_out=kit.linear(*out),
            ),
            post=kit.layer_norm(*pair(f"{path}.norm2"), 1e-5),
            ffn=kit.module(
                "Ffn", feed, up=kit.linear(*pair(f"{path}.mlp.fc1")),
                down=kit.linear(down, 0 * bias if wrong("bias not loaded") else bias),
            ),
        )  # fmt: skip

    depth = sum(name.endswith("norm1.weight") for name in w)

    def whole(self, ids, state=None):
        x = at(self.wte, ids) + at(
            self.wpe, jnp.arange(ids.shape[-1]) + (fault == "positions from 1")
        )
        for number in range(depth):
            x = getattr(self, f"h{number}")(x)
        return at(self.logits, at(self.final, x))

    head, bias = pair("head")
    return kit.module(
        "Lm", whole, wte=kit.embedding(w["tokens.weight"]),
        wpe=kit.embedding(w["positions.weight"]),
        **{f"h{number}": layer(number) for number in range(depth)},
        final=kit.layer_norm(*pair("norm"), 1e-5),
        logits=kit.linear(head * np.float32(1.001 if fault == "head scaled by 0.1%" else 1), bias),
    )  # fmt: skip


def port_convnet(kit, w, fault):
    def norm(path, eps=1e-5, loaded=True):
        scale, bias, mean, var = (
            w[f"{path}.{n}"] for n in ("weight", "bias", "running_mean", "running_var")
        )
        return kit.batch_norm(scale, bias, mean, var if loaded else np.ones_like(var), eps)

    def residual(self, x, state=None):
        y = jax.nn.relu(kit.at(self.bn, self.conv(x), state))
        return y if fault == "no shortcut" else x + y

    def whole(self, x, state=None):
        x = jax.nn.leaky_relu(kit.at(self.bn, self.first(x), state), 0.01 * (fault == "leaky ReLU"))
        x = jnp.moveaxis(self.res(x, state), kit.channels, -1)
        x = x.reshape(*x.shape[:-3], 3, 2, 3, 2, 8)
        x = x.mean((-2, -4)) if fault == "average for max pool" else x.max((-2, -4))
        return self.classify(x.mean((-2, -3)))

    stem, inner, one = w["stem.weight"], w["block.conv.weight"], ((1, 1), (1, 1))
    stem = stem.swapaxes(2, 3) if fault == "height and width swapped" else stem
    inner = inner[:, :, ::-1, ::-1] if fault == "kernel flipped" else inner
    return kit.module(
        "Cnn", whole,
        first=kit.conv(stem, w["stem.bias"], 2, "SAME" if fault == "SAME padding" else one),
        bn=norm("norm", loaded=fault != "variance not loaded"),
        res=kit.module(
            "Res", residual, conv=kit.conv(inner, w["block.conv.bias"], 1, one),
            bn=norm("block.norm", 1e-3 if fault == "BatchNorm epsilon" else 1e-5),
        ),
        classify=kit.linear(w["head.weight"], w["head.bias"]),
    )  # fmt: skip


def port(library, model, batch, fault=None):
    """Return the ported model, its weights, a function of those and a batch, and the batch."""
    kit, x = LIBRARIES[library](), batch.numpy()
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    if isinstance(model, Convnet):
        x = x.transpose(0, 2, 3, 1) if kit.channels else x
        return *kit.finish(port_convnet(kit, weights, fault), x), x
    return *kit.finish(port_transformer(kit, weights, fault), x), x
