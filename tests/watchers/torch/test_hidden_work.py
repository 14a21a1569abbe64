"""Work that a module's `__call__` and plain nests of tensors do not show."""

import random
import sys
from collections import UserDict
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pytest
import torch
from models import Net, batch, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun


def blamed(reference, candidate):
    culprit = samerun.compare(reference, candidate).culprit
    return culprit.module, culprit.cause, culprit.reason


class Classifier(Net):
    axis = -1

    def forward(self, x):
        return super().forward(x).softmax(self.axis)

    def predict(self, x, last=1):
        return self(x)[:, -last]

    def fails(self, x):
        self(x)
        raise KeyError


def classifier(axis):
    model = Classifier()
    model.axis = axis
    return model


def test_forward_called_directly_is_the_same_call(watched):
    def direct(model):
        model.forward(batch()).sum().backward()

    reference = watched(Classifier(), lambda model: model(batch()).sum().backward())

    assert samerun.compare(reference, watched(Classifier(), direct)).verdict == "identical"
    assert blamed(reference, watched(classifier(0), direct)) == ("", "forward", None)
    assert sys.getprofile() is None


def test_another_method_s_result_is_compared(watched):
    def predicting(last):
        return watched(Classifier(), lambda model: model.predict(batch(), last))

    plain = samerun.compare(predicting(1), watched(Classifier(), lambda model: model(batch())))

    assert samerun.compare(predicting(1), predicting(2)).culprit.finding.name == "predict.output"
    assert plain.verdict == "identical"
    assert "a direct call of Classifier" in plain.not_covered[0]


def test_a_method_that_raises_has_no_output(watched):
    def program(model):
        with pytest.raises(KeyError):
            model.fails(batch())
        model(batch())

    outputs = [
        e for e in samerun.load(watched(Classifier(), program)).entries if e.kind == "output"
    ]

    assert [(e.name, e.call) for e in outputs if not e.module] == [("output", 0), ("output", 1)]


def test_a_profiler_is_left_alone_and_named(watched):
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        run = watched(Classifier(), lambda model: model.forward(batch()))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)

    assert (
        "A profiler hid the result of Classifier.forward." in samerun.compare(run, run).not_covered
    )


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_model_inside_a_compiled_function(watched, whole_step):
    def program(compiled, rate=0.1):
        def loop(model):
            def loss_of(x):
                return model(x).pow(2).mean()

            def step(x):
                (loss := (loss_of if whole_step else fast)(x)).backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss

            torch.compiler.reset()
            optimizer = torch.optim.SGD(model.parameters(), rate)
            fast = step if whole_step else loss_of
            fast = torch.compile(fast, backend="aot_eager") if compiled else fast
            for number in range(2):
                losses.append((fast if whole_step else step)(batch(number)).item())
                samerun.step()

        return loop

    losses, faulty = [], Net()
    faulty.blocks[0].scale = 0.6
    program(True)(Net())
    reference = watched(Net(), program(True))

    assert losses[:2] == losses[2:]
    assert samerun.compare(watched(Net(), program(False)), reference).exit_status == 0
    assert blamed(reference, watched(Net(), program(True, 0.2)))[1:] == ("update", "settings")
    assert samerun.compare(reference, watched(faulty, program(True))).culprit.step == 0


def test_weights_alone_do_not_pass_a_compiled_function(watched):
    def compiled(model):
        torch.compile(lambda x: model(x), backend="eager")(batch())

    result = samerun.compare(watched(Net(), lambda model: model(batch())), watched(Net(), compiled))

    assert result.verdict == "inconclusive"


def test_a_lost_tie(watched):
    def model(tied):
        torch.manual_seed(0)
        made = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        made[1].weight = made[0].weight if tied else nn.Parameter(made[0].weight.detach().clone())
        return made

    runs = watched(model(True), train), watched(model(False), train)

    assert blamed(*runs) == ("0", "parameter", "tie")
    assert "shared with 1.weight -> not shared" in str(samerun.compare(*runs))


class Drawing(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.generator, self.inner = source, torch.Generator(), nn.Tanh()

    def forward(self, x):
        draws = {
            "torch": lambda: torch.rand(()),
            "own": lambda: torch.rand((), generator=self.generator),
            "numpy": np.random.rand,
            "python": random.random,
        }
        return self.inner(x) * draws[self.source]()


@pytest.mark.parametrize("source", ["torch", "own", "numpy", "python"])
def test_another_generator_state_is_named(watched, source):
    def run(seed):
        model = nn.Sequential(nn.Tanh(), Drawing(source))
        for seeder in (
            torch.manual_seed,
            model[1].generator.manual_seed,
            np.random.seed,
            random.seed,
        ):
            seeder(seed)
        return watched(model, lambda m: m(batch()))

    assert blamed(run(0), run(1)) == ("1", "forward", "random")


def test_another_rate_of_dropout_is_not_the_generator_s_fault(watched):
    def run(rate):
        torch.manual_seed(0)
        return watched(nn.Dropout(rate), lambda m: m(batch()))

    assert blamed(run(0.1), run(0.5)) == ("", "forward", None)


def test_an_overflow(watched):
    def run(dtype):
        model = nn.Sequential(nn.Linear(4, 4, bias=False))
        nn.init.constant_(model[0].weight, 256)
        return watched(model.to(dtype), lambda m: m(torch.full((2, 4), 128.0, dtype=dtype)))

    assert blamed(run(torch.float32), run(torch.float16)) == ("0", "forward", "overflow")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("level", ["full", "digest"])
def test_a_recomputation_that_differs(watched, reentrant, level):
    def run(**options):
        model = Net()
        model.blocks[1].act = nn.Dropout(0.5)
        plain = model.blocks[1].forward
        if options:
            model.blocks[1].forward = lambda x: checkpoint(
                plain, x, use_reentrant=reentrant, **options
            )
        return watched(model, train, level=level)

    assert samerun.compare(run(), run(preserve_rng_state=True)).verdict == "identical"
    assert blamed(run(), run(preserve_rng_state=False)) == ("blocks.1.act", "backward", "recompute")


class Boxes:
    __slots__ = ("_corners", "label")

    def __init__(self, corners, label="cat"):
        self._corners, self.label = corners, label

    @property
    def area(self):
        raise AssertionError("a property was run")


@pytest.mark.parametrize(
    "other",
    [
        lambda y: [Boxes(y * 2)],
        lambda y: [Boxes(y, "dog")],
        lambda y: [Boxes(y), Boxes(y)],
        lambda y: [],
    ],
)
def test_what_an_output_s_objects_hold(watched, other):
    def run(wrap):
        model = Net()
        model.forward = lambda x: wrap(model.embed(x))
        return watched(model, lambda m: m(batch()))

    reference = run(lambda y: [Boxes(y)])

    assert samerun.compare(reference, run(lambda y: [Boxes(y)])).verdict == "identical"
    assert samerun.compare(reference, run(other)).verdict == "different"


def test_data_inside_an_object_is_input(watched):
    def run(step):
        model = Net()
        model.forward = lambda boxes: model.embed(boxes._corners)
        return watched(model, lambda m: m(Boxes(batch(step))))

    assert blamed(run(0), run(1))[1] == "input"


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.distributions.Normal(ONES, ONES), torch.distributions.Laplace(ONES, ONES)),
        (pd.Series([1.0, 2.0], ["a", "b"]), pd.Series([1.0, 2.0], ["b", "a"])),
        (pd.DataFrame({"x": [1, 2]}), pd.DataFrame({"x": [1, 2]}, [1, 0])),
        ({"a.b": 1, "a": {"b": 2}}, {"a": {"b": 1}, "a.b": 2}),
        ({1: 1, "1": 2}, {"1": 1, 1: 2}),
        (Boxes(ONES), Boxes(ONES * 2)),
    ],
)
def test_values_that_flatten_alike_still_differ(logged, one, other):
    assert samerun.assert_same(one, one).verdict == "identical"
    assert samerun.compare(logged(one), logged(other)).verdict == "different"
    with pytest.raises(samerun.Mismatch, match="DIFFERENT"):
        samerun.assert_same(one, other)


def test_the_order_and_nesting_of_keys_is_still_free():
    samerun.assert_same({"a.b": 1, "a": {"b": 2}}, {"a": {"b": 2}, "a.b": 1}, exact=True)
    samerun.assert_same({"a.b": 1}, {"a": {"b": 1}}, exact=True)


class Lazy(Mapping):
    def __getitem__(self, key):
        raise AssertionError("an item was computed")

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1


def test_a_lazy_mapping_is_not_read_and_a_stored_one_is(watched, logged):
    model = Net()
    model.forward = lambda lazy, stored: model.embed(stored["x"])
    run = watched(model, lambda m: m(Lazy(), UserDict(x=batch())))

    assert samerun.load(run).entries[0].name == "input.0.x"
    assert "not data" in samerun.compare(run, run).not_covered[-1]
    assert samerun.compare(logged(Lazy()), logged(Lazy())).verdict == "inconclusive"


@pytest.mark.parametrize(
    "view", [str, samerun.render_markdown, samerun.render_html, "page", "json"]
)
def test_every_view_says_what_was_not_recorded(watched, tmp_path, view):
    runs = [watched(Net(), train, exclude="blocks.1.*") for _ in range(2)]
    result = samerun.compare(*runs)
    result.save(tmp_path / "page.html")

    views = {"page": lambda _: (tmp_path / "page.html").read_text(), "json": type(result).to_json}
    assert result.exit_status == 0
    assert "These entries were not recorded" in views.get(view, view)(result)
