import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from msgspec.structs import replace

import samerun
from samerun.core.digest import summarise
from samerun.core.hashing import content_hash
from samerun.core.pieces import pieces
from samerun.core.rows import sketch_rows


@given(array_shapes(max_dims=4, max_side=5), st.integers(1, 40), st.randoms())
def test_pieces_join_up_in_row_major_order(shape, length, random):
    array = np.arange(np.prod(shape)).reshape(shape)
    view = array.transpose(random.sample(range(array.ndim), array.ndim))[::-1]

    assert np.concatenate(list(pieces(view, length))).tolist() == view.ravel().tolist()


@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", "i1"])
@pytest.mark.parametrize("shape", [(3, 700, 300), (2, 2, 2**17 + 9)])
def test_a_view_has_the_digest_of_its_copy(dtype, shape):
    row = (np.random.default_rng(0).normal(size=(shape[0], 1, shape[2])) * 9).astype(dtype)
    view = np.broadcast_to(row, shape)
    ours, theirs = (summarise(a, content_hash(a)) for a in (view, view.copy()))

    assert ours.digest == theirs.digest
    assert ours.sketch.tobytes() == theirs.sketch.tobytes()
    if dtype[0] == "f":
        assert sketch_rows(view, 1.0).tobytes() == sketch_rows(view.copy(), 1.0).tobytes()


@pytest.mark.parametrize("level", ["digest", "full"])
def test_an_expanded_view_is_recorded_without_being_materialised(logged, level):
    row = np.arange(4096, dtype="f4")
    masks = [np.broadcast_to(row, (2200, 4096)), np.broadcast_to(row[:, None], (4096, 2200))]
    logged(np.ones(2**14))  # so that the imports are not counted

    tracemalloc.start()
    run = logged(*masks, masks[0], level=level)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < masks[0].nbytes / 4
    for entry, mask in zip(samerun.load(run).entries, [*masks, masks[0]], strict=True):
        assert entry.digest.hash == content_hash(mask.copy())
        assert level == "digest" or np.array_equal(entry.array(), mask)


def test_places_of_infinities_compare_across_devices_and_releases():
    def digest(place, rest):
        array = np.full(300, rest, "f4")
        array[place] = -np.inf
        return summarise(array, content_hash(array)).digest

    host, rounded, moved = digest(70, 1), digest(70, 1.001), digest(71, 1)
    gpu, early = replace(host, nonfinite_hash=host.nonfinite_sum), replace(host, nonfinite_sum="")

    for own in (host, gpu, early):
        assert (own.same_nonfinite(rounded), own.same_nonfinite(moved)) == (True, False)
    assert gpu.same_nonfinite(early) is True
    assert gpu.same_nonfinite(replace(moved, nonfinite_sum="")) is None
