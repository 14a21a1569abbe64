import json

import numpy as np
import pytest
import torch
import transformers
from models import Net, train

import samerun

rng = np.random.default_rng(0)


def refactored():
    model = Net()
    model.layers = model._modules.pop("blocks")
    for block in model.layers:
        block.ln = block._modules.pop("norm")
        vars(block)["norm"] = block.ln
    vars(model)["blocks"] = model.layers
    return model


@pytest.mark.parametrize("level", ["full", "digest"])
def test_the_suggested_rename_pairs_everything(watched, level):
    reference, faulty = watched(Net(), train, level=level), refactored()
    result = samerun.compare(reference, watched(refactored(), train, level=level))
    assert result.verdict == "different"
    assert result.suggested_rename["layers.*.ln"] == "blocks.*.norm"
    assert '"layers.*.ln": "blocks.*.norm"' in str(result)
    rename = result.suggested_rename
    faulty.layers[1].ln.eps = 1e-2

    assert samerun.compare(reference, result.candidate, rename=rename).verdict == "identical"
    assert (
        samerun.compare(reference, watched(faulty, train), rename=rename).culprit.module
        == "blocks.1.norm"
    )


def test_no_name_in_common_suggests_a_rename(logged):
    array = rng.normal(size=30)
    result = samerun.compare(logged({"a": array}), logged({"b": array + 1e-7}))
    unrelated = samerun.compare(result.reference, logged({"b": rng.normal(size=30)}))

    assert (result.verdict, result.suggested_rename) == ("different", {"x.b": "x.a"})
    assert unrelated.suggested_rename == {}
    assert unrelated.suggests_align and "--align" in str(unrelated)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("r.yaml", "# note\r\nx.b: {to: x.a, axes: [1, 0]}\r\n", "utf-8-sig"),
        ("r.json", json.dumps({"x.b": {"to": "x.a", "axes": [1, 0]}}, indent="\t"), "utf-16"),
    ],
)
def test_a_file_renames_and_permutes(logged, cli, tmp_path, name, text, encoding):
    array = rng.random((2, 3))
    (tmp_path / name).write_bytes(text.encode(encoding))
    reference = logged({"a": array, "bb": 1})

    verdicts = [
        cli(
            "diff", reference, logged({"b": array.T, "bb": 1}, level=level), "--rename", name
        ).stdout.split(":")[0]
        for level in ("full", "digest")
    ]

    assert verdicts == ["IDENTICAL", "INCONCLUSIVE"]


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        ({"x.*": "x.a"}, r"both x\.a and x\.b"),
        ({"x.*": "a\nb"}, r"to a\\nb"),
        ({"x": "*"}, r"more \*"),
        ({0.1: "x"}, "quoted"),
        ({"x": None}, "quoted"),
        ({"x": {"axes": [0, 2]}}, "permutation"),
        ("nowhere.yaml", "does not exist"),
    ],
)
def test_a_bad_rename_is_refused(logged, rename, words):
    run = logged({"a": 1, "b": 2})

    with pytest.raises(samerun.SamerunError, match=words):
        samerun.compare(run, run, rename=rename)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: a.transpose(0, 2, 1), "permuted by [0, 2, 1]"),
        (lambda a: a.transpose(1, 2, 0), "permuted by [2, 0, 1]"),
        (lambda a: a * np.float32(-0.125), "constant factor, -0.125."),
        (lambda a: a + np.float32(0.01), None),
    ],
)
def test_hints(logged, change, words):
    array = rng.normal(size=(2, 4, 4)).astype(np.float32)

    result = samerun.compare(logged(array), logged(change(array)))

    assert words in str(result) if words else result.hint is None


def test_left_padded_gpt2_differs_only_at_padded_positions(watched):
    tokens, mask = torch.arange(12).reshape(2, 6), torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])

    def run(attention, eps=1e-5):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_layer=2, n_embd=16, n_head=2, vocab_size=20, attn_implementation=attention
        )
        model = transformers.GPT2Model(config).eval().requires_grad_(False)
        model.h[1].ln_2.eps = eps
        return watched(model, lambda m: m(tokens, attention_mask=mask))

    reference = run("eager")

    assert "Only padded positions, where the attention mask is 0, differ." in str(
        samerun.compare(reference, run("sdpa"))
    )
    assert samerun.compare(reference, run("sdpa", 1e-2)).culprit.module == "h.1.ln_2"
