from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf

import samerun


def values(run):
    return [
        (entry.step, entry.name, entry.array().tolist()) for entry in samerun.load(run.path).entries
    ]


def test_jax_logs_under_jit_grad_and_scan(folder):
    def body(carry, x):
        samerun.log("carry", carry)
        return carry * x, None

    @jax.jit
    def slope(start):
        return jax.grad(lambda s: jax.lax.scan(body, s, jnp.array([2.0, 3.0]))[0])(start)

    slope(1.0)  # traced before there is a recording
    with samerun.record(folder()) as run:
        samerun.log("slope", slope(1.0))
        samerun.step()
        slope(5.0)

    assert values(run) == [
        (0, "carry", 1),
        (0, "carry", 2),
        (0, "slope", 6),
        (1, "carry", 5),
        (1, "carry", 10),
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_tensorflow_logs_in_a_function(folder, compiled):
    total = tf.Variable(0.0)

    @tf.function(jit_compile=compiled)
    def add(x):
        total.assign_add(x)
        samerun.log("v", {"x": x, "total": total})

    with samerun.record(folder()) as run:
        for x in (1.0, 2.0):
            add(tf.constant(x))
            samerun.step()

    if compiled:
        assert samerun.compare(run.path, run.path).verdict == "inconclusive"
    else:
        assert values(run) == [(0, "v.x", 1), (0, "v.total", 1), (1, "v.x", 2), (1, "v.total", 3)]


def test_a_keras_model_is_watched_through_training(watched):
    def make(epsilon=1e-3):
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Dense(4),
            keras.layers.LayerNormalization(epsilon=epsilon, name="norm"),
        ]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def train(model):
        for step in range(2):
            losses.append(model.train_on_batch(np.eye(3) + step, np.eye(3, 4)))
            samerun.step()

    losses, plain_call = [], keras.layers.Layer.__call__
    train(make())
    reference = watched(make(), train)

    assert losses[:2] == losses[2:]
    assert keras.layers.Layer.__call__ is plain_call
    assert [
        entry.step for entry in samerun.load(reference).entries if entry.name == "0.kernel"
    ] == [0, 1]
    assert samerun.compare(reference, watched(make(), train)).verdict == "identical"
    result = samerun.compare(reference, watched(make(0.1), train))
    assert (result.culprit.module, result.culprit.cause) == ("norm", "forward")
    assert result.setup[0].path.endswith("epsilon")


def test_the_port_example_finds_its_mistake(python):
    example = Path(__file__).parents[2] / "examples" / "port_to_keras.py"

    assert python(example).stdout.startswith("DIFFERENT from step 0, forward pass, in norm")
    assert python(example, "--mended").stdout.startswith("CLOSE")
