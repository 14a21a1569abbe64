import pytest
import torch
from models import Net, ScaleGradient, batch, train
from torch import nn

import samerun


def modules(run, *kinds):
    return {entry.module for entry in samerun.load(run).entries if entry.kind in kinds}


@pytest.mark.parametrize(
    ("depth", "called"),
    [(0, {""}), (1, {"", "embed", "head"}), (2, {"", "embed", "head", "blocks.0", "blocks.1"})],
)
def test_calls_end_at_the_depth_and_every_weight_is_kept(watched, depth, called):
    whole, run = watched(Net(), train), watched(Net(), train, depth=depth)

    def weights(path):
        return {(e.kind, e.name) for e in samerun.load(path).entries if "parameter" in e.kind}

    assert modules(run, "input", "output", "gradient", "input_gradient") == called
    assert modules(run, "parameter", "parameter_gradient") <= called | {"blocks"}
    assert weights(run) == weights(whole)
    for other in (run, whole):
        result = samerun.compare(run, other)
        assert result.verdict == "identical"
        assert [s for s in result.not_covered if "deeper than" in s] == result.not_covered != []


def forward_fault(block):
    block.norm.eps = 1e-2


def weight_fault(block):
    block.left.bias.data[0] += 1e-3


def backward_fault(block):
    block.right.register_forward_hook(lambda _, __, y: ScaleGradient.apply(y, 1.01))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(forward_fault, "forward"), (weight_fault, "parameter"), (backward_fault, "backward")],
)
@pytest.mark.parametrize("reference_depth", [2, None])
def test_a_deeper_fault_is_blamed_on_the_module_around_it(watched, fault, cause, reference_depth):
    faulty = Net()
    fault(faulty.blocks[1])

    reference = watched(Net(), train, depth=reference_depth)
    culprit = samerun.compare(reference, watched(faulty, train, depth=2)).culprit

    assert (culprit.module.split(".")[:2], culprit.cause) == (["blocks", "1"], cause)


@pytest.mark.parametrize("grad", [True, False])
def test_rounding_inside_a_module_is_no_fault(watched, grad):
    class Half(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            torch.manual_seed(0)
            self.inner = nn.Linear(4, 8).bfloat16().to(dtype)

        def forward(self, x):
            with torch.set_grad_enabled(grad):
                return self.inner(x.to(self.inner.weight.dtype)).float()

    runs = [
        watched(Half(dtype), lambda model: model(batch()), depth=0)
        for dtype in (torch.float32, torch.bfloat16)
    ]

    assert samerun.compare(*runs).verdict == "close"


def test_a_deep_module_that_the_program_calls_is_recorded(watched):
    run = watched(Net(), lambda model: model.blocks[0](torch.ones(8)), depth=0)

    assert modules(run, "output") == modules(run, "parameter") == {"blocks.0"}


def test_a_deep_module_that_never_runs_is_still_reported(watched):
    model = Net()
    model.blocks[0].spare = nn.Linear(2, 2)

    run = watched(model, train, depth=1)

    assert [item.name for item in samerun.compare(run, run).unobserved] == ["blocks.0.spare"]


def test_the_command_takes_depth_zero(cli, script, tmp_path):
    script("import torch\ntorch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(2))")

    assert cli("record", "-o", "run", "--depth", "0", "script.py").returncode == 0
    assert modules(tmp_path / "run", "output", "parameter") == {""}


@pytest.mark.parametrize("depth", [-1, 1.5, True, "2"])
def test_a_bad_depth_is_refused(folder, depth):
    with pytest.raises(ValueError, match="depth must be a whole number"):
        samerun.record(folder(), depth=depth)
