"""Replay, noise, operations and widening act on torch alone, so nothing asks for them elsewhere."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import samerun

GRAPH = """
    <ir_version: 10, opset_import: ["" : 18]>
    g ({dtype}[4, 64] x) => ({dtype}[4, 64] y) {{
        factor = Constant<value_float = {factor}>()
        cast = CastLike(factor, x)
        ["/scale/Mul"] scaled = Mul(x, cast)
        ["/root/Sqrt"] y = Sqrt(scaled)
    }}
"""
PROGRAM = """
    import sys, numpy as np, onnxruntime
    x = np.linspace(1, 2, 256, dtype="float16").reshape(4, 64)
    onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})
"""


@pytest.fixture
def graph(tmp_path):
    def save(factor, dtype="float16"):
        path = str(tmp_path / f"{dtype}{factor}.onnx")
        onnx.save(onnx.parser.parse_model(GRAPH.format(dtype=dtype, factor=factor)), path)
        return path

    return save


def test_a_diff_across_dtypes_suggests_no_replay(graph, watched):
    def run(dtype, name):
        x = np.linspace(1, 2, 256, dtype=dtype).reshape(4, 64)
        session = onnxruntime.InferenceSession(graph(2.0, name))
        return watched(session, lambda session: session.run(None, {"x": x}))

    result = samerun.compare(run("float32", "float"), run("float16", "float16"))

    assert result.mixed_precision
    assert result.not_torch == ("reference", "candidate")
    assert "--replay" not in str(result)


def test_a_doubt_suggests_no_noise_run(watched):
    def run(error):
        noise = ", ".join(map(str, 1 + error * np.resize([1.0, -1.0], 64)))
        text = GRAPH.replace("value_float =", "value_floats =")
        model = onnx.parser.parse_model(text.format(dtype="float", factor=f"[{noise}]"))
        x = np.linspace(1, 2, 256, dtype="float32").reshape(4, 64)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return watched(session, lambda session: session.run(None, {"x": x}))

    result = samerun.compare(run(0), run(1.5e-5))

    assert result.horizon.reason == "near_limit"
    assert "To settle it, compare the two programs in a higher precision" in str(result)
    assert "--dither" not in str(result)


def test_explain_runs_only_what_can_tell_something(graph, script):
    commands = [[sys.executable, script(PROGRAM), graph(factor)] for factor in (2.0, 3.0)]

    result = samerun.explain(*commands, progress=None)

    assert result.verdict == "different"
    assert [one.how for one in result.inquiry.experiments] == ["10 steps", "10 steps", "1 step"]
    assert "Lines are named only where both programs use torch alone." in str(result)


def test_health_does_not_rerun_for_a_line(graph, script):
    said = []

    result = samerun.health([sys.executable, script(PROGRAM), graph(-1.0)], announce=said.append)

    assert [fault.module for fault in result.faults] == ["root"]
    assert len(said) == 1
