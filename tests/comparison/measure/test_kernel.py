import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import Bounds, careful
from samerun.core.digest import summarise

FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64, ml_dtypes.float8_e5m2]
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 6e-8, 3e38, -3e38]


@pytest.fixture(params=["numpy", pytest.param("numba", marks=pytest.mark.framework)])
def backend(request, monkeypatch):
    scan = None
    if request.param == "numba":
        from samerun.comparison.measure.fused import scan
    monkeypatch.setattr(kernel.accelerator, "scan", scan)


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


@pytest.mark.parametrize("cpu", [{}, {"NUMBA_CPU_NAME": "generic"}])
@pytest.mark.framework
def test_every_half_precision_value_decodes(python, script, tmp_path, cpu):
    source = """
        import numpy as np
        from samerun.comparison.measure.fused import scan

        values = np.repeat(np.arange(2**16, dtype=np.uint16)[::13], 2048).view(np.float16)
        exact = values.astype(np.float32)
        rows, exact = np.array(scan(values, exact, 0, 0, 2048)), exact[::2048]
        finite = np.isfinite(exact)
        print(rows[finite, 4].any(), np.array_equal(rows[finite, 5], np.abs(exact[finite])))
        print(np.isin(rows[~finite, 5], [0, np.inf]).all())
    """

    done = python(script(source), env={**cpu, "NUMBA_CACHE_DIR": str(tmp_path)})

    assert done.stdout == "False True\nTrue\n"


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


@pytest.mark.framework
def test_numba_loads_only_when_the_work_pays():
    accelerator = kernel.Accelerator()

    accelerator.expect("float32", 10**6)
    assert accelerator.scan is None
    accelerator.expect("float16", 10**9)
    assert accelerator.scan is not None


@given(
    st.integers(1, 8192), st.sampled_from([-20, -12, 0, 14, 30]), st.sampled_from([1e-7, 1e-3, 9])
)
def test_small_tensors_are_measured_alike_from_their_digests(size, exponent, noise):
    rng = np.random.default_rng(size)
    r = (rng.normal(size=size) * 10.0**exponent).astype(np.float32)
    c = (r * (1 + noise * rng.normal(size=size))).astype(np.float32)

    quick = kernel.measure_small(r, c, *(summarise(side, "").digest for side in (r, c)))

    assert quick is not None or exponent or np.array_equal(r, c)
    if quick is not None:
        assert quick.cosine == pytest.approx((exact := careful(r, c, Bounds())).cosine, abs=1e-5)
        assert (quick.mismatches, quick.peak) == (exact.mismatches, exact.peak)
        assert (quick.rel_l2, quick.max_abs) == pytest.approx(
            (exact.rel_l2, exact.max_abs), 1e-5, 0
        )
