import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_sample_image

from samerun.report.diff.images import image_pair

PHOTO = load_sample_image("china.jpg")
NORMALISED = np.moveaxis(PHOTO / np.float32(58) - 2, -1, 0)
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.normal(size=(3, 32, 64)) + 5 * RANDOM.normal(size=64) + RANDOM.normal(size=(32, 1))
DISTANCES = -np.abs(np.arange(32.0) - np.arange(32)[:, None]) / 8


def shown(tensor, kind):
    found = image_pair(tensor, tensor // 2, (0,) * tensor.ndim, kind)
    return found and found["heat"]["size"]


@pytest.mark.parametrize(
    ("tensor", "kind", "size"),
    [
        (PHOTO, "value", (143, 214)),
        (PHOTO[..., 0], "value", (143, 214)),
        (NORMALISED, "output", (143, 214)),
        (NORMALISED[None, :, ::16, ::16], "input", (27, 40)),
        (load_digits().images[:4, None] / 16, "input", (8, 8)),
        (RANDOM.integers(0, 256, (2, 8, 9, 4), np.uint8), "input", (8, 9)),
    ],
    ids=["bytes", "grey", "normalised", "thumbnail", "digits", "noise in bytes"],
)
def test_images_are_shown(tensor, kind, size):
    assert shown(tensor, kind) == size


@pytest.mark.parametrize(
    ("tensor", "kind"),
    [
        (TOKENS, "output"),
        (TOKENS[None], "output"),
        (np.moveaxis(TOKENS, 0, -1)[None], "output"),
        (RANDOM.random((3, 32, 64)), "output"),
        (torch.tensor(DISTANCES).softmax(-1).expand(2, 3, 32, 32).numpy(), "output"),
        (np.triu(np.full((2, 1, 32, 32), -1e9), 1), "input"),
        (RANDOM.integers(0, 256, (16, 32), np.uint8), "input"),
        (PHOTO.astype(np.int64), "input"),
        (NORMALISED[None], "parameter"),
        (NORMALISED[None], "input_gradient"),
        (RANDOM.random((2, 16, 8, 8)), "output"),
    ],
    ids=[
        "three sequences", "three heads", "three features", "gates", "attention", "mask",
        "tokens in bytes", "indices", "weight", "gradient", "feature maps",
    ],
)  # fmt: skip
def test_other_tensors_of_that_shape_are_not(tensor, kind):
    assert shown(tensor, kind) is None
