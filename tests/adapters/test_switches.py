import functools

import pytest
import torch

import samerun
from samerun.adapters.switches import switches

CHANGES = {
    "cudnn.rnn.fp32_precision": "ieee",
    "mkldnn.matmul.fp32_precision": "bf16",
    "mkldnn.conv.fp32_precision": "bf16",
    "cuda.matmul.allow_fp16_accumulation": True,
    "opt_einsum.enabled": False,
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_changed_switch_is_a_setup_change(logged, request, path):
    *parents, name = path.split(".")
    before = logged(1.0)
    holder = functools.reduce(getattr, parents, torch.backends)
    request.addfinalizer(functools.partial(setattr, holder, name, getattr(holder, name)))
    setattr(holder, name, CHANGES[path])

    changes = {c.path: c.candidate for c in samerun.compare(before, logged(1.0)).setup}

    assert changes[f"environment.torch.{path.replace('.', '_')}"] == CHANGES[path]


def test_flushing_denormals_is_seen():
    try:
        assert torch.set_flush_denormal(True) == switches()["torch"]["flush_denormal"]
    finally:
        torch.set_flush_denormal(False)
    assert not switches()["torch"]["flush_denormal"]
