"""The kernels against the host's digest, whose hash is the xxhash library's."""

import math

import pytest
import torch

from samerun.adapters.torch.arrays import numpy_dtype, to_numpy
from samerun.adapters.torch.digests import batches
from samerun.adapters.torch.digests.check import disagreement
from samerun.adapters.torch.digests.layout import read_result
from samerun.core.dtypes import family, name_of
from samerun.core.rows import row_width

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)


@pytest.fixture
def differences(device):
    """Digest tensors together, overwriting each at once. List what differs from the host."""

    def run(*tensors):
        queue, results, arrays = batches.Batches(device), [], []
        for tensor in tensors:
            array = to_numpy(tensor).copy()
            width = row_width(array.shape)
            rows = family(name_of(array.dtype)) == "float" and array.size > width
            arrays.append((array, array.size // width * rows))
            queue.prepare(numpy_dtype(tensor.dtype))
            queue.digest(tensor, width * rows, results.append)
            tensor.untyped_storage().fill_(0)
        queue.land(wait=True)
        found = [
            disagreement(read_result(result, name_of(array.dtype), rows), array, rows=bool(rows))
            for result, (array, rows) in zip(results, arrays, strict=True)
        ]
        return {number: field for number, field in enumerate(found) if field}

    return run


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.fixture
def noise(device):
    """Return a tensor of random bits."""
    generator = torch.Generator().manual_seed(0)

    def make(dtype, size):
        top = 2 if dtype == torch.bool else 256
        bits = torch.randint(top, (size * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        return bits.to(device).view(dtype)

    return make


def test_every_dtype_with_any_bits(differences, noise):
    # Bits and sub-byte integers are all read as their bytes, so one of each size stands for them.
    dtypes = list({numpy_dtype(dtype): dtype for dtype in DTYPES}.values())

    found = differences(*(noise(dtype, 500) for dtype in dtypes))

    assert len(dtypes) > 20
    assert {dtypes[number]: field for number, field in found.items()} == {}


def test_sizes_around_a_stripe_a_block_and_a_span(differences, noise):
    sizes = [3073, 4095, 4096, 4097, 4160, 4161, 62464, 62465]

    assert differences(*(noise(torch.uint8, size) for size in sizes)) == {}


def test_a_tensor_of_several_chunks_with_holes_in_the_last(differences, randn):
    tensor = randn(32 * 15616 + 700).bfloat16()
    tensor[-100::7], tensor[-3] = -math.inf, math.nan

    assert differences(tensor) == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_values(differences, randn, dtype):
    info = torch.finfo(dtype)
    masked, broken, faint = (randn(40, 30).to(dtype) for _ in range(3))
    masked[masked > 0] = info.min
    broken[3], broken[5, 2], broken[7, 1:9] = math.nan, math.inf, -math.inf
    faint[:25] *= info.tiny * 1e6  # the squares of these rows underflow
    tiny, denormal = (randn(40, 30).to(dtype) * info.tiny * scale for scale in (1e3, 1e-3))
    nothing = [randn(40, 30).to(dtype).fill_(value) for value in (0, math.nan, 3)]

    assert differences(masked, broken, faint, tiny, denormal, *nothing) == {}


def test_spans_of_very_different_sizes(differences, randn):
    tensor = randn(40, 1000)
    tensor[:16] *= 1e30
    tensor[16:32] = 0

    assert differences(tensor) == {}


def test_rows_of_many_shapes(differences, randn):
    sparse = randn(70, 20) * torch.logspace(-3, 3, 70).to(randn(1))[:, None]
    sparse[::3] = 0

    assert differences(randn(2, 900), randn(37, 33), randn(4200, 8).half(), randn(50, 7, 3)) == {}
    assert differences(sparse) == {}


def test_views_are_read_in_pieces_in_row_major_order(differences, randn, monkeypatch):
    monkeypatch.setattr(batches, "PIECE_BYTES", 1)
    views = [
        randn(3, 50, 11, 20).to(memory_format=torch.channels_last),
        randn(1, 300).expand(60, 300),
        randn(15618)[1:],  # not aligned, and its last piece holds one element
        torch.complex(randn(90, 100), randn(90, 100)).conj(),
        torch.complex(randn(30, 40), randn(30, 40)).conj().imag,
    ]

    assert differences(*views) == {}


def test_scratch_memory_is_reused_and_a_tensor_may_outgrow_it(differences, randn, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_TENSORS", 2)
    monkeypatch.setattr(batches, "SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(batches, "SEGMENTS", 2)

    assert differences(*(randn(size) for size in (800, 900, 3000, 14000, 800, 1000, 900))) == {}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
def test_large_tensors(differences, randn, noise):
    assert differences(*(noise(dtype, 2**20 + 3) for dtype in DTYPES)) == {}
    assert differences(randn(3, 2**17 + 50), randn(64, 50257).bfloat16(), randn(2**21, 8)) == {}
    assert differences(noise(torch.uint8, 2**32 + 5)) == {}
