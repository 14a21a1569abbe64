import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import samerun

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
KERNELS = np.random.default_rng(1).normal(size=(2, 3, 3)).astype("float32")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(3, use_bias=False, name="dense")(x), None


class Linen(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, x):
        for name in "ba":
            x, _ = self.block(name=name)(x)
        return x


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return blocks(name="blocks")(x, None)[0]


VARIABLES = {
    "params": {name: {"dense": {"kernel": k}} for name, k in zip("ba", KERNELS, strict=True)}
}


def names(path, kind):
    return [(e.name, e.call) for e in samerun.load(path).entries if e.kind == kind and not e.step]


def differentiate(model, variables=VARIABLES):
    jax.eval_shape(model.init, jax.random.key(0), X)
    jax.jit(jax.grad(lambda variables: model.apply(variables, X).sum()))(variables)


@pytest.fixture(scope="module")
def linen(tmp_path_factory):
    with samerun.record(tmp_path_factory.mktemp("linen")) as run:
        differentiate(run.watch(Linen()))
        Linen().apply(VARIABLES, X)  # another object, which is not watched
    return run.path


def test_linen_modules_are_named_by_their_scopes(linen):
    outputs = ["b.dense.output", "b.output.0", "a.dense.output", "a.output.0", "output"]

    assert names(linen, "output") == [(name, 0) for name in outputs]
    assert names(linen, "parameter") == [("b.dense.kernel", 0), ("a.dense.kernel", 0)]
    assert sorted(names(linen, "parameter_gradient")) == sorted(names(linen, "parameter"))
    assert not hasattr(nn.Module.clone, "__wrapped__")


@pytest.mark.parametrize(
    "model",
    [Linen(nn.jit(Block)), Linen(nn.remat(Block)), nn.jit(Linen)()],
    ids=["jit", "remat", "root"],
)
def test_lifted_transformations_change_no_name(linen, watched, model):
    assert samerun.compare(linen, watched(model, differentiate)).verdict in ("identical", "close")


def test_scanned_linen_layers_are_calls_of_one_module(linen, watched):
    variables = {"params": {"blocks": {"dense": {"kernel": KERNELS}}}}
    path = watched(Scanned(), lambda model: differentiate(model, variables))

    assert names(path, "output")[1::2] == [("blocks.output.0", 0), ("blocks.output.0", 1)]
    assert names(path, "parameter") == [("blocks.dense.kernel", 0)]


def test_the_last_change_of_batch_statistics_is_seen(watched):
    variables = {"batch_stats": {"mean": np.zeros(3, "f4"), "var": np.ones(3, "f4")}}

    def record(momentum):
        norm = nn.BatchNorm(False, momentum=momentum, use_bias=False, use_scale=False)
        return watched(
            norm, lambda norm: jax.jit(lambda v: norm.apply(v, X, mutable=True))(variables)
        )

    result = samerun.compare(record(0.99), record(0.9))

    assert result.verdict == "different"
    assert result.setup[0].path.endswith("momentum")


def linear(kernel):
    return nnx.Linear(3, 3, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))


class Nnx(nnx.Module):
    def __init__(self, epsilon=1e-6):
        self.first, self.last = linear(KERNELS[0]), linear(KERNELS[0])
        self.last.kernel = self.first.kernel
        self.stack = linear(KERNELS.swapaxes(1, 2))
        self.norm = nnx.RMSNorm(3, epsilon=epsilon, use_scale=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        each = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.last(self.norm(each(self.first(x), self.stack)))


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))


def train(model):
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    for _ in range(2):
        step(model, optimizer)
        samerun.step()


def test_nnx_is_watched_through_training(watched):
    model, before = Nnx(), dict(vars(Nnx))
    reference = watched(model, train)
    run = samerun.load(reference)
    result = samerun.compare(reference, watched(Nnx(epsilon=0.1), train))
    updates = {e.name: e for e in run.training if e.kind == "update"}

    assert names(reference, "output") == [
        ("first.output", 0), ("stack.output", 0), ("stack.output", 1), ("norm.output", 0),
        ("last.output", 0), ("output", 0),
    ]  # fmt: skip
    assert updates["first.kernel"].tied == ("last.kernel",)
    assert updates["stack.kernel"].array().tolist() == model.stack.kernel[...].tolist()
    assert (result.culprit.module, result.culprit.cause) == ("norm", "forward")
    assert [change.path for change in result.setup] == ["model.norm.epsilon"]
    assert dict(vars(Nnx)) == before


def test_weights_that_are_loaded_after_watch_are_still_the_models(watched):
    def program(model):
        forward = nnx.jit(lambda model: model(X))
        forward(model)
        model.kernel.set_value(-KERNELS[1])
        forward(model)

    assert names(watched(linear(KERNELS[0]), program), "output") == [("output", 0), ("output", 1)]
