"""The choice of experiments, on scripts that run in this process."""

import runpy

import pytest
import torch

from samerun.recording.options import parse_options
from samerun.recording.processes import Exit
from samerun.recording.recording import Recording
from samerun.storage.opening import open_run
from samerun.workflows.commands import Recorded
from samerun.workflows.investigation import Investigation
from samerun.workflows.programs import Logbook, Program

SCRIPT = """
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        y = x.sigmoid()
        return x * y

def faulty(graph, inputs):
    for node in graph.graph.nodes:
        if node.target == "sigmoid":
            node.target = "tanh"
    graph.recompile()
    return graph

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), Gate()), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = model
while True:
    with torch.autocast("cpu", enabled=False):
        loss = run(torch.randn(16, 8)).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
RENAMED = "nn.Sequential(nn.Linear(8, 8), Gate())", "nn.Linear(8, 8), Gate()"
HALF = "enabled=False", "enabled=True"


@pytest.fixture
def investigate(tmp_path):
    logbook = Logbook(tmp_path, lambda line: None)

    def program(side, edits):
        source, script = SCRIPT, tmp_path / f"{side}.py"
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        script.write_text(source)

        def record(path, *, variables, **options):
            torch.compiler.reset()
            chosen = parse_options(**options)
            with torch.random.fork_rng(), Recording(path, chosen, False, None, None) as recording:
                recording.watch_everything()
                runpy.run_path(str(script))
            return Recorded(open_run(path), Exit(0), 0.0)

        return Program(side, side, record, logbook)

    return lambda old, new: Investigation(
        program("reference", old), program("candidate", new), 2
    ).answer()


def line(result):
    return next(one.text for one in result.culprit.lines if one.side == "candidate")


def runs(result):
    return [experiment.how for experiment in result.inquiry.experiments]


def test_a_harmless_refactor_takes_two_runs(investigate):
    result = investigate([], [("x.sigmoid()", "1 / (1 + (-x).exp())")])

    assert (result.verdict, runs(result)) == ("close", ["2 steps"] * 2)


def test_a_fault_takes_two_more_which_stop_at_its_step(investigate):
    result = investigate([], [("x * y", "x * y * 1.01")])

    assert line(result) == "return x * y * 1.01"
    assert runs(result)[2:] == ["1 step with the operations of model.1.1"] * 2


def test_programs_with_other_names_are_aligned(investigate):
    result = investigate([], [RENAMED, ("x * y", "x * y * 1.01")])

    assert (result.culprit.module, result.culprit.candidate_module) == ("1.1", "2")
    assert line(result) == "return x * y * 1.01"


def test_other_names_alone_are_no_difference(investigate):
    assert investigate([], [RENAMED]).exit_status == 0


def test_a_loss_is_led_to_its_line_in_the_script(investigate):
    result = investigate([], [(".square()", ".abs()")])

    assert (result.culprit.reason, ".abs()" in line(result)) == ("loss", True)


def test_a_fault_that_bfloat16_hides_is_found_in_float32(investigate):
    result = investigate([HALF], [HALF, ("x.sigmoid()", "(x + 0.0005).sigmoid()")])

    assert (result.verdict, line(result)) == ("different", "y = (x + 0.0005).sigmoid()")
    assert "As they are, the runs are close" in str(result)


def test_float32_does_not_overrule_a_fault_of_half_precision(investigate):
    fault = "x * y", "x * y * (1.5 if x.dtype == torch.bfloat16 else 1)"

    result = investigate([HALF], [HALF, fault])

    assert (result.verdict, "1.5" in line(result)) == ("different", True)
    assert "half precision only" in str(result)


@pytest.mark.parametrize("compiled", ["model", "lambda x: model(x)"])
def test_a_compiler_s_fault_is_narrowed_to_the_smallest_module(investigate, compiled):
    result = investigate([], [("run = model", f"run = torch.compile({compiled}, backend=faulty)")])

    assert (result.culprit.module, result.culprit.reason) == ("1.1", "compiler")


def test_a_fault_in_compiled_code_is_not_the_compiler_s(investigate):
    compiled = "run = model", "run = torch.compile(model, backend='eager')"

    result = investigate([], [compiled, ("x * y", "x + y")])

    assert (result.culprit.reason, line(result)) == (None, "return x + y")
