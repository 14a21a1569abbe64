"""Port a small convolutional network from torch to Keras, and check the port.

The port has one mistake: it keeps Keras's default epsilon for batch normalisation, which is not
torch's. `--mended` sets it.
"""

import argparse
from collections import OrderedDict

import keras
import torch
from torch import nn

import samerun

# Keras keeps channels last, and has other names and layouts for its weights.
RENAME = {
    "": {"axes": [0, 3, 1, 2]},
    "conv.kernel": {"to": "conv.weight", "axes": [3, 2, 0, 1]},
    "head.kernel": {"to": "head.weight", "axes": [1, 0]},
    "norm.gamma": "norm.weight",
    "norm.beta": "norm.bias",
    "norm.moving_mean": "norm.running_mean",
    "norm.moving_variance": "norm.running_var",
}


class Mean(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


def port(original, epsilon):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 3, name="conv"),
            layers.BatchNormalization(epsilon=epsilon, name="norm"),
            layers.ReLU(name="act"),
            layers.GlobalAveragePooling2D(name="pool"),
            layers.Dense(2, name="head"),
        ]
    )
    weights = {key: tensor.numpy() for key, tensor in original.state_dict().items()}
    norm = [weights[f"norm.{key}"] for key in ("weight", "bias", "running_mean", "running_var")]
    conv = [weights["conv.weight"].transpose(2, 3, 1, 0), weights["conv.bias"]]
    model.set_weights([*conv, *norm, weights["head.weight"].T, weights["head.bias"]])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mended", action="store_true")
    epsilon = 1e-5 if parser.parse_args().mended else 1e-3

    torch.manual_seed(0)
    parts = OrderedDict(
        conv=nn.Conv2d(3, 4, 3),
        norm=nn.BatchNorm2d(4),
        act=nn.ReLU(),
        pool=Mean(),
        head=nn.Linear(4, 2),
    )
    original, images = nn.Sequential(parts).eval(), torch.randn(2, 3, 8, 8)
    with samerun.record("runs/torch", overwrite=True) as run, torch.no_grad():
        run.watch(original)(images)
    ported = port(original, epsilon)
    with samerun.record("runs/keras", overwrite=True) as run:
        run.watch(ported)(images.permute(0, 2, 3, 1).numpy())

    print(
        samerun.compare("runs/torch", "runs/keras", rename=RENAME, ignore="*.num_batches_tracked")
    )


if __name__ == "__main__":
    main()
