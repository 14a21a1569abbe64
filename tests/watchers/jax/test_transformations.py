"""What every library on JAX shares, tried with Equinox, whose modules are the quickest to build."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import samerun
from samerun.adapters.jax import compat, support
from samerun.core.errors import UsageError

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, gradient: (1.01 * gradient,))


class Layer(eqx.Module):
    weight: jax.Array
    fault: str = eqx.field(static=True, default="")

    def __call__(self, x):
        x = steeper(x) if self.fault == "backward" else x
        return jnp.tanh(x @ self.weight) * (1.01 if self.fault == "forward" else 1) + x * x


class Net(eqx.Module):
    layers: list
    through: object = eqx.field(static=True)

    def __call__(self, x):
        for layer in reversed(self.layers):
            x = x + self.through(layer, x)
        return x

    def encode(self, x):
        return 2 * self.layers[0](x)


class Stack(eqx.Module):
    layers: Layer

    def __call__(self, x):
        return jax.lax.scan(lambda x, layer: (layer(x), None), x, self.layers)[0]


def call(layer, x):
    return layer(x)


def make(through=call, fault="", seed=1):
    first, second = np.random.default_rng(seed).normal(size=(2, 3, 3)).astype("float32") / 2
    return Net([Layer(first, fault), Layer(second)], through)


def gradients(model, x=X):
    return jax.grad(lambda model, x: model(x).sum(), (0, 1))(model, x)


def entries(path):
    return {(e.kind, e.name, e.call): e for e in samerun.load(path).entries if e.step == 0}


def same_bits(one, other):
    return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    model = make()
    with samerun.record(tmp_path_factory.mktemp("eager")) as run:
        watched = gradients(run.watch(model))
    return run.path, watched


@pytest.fixture(scope="module")
def jitted(tmp_path_factory):
    model, step = make(), jax.jit(gradients)
    plain = step(model, X)  # traced before the recording
    with samerun.record(tmp_path_factory.mktemp("jitted")) as run:
        watched = step(run.watch(model), X)
    return run.path, watched, plain, step


def test_eager_gradients_are_recorded_and_keep_their_bits(eager):
    found, model = entries(eager[0]), make()
    hidden = X + model.layers[1](X)
    share = jax.grad(lambda x: model.layers[0](x).sum())(hidden)

    assert same_bits(eager[1], gradients(model))
    assert same_bits(found["output", "output", 0].array(), model(X))
    assert same_bits(found["input_gradient", "input.x", 0].array(), eager[1][1])
    assert same_bits(
        found["parameter_gradient", "layers.1.weight", 0].array(), eager[1][0].layers[1]
    )
    # Without the residual's share, which reaches the same tensor.
    np.testing.assert_allclose(found["input_gradient", "layers.0.input.x", 0].array(), share, 1e-5)
    output = found["output", "layers.0.output", 0]
    assert (output.module, output.module_type, output.caller) == ("layers.0", "Layer", "")


def test_jit_agrees_with_eager_and_says_if_it_changed_a_bit(eager, jitted):
    path, watched, plain, _ = jitted
    result = samerun.compare(eager[0], path)

    assert result.verdict in ("identical", "close")
    assert any("changed some bits" in s for s in result.not_covered) != same_bits(watched, plain)
    assert any("No optax update" in sentence for sentence in result.not_covered)


def test_nothing_stays_after_the_recording(jitted):
    _, _, plain, step = jitted

    assert "samerun" not in str(step.trace(make(), X).jaxpr)
    assert same_bits(step(make(), X), plain)
    assert not hasattr(Layer.__call__, "__wrapped__")
    assert not hasattr(optax.apply_updates, "__wrapped__")
    assert getattr(compat.dispatch, compat.EXECUTE).__module__ == "jax._src.pjit"


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_fault_under_jit_is_blamed_on_its_module(jitted, watched, fault):
    culprit = samerun.compare(jitted[0], watched(make(fault=fault), jax.jit(gradients))).culprit

    assert (culprit.module, culprit.cause) == ("layers.0", fault)


@pytest.mark.parametrize("transformation", [jax.jit, jax.checkpoint])
def test_one_trace_that_serves_two_layers_gives_each_its_name(jitted, watched, transformation):
    path = watched(make(transformation(call)), jax.jit(gradients))

    assert list(entries(path)) == list(entries(jitted[0]))
    assert samerun.compare(jitted[0], path).verdict in ("identical", "close")


def test_vmap_gives_the_batch_axis_first(jitted, watched):
    path = watched(make(), lambda model: jax.jit(jax.vmap(model.__call__, 1))(X.T))

    for key, entry in entries(path).items():
        np.testing.assert_allclose(entry.array(), entries(jitted[0])[key].array(), 1e-5, 1e-6)


def test_scan_numbers_calls_and_their_gradients_alike(watched):
    model = Stack(Layer(np.stack([layer.weight for layer in make().layers])))
    found = entries(watched(model, jax.jit(gradients)))

    assert found["parameter", "layers.weight", 0].shape == (2, 3, 3)
    assert found["output", "layers.output", 1].digest == found["output", "output", 0].digest
    assert found["gradient", "layers.output", 1].array().tolist() == np.ones((4, 3)).tolist()
    assert same_bits(
        found["gradient", "layers.output", 0].array(),
        found["input_gradient", "layers.input.x", 1].array(),
    )


def test_forward_mode_and_a_while_loop_that_gets_no_gradient_still_work(watched):
    def loss(model):
        start = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, model(s[1])), (0, X))[1]
        return jax.jvp(model.__call__, (jax.lax.stop_gradient(model(start)),), (X,))[1].sum()

    found = entries(watched(make(), jax.jit(jax.grad(loss))))

    assert ("output", "output", 2) in found
    assert ("parameter_gradient", "layers.0.weight", 0) in found


def test_models_that_are_built_alike_are_told_apart(folder):
    teacher, student, other = (make(seed=seed) for seed in (1, 2, 3))
    with samerun.record(folder()) as run:
        run.watch(teacher, "teacher"), run.watch(student, "student")
        encode = jax.jit(lambda model: model.encode(X))
        results = [encode(model) for model in (student, other, teacher)]
    loaded = samerun.load(run.path)
    outputs = {e.model: e.array() for e in loaded.entries if e.name == "encode.output"}

    assert same_bits(outputs, {"student": results[0], "teacher": results[2]})
    assert "ran unwatched" in loaded.coverage.gaps[0]


def train(optimizer):
    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(gradients(model)[0], state, model)
        return optax.apply_updates(model, updates), state

    def program(model):
        state = jax.jit(optimizer.init)(model)
        for _ in range(2):
            model, state = step(model, state)
            samerun.step()

    return program


def test_optax_updates_are_compared(watched):
    reference = watched(make(), train(optax.adam(0.01)))
    result = samerun.compare(reference, watched(make(), train(optax.adam(0.01, b2=0.99))))

    assert (result.culprit.cause, result.culprit.reason) == ("update", "settings")
    assert "b2=0.99" in str(result)
    assert not any("No optax update" in sentence for sentence in result.not_covered)
    assert {e.name for e in samerun.load(reference).training if e.kind == "update"} == {
        "layers.0.weight",
        "layers.1.weight",
    }


def test_a_live_check_raises_in_the_callers_thread(jitted, folder):
    model = make(fault="forward")
    with pytest.raises(samerun.Mismatch), samerun.record(folder(), against=jitted[0]) as run:
        jax.jit(call)(run.watch(model), X)


def test_a_model_that_is_never_seen_to_run_is_no_pass(watched):
    model = make()
    compiled = jax.jit(call).lower(model, X).compile()

    def program(model):
        compiled(model, X)
        jax.export.export(jax.jit(lambda x: model(x)))(X).serialize()

    path = watched(model, program)
    result = samerun.compare(path, path)

    assert result.verdict == "inconclusive"
    assert "never called: model" in result.not_covered[0]


def test_an_unsupported_jax_is_an_error_and_still_logs(folder, monkeypatch):
    monkeypatch.delattr("jax._src.interpreters.ad.fancy_transposes")
    for name in ("compat", "gradients"):
        monkeypatch.delitem(sys.modules, f"samerun.adapters.jax.{name}", False)
    monkeypatch.delattr("samerun.adapters.jax.compat")
    support.why_unsupported.cache_clear()
    try:
        with samerun.record(folder()) as run:
            with pytest.raises(UsageError, match=r"jax [\d.]+ is not supported"):
                run.watch(make())
            jax.jit(lambda x: samerun.log("x", x))(1.0)
    finally:
        support.why_unsupported.cache_clear()

    assert [entry.array() for entry in samerun.load(run.path).entries] == [1]


def test_running_statistics_in_a_state_are_buffers(watched):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema", inference=True)
    found = entries(watched(norm, lambda norm: eqx.filter_jit(norm)(X[0], state)))

    assert [e.name for e in found.values() if e.buffer and e.shape] == [
        "ema_state_index.0",
        "ema_state_index.1",
    ]


def test_fields_that_are_functions_or_numbers_are_left_alone(folder):
    def double(x):
        return 2 * x

    with samerun.record(folder()) as run:
        run.watch_everything("equinox")

        class Scaled(eqx.Module):
            weight: jax.Array
            factor: float = 3.0
            activation: object = eqx.field(static=True, default=double)
            default: object = double

            def __call__(self, x):
                return self.activation(x * self.weight) * self.factor

        plain = run.watch(Scaled(X[0], default=None), "scaled")
        jax.jit(call)(plain, X)

    assert Scaled(X[0]).default is double
    assert entries(run.path)["output", "output", 0].model == "scaled"
    assert "__init_subclass__" not in vars(eqx.Module)
