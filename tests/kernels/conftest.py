"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter. They have a
process of their own (`make test-kernels`), since torch behaves differently once Triton is there."""

import os

import pytest
import torch

from samerun.adapters.torch import arrays

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    # The interpreter computes with NumPy, which reports the overflows that the kernels look for.
    for item in items:
        item.add_marker(
            pytest.mark.filterwarnings("ignore:(overflow|invalid value):RuntimeWarning")
        )


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def on_device(device, monkeypatch):
    """Return a function after which recordings take `device` for an accelerator."""
    return lambda: monkeypatch.setattr(arrays, "DEVICES", {device.type})
