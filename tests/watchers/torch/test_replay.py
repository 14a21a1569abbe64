import pytest
import torch
import transformers
from models import Net, ScaleGradient, batch, train
from torch import nn

import samerun


def one_step(dtype):
    # Not Adam, whose epsilon is zero in float16.
    return lambda model: train(
        model, 1, torch.optim.SGD(model.parameters(), 0.01), lambda step: batch(step).to(dtype)
    )


def faults(*runs):
    return {fault.module: fault.cause for fault in samerun.compare(*runs).faults}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_faulty_module_is_listed_and_no_other(watched, dtype):
    reference, faulty = watched(Net(), one_step(torch.float32)), Net().to(dtype)
    faulty.blocks[0].left.register_forward_hook(lambda _, __, output: output * 1.04)
    faulty.blocks[1].scale = 0.52
    faulty.head.register_forward_pre_hook(lambda _, x: ScaleGradient.apply(x[0], 1.05))

    clean = samerun.compare(reference, watched(Net().to(dtype), one_step(dtype), replay=reference))
    run = watched(faulty, one_step(dtype), replay=reference)

    assert clean.verdict == ("identical" if dtype == torch.float32 else "close")
    assert faults(reference, run) == {
        "blocks.0.left": "forward",
        "blocks.1": "forward",
        "head": "backward",
    }
    assert "3 modules differ on their own" in str(samerun.compare(reference, run))


def test_the_trial_leaves_no_trace(watched):
    def run(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5)).bfloat16()
        return watched(model, lambda m: train(m, 2, data=lambda s: batch(s).bfloat16()), **options)

    reference = run()

    assert samerun.compare(reference, run(replay=reference)).verdict == "identical"


def test_containers_keep_their_types_under_autocast(watched):
    def program(autocast):
        def run(model):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                tokens = torch.arange(12).reshape(2, 6)
                model(tokens, labels=tokens).loss.backward()

        return run

    def model():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=20)
        ).eval()

    reference = watched(model(), program(False))

    assert (
        samerun.compare(reference, watched(model(), program(True), replay=reference)).verdict
        == "close"
    )
    assert f"--replay {reference}" in str(
        samerun.compare(reference, watched(model(), program(True)))
    )


def test_a_reference_that_cannot_be_followed_never_passes(watched, logged):
    short, other = watched(Net(), one_step(torch.float32)), Net()
    other.head = nn.Linear(8, 3)

    for reference in (watched(Net(), train, level="digest"), logged(1)):
        with pytest.raises(ValueError, match="only digests"):
            watched(Net(), train, replay=reference)
    with pytest.raises(ValueError, match=r"head\.weight has shape \[2, 8\]"):
        watched(other, train, replay=short)
    longer = watched(
        Net(), lambda m: train(m, 3, torch.optim.SGD(m.parameters(), 0.01)), replay=short
    )
    assert samerun.compare(short, longer).verdict == "inconclusive"


def test_the_command(cli, script):
    source = """
        import sys, torch
        torch.manual_seed(0)
        dtype = getattr(torch, sys.argv[1])
        norm = torch.nn.LayerNorm(32, float(sys.argv[2]))
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), norm)
        model.to(dtype)(torch.randn(8, 32).to(dtype))
    """
    cli("record", "-o", "a", script(source), "float32", "1e-5")
    cli("record", "-o", "b", script(source), "bfloat16", "0.02")
    plain = cli("diff", "a", "b").stdout
    assert "forward pass, in 1 (LayerNorm)" in plain

    cli(*plain.split("  samerun ")[1].splitlines()[0].split())

    assert "forward pass, in 1 (LayerNorm)" in cli("diff", "a", "b-replay").stdout


def test_a_shortcut_that_returns_its_input_is_not_counted_twice(watched):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.branch = nn.Linear(4, 4), nn.Linear(4, 4)
            self.shortcut = nn.Sequential(nn.Identity())

        def forward(self, x):
            x = self.first(x)
            return self.branch(x) + self.shortcut(x)

    reference = watched(Residual(), train)

    assert (
        samerun.compare(reference, watched(Residual(), train, replay=reference)).verdict
        == "identical"
    )


@pytest.mark.parametrize("factor", [1.0, 1.025])
def test_weights_that_were_only_cast_hide_no_fault(watched, factor):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))

    half, x = model().bfloat16(), torch.randn(8, 64)
    half[1].register_forward_hook(lambda module, inputs, output: output * factor)
    reference = watched(model(), lambda model: model(x))
    replay = watched(half, lambda model: model(x.bfloat16()), replay=reference)

    result = samerun.compare(reference, replay)

    assert [fault.module for fault in result.faults] == ["1"] * (factor != 1)
