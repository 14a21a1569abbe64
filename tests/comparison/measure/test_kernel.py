import math
import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds
from samerun.core import native
from samerun.core.digest import summarise

FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64, ml_dtypes.float8_e5m2]
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 6e-8, 3e38, -3e38]


@pytest.fixture(params=["numpy", "compiled"])
def backend(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(native, "kernels", None)
    else:
        request.getfixturevalue("compiled")


@pytest.fixture
def compiled():
    if native.kernels is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no compiler built the kernel")


def oracle(reference, candidate, bounds):
    r, c = reference.astype(np.float64), candidate.astype(np.float64)
    finite = np.isfinite(r) & np.isfinite(c)
    unmatched = ~finite & ~((r == c) | (np.isnan(r) & np.isnan(c)))
    r, c = np.where(finite, r, 0), np.where(finite, c, 0)
    gaps = np.where(unmatched, np.inf, np.abs(c - r))
    wrong = gaps > bounds.atol + bounds.rtol * np.abs(r)
    return r, c, gaps, wrong


@st.composite
def pairs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    size = draw(st.sampled_from([1, 7, 9000, kernel.BLOCK + 1, 2 * kernel.BLOCK + 3001]))
    r = rng.normal(size=size) * 10.0 ** draw(st.sampled_from([0, 0, 3, -6, -20, -30, 20, 36]))
    c = r * (1 + draw(st.sampled_from([0, 1e-7, 1e-3, 2])) * rng.normal(size=size))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, size - 1))
        span = slice(start, start + draw(st.sampled_from([1, 50, size])), draw(st.integers(1, 2)))
        value = draw(st.sampled_from(SPECIAL))
        for side in draw(st.sampled_from([(r, c), (r, c), (r,), (c,)])):
            side[span] = value
    dtype = draw(st.sampled_from(FLOATS))
    with np.errstate(all="ignore"):
        return r.astype(dtype), c.astype(draw(st.sampled_from([dtype, dtype, *FLOATS])))


@settings(max_examples=250)
@given(pairs(), st.sampled_from([Bounds(), Bounds(), Bounds(1e-3, 0), Bounds(1e-8, 1e-3)]))
def test_both_kernels_agree_with_float64(backend, pair, bounds):
    r, c, gaps, wrong = oracle(*pair, bounds)

    found = kernel.measure(*pair, bounds)

    assert found.mismatches == wrong.sum()
    worst = gaps[wrong].max() if wrong.any() else gaps.max()
    assert found.max_abs == gaps[found.index] == pytest.approx(worst, rel=1e-6, abs=0)
    assert found.peak == np.abs(r).max()
    assert found.error == pytest.approx(math.sqrt((gaps**2).sum()), rel=1e-4, abs=0)
    assert found.reference_norm == pytest.approx(np.linalg.norm(r), rel=1e-4, abs=0)
    if np.abs(c).max() > 1e-15 and r.any():
        assert found.cosine == pytest.approx(
            r @ c / np.linalg.norm(r) / np.linalg.norm(c), abs=1e-4
        )


@pytest.mark.parametrize("in_one_row", [False, True])  # short rows take no vector instructions
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_value_decodes(compiled, dtype, in_one_row):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        exact = values.astype(np.float32)
    numbers = ~np.isnan(exact)
    code = native.FORMATS[np.dtype(dtype).name]

    def sums_of(one, other):
        width = one.size if in_one_row else 2
        return native.kernels.measure(one.view(np.uint8), other, code, 0, width, 0, 0)[0]

    sums = sums_of(values[numbers], exact[numbers])
    nans = sums_of(values[~numbers], np.zeros((~numbers).sum(), "f4"))

    assert (sums[4], sums[6], nans[4]) == (0, 0, np.inf)


@given(
    st.data(),
    st.sampled_from([np.int8, np.int64, np.uint64]),
    st.sampled_from([np.int64, np.uint64]),
)
def test_integers_never_pass_through_floats(data, one, other):
    r, c = (
        data.draw(st.lists(st.integers(np.iinfo(t).min, np.iinfo(t).max), min_size=3, max_size=3))
        for t in (one, other)
    )

    found = kernel.measure(np.array(r, one), np.array(c, other), Bounds())

    assert found.max_abs == max(abs(a - b) for a, b in zip(r, c, strict=True))
    assert found.mismatches == sum(a != b for a, b in zip(r, c, strict=True))


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_doubles_neither_overflow_nor_underflow(scale):
    r = np.full(10, scale)

    assert kernel.measure(r, r * 1.5, Bounds()).rel_l2 == pytest.approx(0.5)


@given(
    st.sampled_from([(5, 8), (40, 3, 4), (300, 257), (2, 150_000)]),
    st.sampled_from(FLOATS[:4]),
    st.sampled_from([1.0, 1e-3]),
)
def test_rows_and_scale_agree_with_float64(backend, shape, dtype, size):
    rng = np.random.default_rng(0)
    r = rng.normal(size=shape) * size * rng.uniform(0.1, 3, (shape[0],) + (1,) * (len(shape) - 1))
    c = r * (1.01 + 0.01 * rng.normal(size=shape))
    c[1] *= 0.7
    r, c = r.astype(dtype), c.astype(dtype)

    rows = kernel.measure(r, c, Bounds()).rows

    r, d = (a.reshape(shape[0], -1) for a in (r.astype("f8"), c.astype("f8") - r.astype("f8")))
    squares = np.maximum((r * r).sum(1), np.sort((r * r).sum(1))[len(r) // 2])
    assert rows.worst == pytest.approx(np.sqrt((d * d).sum(1) / squares).max(), rel=1e-4)
    assert rows.row == ((d * d).sum(1) / squares).argmax()
    assert rows.rd == pytest.approx(((r * d).sum(1) / squares).sum(), rel=1e-3, abs=1e-5)


@given(st.sampled_from([123, 15_616, 15_617, 600_001]), st.sampled_from(FLOATS[:3]), st.booleans())
def test_both_kernels_give_one_digest(compiled, size, dtype, with_nan):
    array = np.random.default_rng(size).normal(1, 3, size).astype(dtype)
    array[-1] = np.nan if with_nan else 0

    fast = summarise(array, "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "kernels", None)
        plain = summarise(array, "")

    assert fast.digest.norm == pytest.approx(plain.digest.norm, rel=3e-7)
    assert replace(fast.digest, norm=0) == replace(plain.digest, norm=0)
    assert np.linalg.norm(fast.sketch - plain.sketch) < 6e-7 * np.linalg.norm(plain.sketch)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_tensor_may_lie_at_any_offset(compiled, dtype):
    r = np.random.default_rng(0).normal(size=(3, 100)).astype(dtype)
    shifted = np.frombuffer(b"\0" + (r + r).tobytes(), dtype, offset=1).reshape(r.shape)

    assert kernel.measure(r, shifted, Bounds()) == kernel.measure(r, r + r, Bounds())
