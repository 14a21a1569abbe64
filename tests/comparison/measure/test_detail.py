import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samerun.comparison.measure import detail
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.measure.pair import measure
from samerun.comparison.policy.decide import decide
from samerun.comparison.policy.limits import Tolerance
from samerun.storage.in_memory import leaf_entry


def look(r, c):
    one, other = leaf_entry("x", r), leaf_entry("x", c)
    return detail.measure_detail(
        one, other, decide(one, other, measure(one, other, Bounds()), Tolerance())
    )


@given(st.lists(st.integers(2, 300), min_size=1, max_size=2), st.sampled_from([50, 999, 2**17]))
def test_blocks_give_what_the_whole_would(shape, block):
    random = np.random.default_rng(shape)
    r = random.standard_normal(shape)
    c = r + (random.random(shape) < 0.7) * 10.0 ** random.uniform(-9, 0, shape)
    c.flat[-1] += 0.5
    errors = np.abs(c - r).reshape(-1, shape[-1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detail, "_BLOCK", block)
        found = look(r, c)

    heat = np.zeros_like(found.heat)
    rows, columns = np.indices(errors.shape)
    np.maximum.at(heat, (rows // found.cell[0], columns // found.cell[1]), errors)
    decades = np.log10(errors[errors > 0] / np.abs(r).max())
    assert np.array_equal(found.heat, heat)
    assert found.histogram == np.histogram(decades, detail.BINS, (-12, 2))[0].tolist()
    assert found.equal == np.count_nonzero(errors == 0)
    assert [w[3] for w in found.worst] == sorted(errors[errors > 0], reverse=True)[:8]
    assert all((r[index], c[index]) == (a, b) for index, a, b, _ in found.worst)
