"""What needs a process of its own: several devices, Keras's back ends, and `samerun record`."""

import json

import numpy as np
import pytest

import samerun
from samerun.storage import layout
from samerun.storage.documents import read_document, write_document

pytestmark = pytest.mark.framework

KERAS = """
import keras, numpy as np, samerun
from keras import layers

class Scale(layers.Layer):
    def __init__(self, names):
        super().__init__()
        self.factors = [self.add_weight((), "ones", name=name) for name in names]
    def call(self, x):
        return x * self.factors[0] * self.factors[1]

class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.unnamed, self.alike = Scale([None, None]), Scale(["w", "w"])
        self.each = layers.TimeDistributed(layers.Dense(2, kernel_initializer="ones"))
        self.rnn = layers.Bidirectional(layers.GRU(1, kernel_initializer="ones", recurrent_initializer="ones"))
    def call(self, x):
        return self.rnn(self.each(self.alike(self.unnamed(x))))

x = np.linspace(0, 1, 16, dtype="float32").reshape(4, 2, 2)
for path in ("a", "b", "c"):
    model = Net()
    model.compile(jit_compile=keras.backend.backend() == "jax")
    model(keras.KerasTensor(x.shape))
    if path == "c":
        model.rnn.backward_layer.cell.kernel.assign(np.zeros((2, 3)))
    with samerun.record(path) as run:
        run.watch(model).predict_on_batch(x)
print(len(model.weights))
"""

DEVICES = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
import equinox as eqx, jax, numpy as np, samerun
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

class Gain(eqx.Module):
    gain: jax.Array
    def __call__(self, x):
        samerun.log("x", x)
        return self.gain * x

x, model = np.arange(4, dtype="float32"), Gain(np.array(2, "float32"))
line, square = Mesh(jax.devices(), "a"), Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
call = lambda model, x: model(x)
slope = lambda f: jax.jit(jax.grad(lambda model, x: f(model, x).sum()))
split = lambda mesh: jax.shard_map(call, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"), axis_names={"a"})
with samerun.record("devices") as run:
    run.watch(model)
    for program in (
        lambda: slope(call)(model, jax.device_put(x, NamedSharding(line, P("a")))),
        lambda: slope(split(line))(model, x),
        lambda: jax.pmap(call, in_axes=(None, 0))(model, x),
        lambda: jax.jit(split(square))(model, x),
        lambda: jax.jit(lambda key: samerun.log("x", key))(key := jax.random.key(7)) or samerun.log("x", key),
    ):
        program()
        samerun.step()
"""


def check_keras(tmp_path, done):
    assert done.returncode == 0, done.stderr
    a, b, c = (tmp_path / name for name in "abc")
    culprit = samerun.compare(a, c).culprit

    assert sum(e.kind == "parameter" for e in samerun.load(a).entries) == json.loads(done.stdout)
    assert samerun.compare(a, b).verdict == "identical"
    assert "each.layer" in [item.name for item in samerun.load(a).unobserved]
    assert (culprit.module, culprit.cause) == ("rnn.backward_layer.cell", "parameter")


def test_keras_on_torch(tmp_path, script, python):
    check_keras(tmp_path, python(script(KERAS), env={"KERAS_BACKEND": "torch"}))


def test_several_devices_and_keras_on_jax(tmp_path, script, python):
    parallel = "keras.distribution.set_distribution(keras.distribution.DataParallel())"
    program = DEVICES + KERAS.replace("import layers", f"import layers; {parallel}")
    check_keras(tmp_path, python(script(program), env={"KERAS_BACKEND": "jax"}))
    run = samerun.load(tmp_path / "devices")

    def values(name, kind="value"):
        found = [e for e in run.entries if (e.name, e.kind) == (name, kind)]
        return [(e.step, e.gap or e.array().tolist()) for e in found]

    assert values("output", "output") == [
        (0, [0, 2, 4, 6]),
        (1, [[0], [2], [4], [6]]),
        (2, [0, 2, 4, 6]),
    ]
    assert values("gain", "parameter") == [(0, 2), (1, 2), (2, 2)]
    assert values("gain", "parameter_gradient") == [(0, 6), (1, 6)]
    assert values("x")[:5] == [(0, [0, 1, 2, 3]), (1, [0]), (1, [1]), (1, [2]), (1, [3])]
    assert "only some axes" in values("x")[-3][1]
    assert values("x")[-2:] == [(4, [0, 7]), (4, [0, 7])]


def test_record_finds_models_and_ends_steps_by_itself(tmp_path, script, cli):
    program = """
        import itertools, numpy as np, jax, optax, equinox as eqx, samerun
        import flax.linen as nn
        from flax import nnx
        from flax.training.train_state import TrainState

        class Double(eqx.Module):
            def __call__(self, x): return 2 * x

        class Halve(nnx.Module):
            def __call__(self, x): return x / 2

        dense = nn.jit(nn.Dense)(1, use_bias=False)
        state = TrainState.create(apply_fn=dense.apply, params={"kernel": np.ones((1, 1), "f4")}, tx=optax.sgd(1.0))

        @jax.jit
        def step(state, x):
            loss = lambda params: Halve()(Double()(state.apply_fn({"params": params}, x))).sum()
            value, gradients = jax.value_and_grad(loss)(state.params)
            return state.apply_gradients(grads=gradients), value

        for _ in itertools.count():
            state, loss = step(state, np.ones(1, "f4"))
            samerun.log("loss", loss)
    """
    done = cli("record", "-o", "run", "--stop-after", 2, script(program))
    run = samerun.load(tmp_path / "run")

    assert done.returncode == 0, done.stderr
    assert run.complete
    assert [(e.step, e.model, e.array().item()) for e in run.entries if e.kind == "output"] == [
        (0, "model", 1), (0, "Double", 2), (0, "Halve", 1),
        (1, "model", 0), (1, "Double", 0), (1, "Halve", 0),
    ]  # fmt: skip

    # The first release saw only what this program logs, all in one step.
    with samerun.record(tmp_path / "early"):
        for loss in (1, 0):
            samerun.log("loss", np.float32(loss))
    ending = tmp_path / "early" / "rank-0" / "end.json"
    note = read_document(ending, layout.Ending)
    note.has_coverage = False
    write_document(ending, note)
    (ending.parent / layout.COVERAGE).unlink()
    result = samerun.compare(tmp_path / "early", tmp_path / "run")

    assert result.verdict == "identical"
    assert any("could not watch" in sentence for sentence in result.not_covered)
