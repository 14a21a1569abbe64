import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from models import Net, arrays, batch, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun


def backward_from(x):
    return lambda model: model(x).sum().backward()


def unobserved(run):
    return {item.name: item.reason for item in samerun.load(run).unobserved}


def test_swapped_parameters_keep_their_gradients_recorded(watched):
    def program(model):
        for dtype in (torch.float32, torch.float64):
            model.to(dtype)(torch.ones(2, dtype=dtype)).sum().backward()
            samerun.step()

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        entries = samerun.load(watched(nn.Linear(2, 2, bias=False), program)).entries
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)

    assert [e.dtype for e in entries if e.kind == "parameter_gradient"] == ["float32", "float64"]


def test_recording_changes_no_bit_and_draws_no_number(watched):
    def model():
        return nn.Sequential(Net(), nn.Dropout(0.3))

    plain, recorded = model(), model()
    losses = train(plain)
    state = torch.get_rng_state()

    watched(recorded, lambda m: losses.extend(train(m)))

    assert losses[:3] == losses[3:]
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))


def test_an_in_place_op_does_not_rewrite_the_record(watched):
    x = torch.tensor([-1.0, 2.0], requires_grad=True)

    run = watched(nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), backward_from(x.clone()))

    assert arrays(run, "output")["0.output"].tolist() == [-1, 2]
    assert arrays(run, "gradient")["0.output"].tolist() == [0, 1]
    assert arrays(run, "gradient")["1.output"].tolist() == [1, 1]


def test_in_place_and_out_of_place_give_the_same_entries(watched):
    out_of_place = Net()
    for block in out_of_place.blocks:
        block.act.inplace = False

    assert (
        samerun.compare(watched(Net(), train), watched(out_of_place, train)).verdict == "identical"
    )


def test_each_sibling_passes_back_its_own_share(watched):
    model = Net()
    run = watched(model, backward_from(batch()))
    reaching, passed = arrays(run, "gradient"), arrays(run, "input_gradient")

    for name in ("left", "right"):
        weight = getattr(model.blocks[0], name).weight.detach().numpy()
        expected = reaching[f"blocks.0.{name}.output"] @ weight
        np.testing.assert_allclose(passed[f"blocks.0.{name}.input.input"], expected, atol=1e-6)
    assert np.array_equal(passed["blocks.1.input.x"], reaching["blocks.0.output"])


def test_a_reused_module_keeps_every_call(watched):
    def program(relu):
        x = torch.tensor([1.0], requires_grad=True)
        (relu(x * 1) + 10 * relu(x * 2)).backward()

    run = watched(nn.ReLU(), program)

    assert arrays(run, "output") == {"output": [1], ("output", 1): [2]}
    assert arrays(run, "gradient") == {"output": [1], ("output", 1): [10]}
    assert samerun.load(run).entries[0].model == "ReLU"


def test_arguments_are_named_as_in_forward(watched):
    class Model(nn.Module):
        def forward(self, x, *rest, scale=1.0, cache=None, **more):
            return {"y": x * scale, "pair": (x, None)}

    one = torch.ones(2)
    run = watched(Model(), lambda m: m(one, one, scale=2.0, cache=object(), module={"k": one}))

    assert list(arrays(run, "input")) == [
        "input.x",
        "input.rest.0",
        "input.module.k",
        "input.scale",
    ]
    assert list(arrays(run, "output")) == ["output.y", "output.pair.0"]
    assert unobserved(run) == {"input.cache": "not_data"}
    assert samerun.compare(run, run).verdict == "identical"


@pytest.mark.parametrize(
    ("wrap", "verdict"),
    [(torch.distributions.Normal, "different"), (slice, "inconclusive")],
)
def test_an_output_that_is_an_object_is_not_passed_over(watched, wrap, verdict):
    def run(spread):
        model = Net()
        model.forward = lambda x: wrap(model.embed(x), spread)
        return watched(model, lambda m: m(batch()))

    assert samerun.compare(run(1.0), run(2.0)).verdict == verdict


@pytest.mark.parametrize(("fullgraph", "verdict"), [(True, "inconclusive"), (False, "identical")])
def test_logging_inside_compiled_code_does_not_raise(folder, fullgraph, verdict):
    @torch.compile(backend="eager", fullgraph=fullgraph)
    def double(x):
        samerun.log("x", x)
        return x * 2

    torch.compiler.reset()
    with samerun.record(folder()) as run:
        for _ in range(12):
            assert double(torch.ones(2)).tolist() == [2, 2]
            samerun.step()

    assert len(samerun.load(run.path).entries) == 12
    assert samerun.compare(run.path, run.path).verdict == verdict


def test_tied_weights_take_the_first_key_and_the_whole_gradient(watched):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight

    run = watched(model, backward_from(torch.tensor([1, 2])))

    assert list(arrays(run, "parameter")) == ["0.weight"]
    assert np.array_equal(arrays(run, "parameter_gradient")["0.weight"], model[0].weight.grad)


def test_weights_as_first_used_and_gradients_before_clipping(watched):
    def program(model):
        for step in range(2):
            model(batch(step)[0]).pow(3).sum().backward()
        expected.append(model.weight.grad.clone())
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    expected = []
    run = watched(nn.BatchNorm1d(4), program)

    assert not arrays(run, "parameter")["running_mean"].any()
    assert np.array_equal(arrays(run, "parameter_gradient")["weight", 1], expected[0])


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.child, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.child.forward(x)


def test_a_child_called_through_forward_is_unobserved_but_its_weights_count(watched):
    reference = watched(Direct(), train)
    other_child, other_spare = Direct(), Direct()
    other_child.child.weight.data += 1
    other_spare.spare.weight.data += 1

    assert unobserved(reference) == {"child": "not_called", "spare": "not_called"}
    culprit = samerun.compare(reference, watched(other_child, train)).culprit
    assert (culprit.module, culprit.cause) == ("child", "parameter")
    assert samerun.compare(reference, watched(other_spare, train)).verdict == "identical"


def test_a_part_that_one_run_never_calls_from_outside_is_missing(watched):
    both = watched(Direct(), lambda m: (m.child(batch()), m.spare(batch())))

    assert (
        samerun.compare(both, watched(Direct(), lambda m: m.child(batch()))).verdict == "different"
    )


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.options = nn.Linear(4, 8), options
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.body, x, **self.options) if self.options else self.body(x)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_and_loses_no_entry(watched, reentrant):
    plain = watched(Checkpointed(), train)

    result = samerun.compare(plain, watched(Checkpointed(use_reentrant=reentrant), train))
    assert result.verdict == "identical"

    forgetful = Checkpointed(use_reentrant=reentrant, preserve_rng_state=False)
    result = samerun.compare(plain, watched(forgetful, train))
    assert (result.culprit.step, result.culprit.cause) == (0, "backward")
    assert result.culprit.module.startswith("body.")
    assert (0, "loss") not in {(found.step, found.name) for found in result.findings}


def test_the_fused_fast_path_stays(watched):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    with torch.no_grad():
        run, expected = watched(layer, lambda m: m(batch())), layer(batch())

    assert list(arrays(run, "output")) == ["output"]
    assert np.array_equal(arrays(run, "output")["output"], expected)
    assert set(arrays(run, "parameter")) == set(layer.state_dict())


def test_the_model_stays_fit_to_copy_and_pickle(watched):
    def program(model):
        train(model, 1)
        torch.save(model, io.BytesIO())
        copy.deepcopy(model)(batch()).sum().backward()

    plain_call, model = nn.Module.__call__, Net()
    run = watched(model, program)

    assert {entry.step for entry in samerun.load(run).entries} == {0}
    assert nn.Module.__call__ is plain_call
    assert not any(p._post_accumulate_grad_hooks or p._backward_hooks for p in model.parameters())


def test_neither_models_nor_activations_are_kept_alive(folder):
    with samerun.record(folder()) as run:
        model, seen = run.watch(Net()), []
        model.head.register_forward_pre_hook(lambda _, x: seen.append(x[0].untyped_storage()))
        model(batch())
        activation = weakref.ref(seen.pop())
        assert activation() is None
        reference = weakref.ref(model)
        del model
        gc.collect()
        assert reference() is None


def compile_whole(model, backend):
    return torch.compile(model, fullgraph=True, backend=backend)


def compile_in_place(model, backend):
    model.compile(fullgraph=True, backend=backend)
    return model


def compile_forward(model, backend):
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize("compiled", [compile_whole, compile_in_place, compile_forward])
def test_compiled_code_stays_compiled(watched, compiled):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs = []
    torch.compiler.reset()
    eager = watched(Net(), train)

    run = watched(compiled(Net(), backend), train)

    assert len(graphs) == 1
    assert list(arrays(run, "output")) == ["output"]
    assert set(arrays(run, "parameter_gradient")) == set(Net().state_dict())
    assert unobserved(run)["blocks.0.norm"] == "compiled"
    assert samerun.compare(eager, run).verdict == "identical"
    inside = watched(compiled(Net(), backend), train, eager=True)
    assert len(samerun.load(inside).entries) == len(samerun.load(eager).entries)


def test_inductor_keeps_its_bits(watched):
    torch.compiler.reset()
    losses = []
    run = watched(torch.compile(Net()), lambda m: losses.extend(train(m)))
    torch.compiler.reset()

    assert train(torch.compile(Net())) == losses
    assert samerun.compare(watched(Net(), train), run).verdict == "close"


def test_graph_breaks_and_compiled_children(watched):
    class Breaking(nn.Tanh):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.tanh()

    def graphs_of(record):
        graphs, model = [], Net()
        model.blocks[1].act = Breaking()
        torch.compiler.reset()
        model.blocks[1] = torch.compile(model.blocks[1], backend=lambda g, _: graphs.append(g) or g)
        return record(model), len(graphs)

    run, count = graphs_of(lambda model: watched(model, train))

    assert count == graphs_of(train)[1]
    assert {"blocks.1.output", "blocks.0.norm.output"} <= set(arrays(run, "output"))
    assert "blocks.1.norm.weight" in arrays(run, "parameter")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_tracing_and_transforms_still_work(watched):
    def program(model):
        torch.jit.trace(model, batch(), check_trace=False)
        torch.export.export(model, (batch(),))
        torch.fx.symbolic_trace(model)
        results.append(torch.func.grad(lambda x: model(x).sum())(batch()))
        results.append(torch.vmap(model)(batch()))

    results = []
    watched(Net(), program)
    scripted = watched(torch.jit.script(Net()), lambda m: train(m, 1))

    assert torch.allclose(results[1], Net()(batch()), atol=1e-6)
    assert samerun.compare(watched(Net(), lambda m: train(m, 1)), scripted).exit_status == 0


def test_lazy_modules_inference_mode_and_double_backward(watched):
    def program(model):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.pow(2).sum().backward()
        with torch.inference_mode():
            model(batch())

    run = watched(nn.Sequential(nn.LazyLinear(3), nn.Tanh()), program)

    assert set(arrays(run, "parameter")) == {"0.weight", "0.bias"}
    assert ("output", 1) in arrays(run, "output")
    assert samerun.compare(run, run).verdict == "identical"


def test_an_error_in_the_model_passes_through(watched):
    def program(model):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(7))
        model(batch())

    assert ("output", 1) in arrays(watched(Net(), program), "output")


@pytest.mark.parametrize("width", [64, 600])
def test_activations_have_first_claim_on_the_budget(watched, width):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))
    activation = 4 * width * (width // 2)
    budget = 5 * activation + 4 * width * width

    run = watched(model, lambda m: m(torch.randn(width // 2, width)), budget=budget)

    entries = samerun.load(run).entries
    assert all(entry.array().size for entry in entries if entry.kind != "parameter")
    assert (
        sum(entry.array().size > 0 for entry in entries if entry.kind == "parameter" and entry.full)
        == 1
    )


def test_models_are_named(folder):
    with samerun.record(folder()) as run:
        models = [run.watch(Net()), run.watch(Net(), "teacher"), run.watch(Net())]
        for model in models:
            model(batch())
        with pytest.raises(ValueError, match="already named"):
            run.watch(Net(), "teacher")
        with pytest.raises(ValueError, match="takes a"):
            run.watch(len)

    assert {entry.model for entry in samerun.load(run.path).entries} == {
        "model",
        "teacher",
        "model_1",
    }


def test_compiled_zeros_for_an_unused_head_are_no_difference(watched):
    class TwoHeads(Direct):
        def forward(self, x):
            return self.child(x), self.spare(x)

    def program(model):
        model(batch())[0].sum().backward()

    torch.compiler.reset()
    compiled = watched(torch.compile(TwoHeads(), backend="aot_eager"), program)

    assert samerun.compare(watched(TwoHeads(), program), compiled).verdict == "identical"
