import io
import sys
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import samerun

X = np.random.default_rng(0).normal(size=(5, 6, 8)).astype("float32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.norm(x + self.body(x))).reshape(x.shape[0], -1)


@pytest.fixture(scope="module")
def exported():
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Net().eval(), (torch.zeros(1, 6, 8),), file, dynamo=False, input_names=["x"],
            output_names=["y"], dynamic_axes={"x": [0]},
        )  # fmt: skip
    return file.getvalue()


@pytest.fixture
def recorded(watched):
    def record(model, options=None, **feed):
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        session = ort.InferenceSession(source, options)
        return watched(session, lambda session: session.run(None, feed or {"x": X}))

    return record


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')


def arrays(path, kind):
    return {e.name: e.array() for e in samerun.load(path).entries if e.kind == kind}


def with_epsilon(exported, epsilon):
    model = onnx.load_model_from_string(exported)
    node = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    next(item for item in node.attribute if item.name == "epsilon").f = epsilon
    return model


def test_inner_tensors_get_the_exporters_names(exported, recorded, watched):
    path, plain = recorded(exported), ort.InferenceSession.run
    original = arrays(watched(Net(), lambda net: net(torch.tensor(X))), "output")
    outputs = arrays(path, "output")

    assert (
        outputs.pop("output.y").tobytes()
        == ort.InferenceSession(exported).run(None, {"x": X})[0].tobytes()
    )
    assert list(outputs) == list(original)[:-1]
    for name, array in outputs.items():
        np.testing.assert_allclose(array, original[name], atol=1e-5)
    assert arrays(path, "parameter").keys() == Net().state_dict().keys()
    assert {e.caller for e in samerun.load(path).entries if e.name == "body.1.output"} == {"body"}
    assert samerun.compare(path, recorded(exported)).not_covered == []
    assert plain is ort.capi.onnxruntime_inference_collection.Session.run


def test_a_changed_attribute_or_weight_is_blamed(exported, recorded):
    reference, model = recorded(exported), onnx.load_model_from_string(exported)
    weight = next(tensor for tensor in model.graph.initializer if tensor.dims == [16, 8])
    weight.CopyFrom(numpy_helper.from_array(1.01 * numpy_helper.to_array(weight), weight.name))
    culprits = [
        samerun.compare(reference, recorded(m)).culprit
        for m in (with_epsilon(exported, 0.01), model)
    ]

    assert [(c.module, c.cause) for c in culprits] == [("norm", "forward"), ("body.2", "parameter")]


def test_external_data_and_the_users_options(exported, recorded, tmp_path):
    options, saved = ort.SessionOptions(), tmp_path / "optimised.onnx"
    options.optimized_model_filepath = str(saved)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = ort.InferenceSession(exported, options)
    before = saved.read_bytes()
    with samerun.record(tmp_path / "whole") as run:
        run.watch(session).run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    path = tmp_path / "parts" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load_model_from_string(exported), path, save_as_external_data=True, size_threshold=0
    )
    result = samerun.compare(run.path, recorded(path))

    assert (result.verdict, result.not_covered) == ("identical", [])
    assert saved.read_bytes() == before
    assert options.optimized_model_filepath == str(saved)


def test_the_optimiser_is_blamed_for_what_it_changes(recorded):
    # With this switch ONNX Runtime replaces GELU by its tanh form.
    model = graph(
        """(float[5, 6, 8] x) => (float[5, 6, 8] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
            a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  e = Mul(d, half)  y = Neg(e) }"""
    )
    options = ort.SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    result = samerun.compare(recorded(model), recorded(model, options))

    assert (result.culprit.module, result.culprit.reason) == ("", "compiler")
    assert "graph optimiser" in str(result)


def test_a_module_that_is_called_twice_and_a_shuffled_file(recorded):
    model = graph(
        "(float[5, 6, 8] x) => (float[5, 6, 8] y) { y = Relu(b)  b = Neg(a)  a = Relu(x) }"
    )
    for node, (path, kind) in zip(
        model.graph.node, [("act", "ReLU"), ("flip", "Flip"), ("act", "ReLU")], strict=True
    ):
        notes = {
            "name_scopes": ["", path, "op"],
            "class_hierarchy": ["Net", f"torch.nn.{kind}", "aten.op"],
        }
        helper.set_metadata_props(
            node, {f"pkg.torch.onnx.{key}": repr(value) for key, value in notes.items()}
        )
    outputs = [e for e in samerun.load(recorded(model)).entries if e.kind == "output"]

    assert [(e.module, e.module_type, e.call) for e in outputs[:-1]] == [
        ("act", "ReLU", 0), ("flip", "Flip", 0), ("act", "ReLU", 1),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("c = Constant <value = bool {1}> ()  y = If(c) <then_branch = t () => (float[5, 6, 8] a) { a = Neg(x) }, else_branch = e () => (float[5, 6, 8] b) { b = Abs(x) }>", "inside the subgraphs of 1 node"),
        ("n = RandomNormalLike(x)  y = Add(x, n)", "draw other numbers"),
    ],
)  # fmt: skip
def test_what_cannot_be_seen_is_listed(recorded, text, sentence):
    path = recorded(graph(f"(float[5, 6, 8] x) => (float[5, 6, 8] y) {{ {text} }}"))

    assert "output.y" in arrays(path, "output")
    assert sentence in samerun.compare(path, path).not_covered[0]


def test_without_onnx_the_outputs_are_still_recorded(exported, recorded, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "samerun.watchers.onnxruntime.inside", False)
    path = recorded(exported)

    assert list(arrays(path, "output")) == ["output.y"]
    assert "onnx is not installed" in samerun.compare(path, path).not_covered[0]


def test_sessions_are_found_and_one_that_never_runs_is_no_pass(exported, folder, watched):
    with samerun.record(folder()) as run:
        run.watch_everything("onnxruntime")
        session = ort.InferenceSession(exported)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
    idle = watched(session, lambda session: None)

    assert arrays(run.path, "output")["output.0"].shape == (5, 24)
    assert "IOBinding" in samerun.load(run.path).coverage.gaps[0]
    assert samerun.compare(idle, idle).verdict == "inconclusive"


def test_a_quantised_export_has_the_same_boundaries(exported, recorded, tmp_path):
    quantize_dynamic(
        onnx.load_model_from_string(exported),
        tmp_path / "small.onnx",
        per_channel=True,
        reduce_range=True,
    )
    reference, small = recorded(exported), recorded(tmp_path / "small.onnx")

    for kind in ("input", "output", "parameter"):
        ours, theirs = arrays(reference, kind), arrays(small, kind)
        assert ours.keys() == theirs.keys()
        for name, array in ours.items():
            np.testing.assert_allclose(theirs[name], array, atol=0.1)
    assert {e.quantised for e in samerun.load(small).entries if e.name == "head.weight"} == {"int8"}


def test_an_export_meets_its_torch_model(exported, recorded, watched):
    reference = watched(Net(), lambda net: net(torch.tensor(X)))
    faulty = recorded(with_epsilon(exported, 0.01))

    assert samerun.compare(reference, recorded(exported), align=True).verdict == "close"
    assert samerun.compare(reference, faulty, align=True).culprit.module == "norm"


def test_quantised_modules_are_ranked_by_their_own_loss(exported, recorded, watched, tmp_path):
    path, net = tmp_path / "small.onnx", Net()
    quantize_dynamic(onnx.load_model_from_string(exported), path, reduce_range=True)
    small = recorded(path)
    result = samerun.compare(watched(net, lambda net: net(torch.tensor(X))), small, align=True)
    inputs, outputs, own = arrays(small, "input"), arrays(small, "output"), {}
    for name in ("body.0", "body.2", "head"):
        exact = net.get_submodule(name)(torch.tensor(inputs[f"{name}.input.0"])).detach().numpy()
        own[name] = np.linalg.norm(outputs[f"{name}.output"] - exact) / np.linalg.norm(exact)

    assert [loss.module for loss in result.losses] == sorted(own, key=own.get, reverse=True)
    assert {loss.module: loss.error for loss in result.losses} == pytest.approx(own, rel=0.05)
    assert f"relative error\n  {result.losses[0].module}: " in str(result)
