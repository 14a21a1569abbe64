"""Only padding may be left out of an aligned diff, whatever the shape of a padded batch's result."""

import itertools

import pytest
import torch
from torch import nn

import samerun

PER_TOKEN = {
    "tokens": lambda y: y,
    "flattened": lambda y: y.flatten(0, 1),
    "time-major": lambda y: y.transpose(0, 1),
    "time-major, flattened": lambda y: y.transpose(0, 1).flatten(0, 1),
    "channels first": lambda y: y.transpose(1, 2),
    "heads": lambda y: y.unflatten(2, (2, -1)).transpose(1, 2),
    "scores": lambda y: y[..., 0],
    "last two": lambda y: y[:, -2:],
}
PER_SAMPLE = {
    "classes": lambda y: y[:, :3],
    "as many classes as tokens": lambda y: y[:, :4],
    "queries": lambda y: y.unflatten(1, (3, 2)),
    "one number": lambda y: y[:, 0],
}
BATCHES = {
    "right": [[1, 2, 3, 0], [4, 5, 6, 7], [8, 9, 10, 0]],
    "left": [[0, 0, 1, 2], [3, 4, 5, 6]],
    "to a fixed length": [[1, 2, 3, 0, 0, 0, 0], [4, 5, 6, 7, 8, 9, 0]],
    "square": [[1, 2, 3, 0], [4, 5, 6, 7], [8, 9, 10, 0], [11, 12, 13, 0]],
}


class Model(nn.Module):
    """With `wrong`, the result is off for that token or sample, in that column if one is given."""

    def __init__(self, form, wrong=-1, column=slice(None), pad=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 6)
        self.form, self.wrong, self.column, self.pad = form, wrong, column, pad

    def forward(self, input_ids, attention_mask):
        y, real = self.embedding(input_ids).tanh(), attention_mask.bool()[..., None]
        if self.form in PER_TOKEN:
            y = torch.where(real, y, y * self.pad) + (input_ids == self.wrong)[..., None]
            return PER_TOKEN[self.form](y)
        y = (y * real).sum(1)
        y[(input_ids == self.wrong).any(1), self.column] += 1
        return PER_SAMPLE[self.form](y)


@pytest.fixture
def run(watched):
    def record(model, ids, calls=1):
        parts = torch.tensor(ids).chunk(calls)
        return watched(model, lambda m: [m(part, (part > 0).long()) for part in parts])

    return record


def verdict(*runs):
    return samerun.compare(*runs, align=True).verdict


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("form", PER_TOKEN)
def test_every_real_token_counts_and_no_padded_one(run, form, batch):
    ids = BATCHES[batch]
    reference = run(Model(form), ids)
    tokens = [t for row in ids for t in (row[-2:] if form == "last two" else row) if t]

    assert [t for t in tokens if verdict(reference, run(Model(form, t), ids)) != "different"] == []
    # Rows that would all be padding cannot be told from a pooled output, so they are compared.
    pooled = form == "last two" and batch == "to a fixed length"
    passed = verdict(reference, run(Model(form, pad=0.0), ids)) in ("close", "identical")
    assert passed != pooled
    assert verdict(reference, run(Model(form), ids[::-1], 2)) == "close"
    assert verdict(reference, run(Model(form, tokens[-1]), ids[::-1], 2)) == "different"


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("form", PER_SAMPLE)
def test_every_number_of_a_padded_sample_counts(run, form, batch):
    ids = BATCHES[batch]
    reference = run(Model(form), ids)
    columns = range(PER_SAMPLE[form](torch.zeros(1, 6)).numel())
    faults = itertools.product(map(max, ids[:2]), {columns[0], columns[-1]})

    for (given, calls), fault in itertools.product([(ids, 1), (ids[::-1], 2)], faults):
        assert verdict(reference, run(Model(form, *fault), given, calls)) == "different", fault
    assert verdict(reference, run(Model(form), ids[::-1], 2)) == "close"
