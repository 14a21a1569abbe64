import itertools
import json
import runpy

import pytest
import torch

import samerun

PROGRAM = """
import torch
from torch import nn
from torch.nn import functional as F

def shrink(x, by=0.25):
    return x * by

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return gradient * 2

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        gate = torch.sigmoid(x) * x
        scale = 8 ** -0.5
        scores = q @ k.transpose(-1, -2)
        scores = scores * scale
        scores = scores.masked_fill(torch.ones(6, 6).triu(1).bool(), -1e9)
        y = scores.softmax(-1) @ v
        y = y.transpose(1, 2).reshape(2, 6, 16)
        return Double.apply(shrink(y)) + gate

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), Attention())
for _ in range(2):
    x = torch.randn(2, 6, 16) / 2
    loss = (model(x) - 1).square().mean()
    loss.backward()
"""
REFACTOR = "torch.sigmoid(x) * x", "x / (1 + torch.exp(-x))"
SPELLED_OUT = PROGRAM[PROGRAM.index("scores = q") : PROGRAM.index("\n        y = y.t")]
FUSED = SPELLED_OUT, "y = F.scaled_dot_product_attention(q, k, v, is_causal=True)"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def record(*edits, ops="*"):
        source, name = PROGRAM, f"version{next(numbers)}"
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / f"{name}.py").write_text(source)
        with torch.random.fork_rng(), samerun.record(name, ops=ops) as run:
            run.watch_everything()
            runpy.run_path(str(tmp_path / f"{name}.py"))
        return name

    return record


def first(result, side):
    return next(line for line in result.culprit.lines if line.side == side)


@pytest.mark.parametrize(
    "fault",
    [
        ("scores * scale", "scores * scale * 1.01"),
        ("8 ** -0.5", "16 ** -0.5"),
        ("q @ k.transpose(-1, -2)", "k @ q.transpose(-1, -2)"),
        ("triu(1)", "triu(2)"),
        ("y.transpose(1, 2).reshape", "y.reshape"),
        ("by=0.25", "by=0.6"),
        ("shrink(y))", "shrink(y, 0.6))"),
        ("nn.LayerNorm(16)", "nn.LayerNorm(16, eps=1e-2)"),
        ("gradient * 2", "gradient * 3"),
        ("scores * scale", "scores.detach() * scale"),
        ("- 1).square()", "- 1).abs()"),
        ("16) / 2", "16) / 3"),
    ],
    ids=lambda fault: fault[1],
)
def test_the_edited_line_comes_first_beside_a_harmless_refactor(recorded, fault):
    result = samerun.compare(recorded(), recorded(REFACTOR, fault))

    found = first(result, "candidate")
    assert fault[1] in found.text
    assert found.line == PROGRAM[: PROGRAM.index(fault[0])].count("\n") + 1
    assert (found.file, first(result, "reference").file) == ("version1.py", "version0.py")
    assert len(result.culprit.lines) <= 6


def test_a_fused_operation_is_opened_where_it_meets_its_spelled_out_form(recorded):
    result = samerun.compare(recorded(FUSED), recorded(("softmax(-1)", "softmax(-2)")))

    assert "softmax(-2)" in first(result, "candidate").text
    assert first(result, "reference").operation.startswith("scaled_dot_product")


def test_every_view_shows_both_lines_as_text(recorded, tmp_path):
    fault = "scores * scale", "scores * (scale / 2)  # <b>`x`</b>"
    result = samerun.compare(recorded(ops="1"), recorded(REFACTOR, fault, ops="1"))
    result.save(tmp_path / "page.html")

    assert str(result).splitlines()[1:5] == [
        "  reference   version0.py:29   scores = scores * scale",
        "  candidate   version1.py:29   scores = scores * (scale / 2)  # <b>`x`</b>",
        "  Its operands agree. Its result is 0.5 times the reference's.",
        "  1 other edited line changes at most the rounding.",
    ]
    assert "version1.py:29" in samerun.render_markdown(result)
    assert "(scale / 2)  # &lt;b&gt;" in (tmp_path / "page.html").read_text()
    line = json.loads(result.to_json())["culprit"]["lines"][0]
    assert (line["side"], line["line"], line["operation"]) == ("reference", 29, "mul")


def test_a_second_fault_is_not_called_harmless(recorded):
    result = samerun.compare(recorded(), recorded(("triu(1)", "triu(2)"), ("+ gate", "- gate")))

    assert result.culprit.divergence.harmless_edits == 0


def test_operations_of_another_module_give_no_lines(recorded):
    result = samerun.compare(recorded(ops="0"), recorded(("triu(1)", "triu(2)"), ops="0"))

    assert (result.culprit.module, result.culprit.lines) == ("1", ())


def test_a_harmless_edit_to_forward_does_not_hide_its_helper(recorded):
    edits = REFACTOR, ("return x * by", "return x * by * by")

    with_lines = samerun.compare(recorded(), recorded(*edits))
    without = samerun.compare(recorded(ops=None), recorded(*edits, ops=None))

    assert with_lines.setup[0].path == "model.1.forward.globals.shrink"
    assert "model.1.forward.globals.shrink" in [change.path for change in without.setup[:2]]
