import numpy as np
import pytest
import torch

import samerun


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[:, :, 3], "one column, [:, :, 3]"),
        (np.s_[2], "one sample, [2, :, :]"),
        (np.s_[:, 1], "one slice, [:, 1, :]"),
        (np.s_[1, 2, 3], "one element, [1, 2, 3]"),
        (np.s_[::2, ::2, ::2], "scattered"),
        (np.s_[:], "everywhere"),
    ],
)
@pytest.mark.parametrize("error", [1.0, np.nan])
def test_the_report_says_where_the_error_sits(logged, where, words, error):
    reference = np.random.default_rng(0).normal(size=(4, 5, 6)).astype(np.float32)
    candidate = reference.copy()
    candidate[where] += error

    assert words in str(samerun.compare(logged(reference), logged(candidate)))


@pytest.mark.parametrize(("before", "after"), [(True, False), (3, 4), ("sum", "mean")])
def test_a_setting_reads_as_its_two_values(watched, before, after):
    class Model(torch.nn.Module):
        def forward(self, x, mode):
            return x

    runs = [watched(Model(), lambda m, v=v: m(torch.ones(2), v)) for v in (before, after)]

    text = str(samerun.compare(*runs))

    assert f"{before!r} -> {after!r} (--ignore '*input.mode' leaves it out)" in text
    assert samerun.compare(*runs, ignore="*input.mode").verdict == "identical"


def test_a_column_shows_through_rounding_everywhere(logged):
    reference = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    candidate = np.nextafter(reference, np.float32(9))
    candidate[:, 4] = 0

    assert "one column, [:, 4]" in str(samerun.compare(logged(reference), logged(candidate)))


def test_it_fits_one_screen_and_keeps_text_as_text(logged):
    names = ["\x1b[2J[red]\n" + "n" * 5000, *map(str, range(500))]

    text = str(samerun.compare(*(logged(dict.fromkeys(names, value)) for value in (1, 2))))

    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) < 160
    assert r"\x1b[2J[red]\n" in text


def test_long_texts_are_shown_where_they_differ(logged):
    runs = (logged(f"{'a ' * 99}{word}{' z' * 99}") for word in ("one", "two"))

    text = str(samerun.compare(*runs))

    assert "a one z" in text and "a two z" in text
