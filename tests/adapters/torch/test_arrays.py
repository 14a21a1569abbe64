import warnings

import numpy as np
import pytest
import torch

import samerun
from samerun.adapters.torch import arrays

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e8m0fnu",
]


def stored(run):
    return samerun.load(run).entries[0].array()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[1, 1], lambda t: t[:0]])
def test_every_dtype_reads_back_bit_for_bit(logged, name, view):
    tensor = view((torch.arange(6.0).reshape(2, 3) + 1).to(getattr(torch, name)))

    array = stored(logged(tensor))

    assert (array.dtype.name, array.shape) == (name, tensor.shape)
    assert array.tobytes() == bytes(tensor.contiguous().reshape(-1).view(torch.uint8).tolist())


def test_lazy_views_are_resolved(logged):
    z = torch.tensor([1 + 2j, 3 - 4j])

    assert stored(logged(z.conj())).tolist() == [1 - 2j, 3 + 4j]
    assert stored(logged(z.conj().imag)).tolist() == [-2, 4]
    assert stored(logged(torch.ones(1).expand(3))).tolist() == [1, 1, 1]


def test_sparse_quantised_and_nested_tensors(logged, monkeypatch):
    dense = torch.eye(3)
    with warnings.catch_warnings(action="ignore"):
        others = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_mkldnn()]
        others.append(torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8))
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)

    for tensor in others:
        assert np.array_equal(stored(logged(tensor)), dense)
    assert [entry.shape for entry in samerun.load(logged(nested)).entries] == [(2,), (3,)]
    monkeypatch.setattr(arrays, "DENSE_BYTES", 8)
    names = [entry.name for entry in samerun.load(logged(others[1])).entries]
    assert names == ["x.indices", "x.values", "x.shape"]


def test_a_meta_tensor_is_a_gap(logged):
    run = logged(torch.ones(2, device="meta"))

    assert samerun.compare(run, run).verdict == "inconclusive"


def test_a_logged_tensor_can_still_be_resized(logged):
    tensor = torch.ones(2)
    logged(tensor)

    assert tensor.resize_(1000).shape == (1000,)
