import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samerun


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1, 1)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x).relu()
        x = x.sqrt()
        x = Clipped.apply(x).clone()
        x[:, 0] *= 2
        return F.dropout(x, p=0.0 if {"api_key": "hunter2-hunter2"} else 0.5) + 1


def train(model, x=None):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(torch.ones(3, 4) if x is None else x).square().mean()
        loss.backward()
        optimizer.step()
        samerun.step()


@pytest.fixture
def operations(folder):
    def record(ops, **options):
        torch.manual_seed(0)
        with samerun.record(folder(), ops=ops, **options) as run:
            train(run.watch(nn.Sequential(nn.Linear(4, 4), Inner())))
        return samerun.load(run.path).operations

    return record


def test_each_operation_in_a_chosen_module_has_its_line(operations):
    found = operations("1")
    forward = {o.name: o for o in found if o.phase == "forward" and o.step == 0}

    assert {o.module for o in found} == {"1", "1.linear"}
    assert forward["sqrt"].line.text == "x = x.sqrt()"
    assert linecache.getline(__file__, forward["sqrt"].line.line).strip() == "x = x.sqrt()"
    assert forward["sqrt"].line.function == "Inner.forward"
    assert forward["addmm"].line.text == "x = self.linear(x).relu()"
    assert forward["addmm"].made_at.text == "self.linear = nn.Linear(4, 4)"
    assert forward["addmm"].stack[0].origin == "torch"
    assert forward["sqrt"].operands[0].digest == forward["relu"].results[0].digest
    assert "hunter2" not in forward["add"].line.text


def test_a_backward_operation_is_led_to_its_forward_line_or_its_own(operations):
    backward = [o for o in operations("1") if o.phase == "backward" and o.step == 0]
    lines = {(o.node, o.name): o.line.text for o in backward}
    born = next(o for o in backward if any(v.digest.nonfinite for v in o.results))

    assert (born.node, born.forward_line.text) == ("SqrtBackward0", "x = x.sqrt()")
    assert lines["ClippedBackward", "clamp"] == "return gradient.clamp(-1, 1)"
    assert lines["CopySlices", "mul"] == "x[:, 0] *= 2"


def test_the_script_is_chosen_by_name_and_steps_limit_what_is_kept(operations):
    found = operations("(script)", steps=1)

    assert {(o.step, o.module) for o in found} == {(1, None)}
    assert {o.name for o in found if o.phase == "forward"} >= {"pow", "mean"}
    assert not any("optimizer.step" in o.line.text for o in found)
    assert operations(None) == []


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = checkpoint(self[0], x.requires_grad_(), use_reentrant=True)
        return checkpoint(self[1], x, use_reentrant=False)


MODELS = {
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU()), (2, 2, 6, 6)),
    "norms": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.RMSNorm(3), nn.SiLU()), (2, 4, 3)),
    "checkpointed": (lambda: Checkpointed(nn.Linear(4, 4), nn.Linear(4, 4)), (2, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_recording_operations_changes_no_bit(watched, name):
    def program(model):
        train(model, x := torch.randn(MODELS[name][1]))
        if name != "checkpointed":
            with torch.inference_mode():
                model.eval()(x)

    runs = []
    for ops in (None, "*"):
        torch.manual_seed(0)
        runs.append(watched(MODELS[name][0](), program, ops=ops))

    assert samerun.compare(*runs).verdict == "identical"
    assert {o.phase for o in samerun.load(runs[1]).operations} == {"forward", "backward"}


def test_a_diff_with_a_run_without_operations_warns_of_their_last_bits(logged):
    assert "--ops" in samerun.compare(logged(1.0), logged(2.0, ops="*")).not_covered[0]


def test_compiled_code_stays_compiled_and_says_that_it_was_not_seen(watched):
    graphs = []
    model = torch.compile(Inner().linear, backend=lambda graph, _: graphs.append(graph) or graph)

    run = samerun.load(watched(model, train, ops="*"))

    assert len(graphs) == 1
    assert "--eager" in run.coverage.gaps[0]
