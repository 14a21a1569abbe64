"""What `precision` does with a command's two runs. Its docstring's example runs a command."""

import json

import pytest
import torch
from sick import Apply
from torch import nn

import samerun
from samerun.symptoms.precision import judge_precision


@pytest.fixture
def judged(folder):
    def judge(build, dtype=torch.bfloat16, autocast=False, factor=1.0):
        half, wide = folder(), folder()
        for path, options in ((half, {}), (wide, {"widen": True, "replay": half})):
            with samerun.record(path, level="full", ops="*", **options) as run:
                torch.manual_seed(0)
                # In bfloat16 this draws other weights than in float32.
                own = torch.float32 if autocast else dtype
                ends = nn.Embedding(64, 16, dtype=own), nn.Linear(16, 4, dtype=own)
                model = run.watch(nn.Sequential(ends[0], *build(), ends[1]).to(own))
                with torch.autocast("cpu", dtype, enabled=autocast):
                    output = model(torch.arange(512)[None] % 61)
                (output.float().square().mean() * factor).backward()
        runs = samerun.load(wide), samerun.load(half)
        return judge_precision(samerun.compare(*runs), *runs)

    return judge


class Attention(nn.Module):
    """Its scores are so small that its output hardly shows the angles."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.register_buffer("frequencies", 100 ** -(torch.arange(8) / 8))

    def forward(self, x):
        positions = torch.arange(x.shape[1]).to(self.dtype)
        angles = positions[:, None] * self.frequencies.to(self.dtype)
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        q = torch.cat([a * cos - b * sin, a * sin + b * cos], -1) / 20
        return nn.functional.scaled_dot_product_attention(q, q, x, is_causal=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_it_names_rotary_angles_in_bfloat16_and_passes_them_in_float32(judged, autocast):
    lossy = judged(lambda: [Attention(torch.bfloat16)], autocast=autocast)
    clean = judged(lambda: [Attention(torch.float32)], autocast=autocast)

    assert (lossy.exit_status, [fault.module for fault in lossy.faults]) == (1, ["1"])
    assert lossy.culprit.lines[0].text.startswith("angles = ")
    assert "angles = " in str(lossy)
    assert json.loads(lossy.to_json())["culprit"]["lines"][0]["side"] == "candidate"
    assert (clean.verdict, clean.faults, clean.precision) == ("close", (), "bfloat16")


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        positions = torch.arange(512, dtype=torch.bfloat16)
        angles = positions[:, None] * (torch.arange(16) / 7).bfloat16()
        self.register_buffer("waves", angles.sin())

    def forward(self, x):
        return x + self.waves


def test_a_table_that_was_built_in_bfloat16_counts_for_its_module(judged):
    culprit = judged(lambda: [Table()]).culprit

    assert (culprit.module, culprit.lines[0].text[:9]) == ("1", "angles = ")


def test_the_worst_comes_first_and_no_loss_is_passed_on(judged):
    def shifted(by):
        return Apply(lambda x: (x + by) - by)

    result = judged(lambda: [shifted(40), nn.Tanh(), shifted(100), nn.Tanh()])

    assert [fault.module for fault in result.faults] == ["3", "1"]
    assert result.faults[0].finding.rel_l2 > result.faults[1].finding.rel_l2


def test_an_overflow_that_leaves_a_finite_result(judged):
    def normalise(x):
        squares = (x * 300).square()
        return x * squares.mean(-1, keepdim=True).rsqrt()

    culprit = judged(lambda: [Apply(normalise)], torch.float16, factor=1024).culprit

    assert (culprit.module, culprit.lines[0].text[:10]) == ("1", "squares = ")


def test_gradients_that_underflow(judged):
    assert judged(list, torch.float16, factor=1e-5).culprit.cause == "backward"
    assert judged(list, torch.float16, factor=1024).verdict == "close"


def test_random_numbers_choices_and_harmless_cancellation_are_no_loss(judged):
    def choose(x):
        return x.gather(-1, (x / 50 + 1).argsort(-1))

    def centre(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred - centred.mean(-1, keepdim=True)

    noisy = Apply(lambda x: x + torch.randn_like(x))
    result = judged(lambda: [noisy, Apply(choose), Apply(centre), nn.Dropout(0.5)])

    assert result.verdict == "close"
    assert any("another discrete choice" in sentence for sentence in result.not_covered)


def test_a_program_in_float32_has_nothing_to_lose(judged):
    assert str(judged(list, torch.float32)).startswith("IDENTICAL")


def test_other_data_in_the_second_run_is_no_loss(folder):
    half, wide = folder(), folder()
    for seed, (path, options) in enumerate(((half, {}), (wide, {"widen": True, "replay": half}))):
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))
        with samerun.record(path, level="full", ops="*", **options) as run:
            run.watch(nn.Linear(16, 4).bfloat16())((batch * 2).bfloat16())
    runs = samerun.load(wide), samerun.load(half)

    result = judge_precision(samerun.compare(*runs), *runs)

    assert (result.verdict, "other data" in str(result)) == ("close", True)
