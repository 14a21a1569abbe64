import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samerun.core.digest import summarise


def sketch(array):
    digest, values, _ = summarise(array, "")
    return values.astype(np.float64) * digest.peak


@given(st.sampled_from([1, 122, 123, 61 * 256, 600_001]), st.integers(-35, 35), st.integers(0, 99))
def test_statistics_match_float64(size, exponent, seed):
    array = (np.random.default_rng(seed).normal(size=size) * 10.0**exponent).astype(np.float32)
    array[1::7] = -np.inf
    finite = array[np.isfinite(array)].astype(np.float64)

    digest = summarise(array, "").digest

    assert (digest.low, digest.high) == (finite.min(), finite.max())
    assert digest.nonfinite == size - finite.size
    assert digest.norm == pytest.approx(np.linalg.norm(finite), rel=1e-5, abs=0)


@pytest.mark.parametrize("size", [200, 5000, 1_200_000])
@pytest.mark.parametrize("error", ["noise", "offset", "column", "element"])
def test_sketches_estimate_the_distance(size, error):
    rng = np.random.default_rng(size)
    base, change = rng.normal(size=size).astype(np.float32), np.zeros(size, np.float32)
    part = {"column": slice(3, None, 40), "element": slice(77, 78)}.get(error, slice(None))
    change[part] = 0.01 * (rng.normal(size=size) if error == "noise" else np.ones(size))[part]

    distance = np.linalg.norm(sketch(base + change) - sketch(base))

    assert 0.6 < distance / np.linalg.norm(change) < 1.5


def test_two_swapped_elements_do_not_cancel():
    base = np.zeros(61 * 400, np.float32)
    base[0] = 1

    distances = [
        np.linalg.norm(sketch(np.roll(base, 61 * n)) - sketch(base)) for n in range(1, 400)
    ]

    assert min(distances) > 0.1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_tensor_at_an_odd_offset_of_a_file_has_the_same_summary(dtype):
    array = np.random.default_rng(0).normal(size=40_000).astype(dtype)
    shifted = np.frombuffer(b"\0" + array.tobytes(), dtype, offset=1)

    assert summarise(shifted, "").digest == summarise(array, "").digest
    assert (sketch(shifted) == sketch(array)).all()
