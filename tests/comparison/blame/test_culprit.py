import pytest
import torch
from models import Net, ScaleGradient, batch, train
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import samerun


def blamed(reference, candidate, **options):
    culprit = samerun.compare(reference, candidate, **options).culprit
    return culprit.step, culprit.module, culprit.cause


def other_data(model):
    train(model, data=lambda step: batch(step + (step == 2)))


def other_weights(model):
    model.blocks[1].right.weight.data[2] *= 1.01
    train(model)


def other_eps(model):
    model.blocks[1].norm.eps = 1e-2
    train(model)


def other_glue(model):
    model.blocks[0].scale = 0.6
    train(model)


def other_backward(model):
    left = model.blocks[1].left
    left.forward = lambda x: nn.Linear.forward(left, ScaleGradient.apply(x, 1.1))
    train(model)


def hooked_backward(model):
    def scale(_, __, output):
        output.register_hook(lambda gradient: gradient * 1.1)

    model.blocks[0].right.register_forward_hook(scale)
    train(model)


def other_update(model):
    special = list(model.blocks[1].left.parameters())
    rest = [p for p in model.parameters() if all(p is not q for q in special)]
    groups = [{"params": rest}, {"params": special, "lr": 1.1e-2}]
    train(model, optimizer=torch.optim.AdamW(groups, lr=1e-2))


@pytest.mark.parametrize("level", ["full", "digest"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (other_data, (2, "", "input")),
        (other_weights, (0, "blocks.1.right", "parameter")),
        (other_eps, (0, "blocks.1.norm", "forward")),
        (other_glue, (0, "blocks.0", "forward")),
        (other_backward, (0, "blocks.1.left", "backward")),
        (hooked_backward, (0, "blocks.0.right", "backward")),
        (other_update, (1, "blocks.1.left", "update")),
    ],
)
def test_each_cause_is_blamed_on_its_module(watched, fault, expected, level):
    assert (
        blamed(watched(Net(), train, level=level), watched(Net(), fault, level=level)) == expected
    )


def test_code_between_children_is_the_root_s_when_forward_is_called_directly(watched):
    class Glued(Net):
        def forward(self, x):
            return self.head(self.embed(x) * self.factor)

    def run(factor, second=1):
        model = Glued()
        model.factor = factor
        return watched(model, lambda m: [m.forward(batch(n)) for n in (0, second)])

    assert blamed(run(1), run(2)) == (0, "", "forward")
    assert blamed(run(1), run(1, second=2)) == (0, "", "input")


def test_bfloat16_weights_times_minus_100(watched):
    def run(factor):
        torch.manual_seed(0)
        model = nn.Linear(4, 4).bfloat16()
        model.weight.data *= factor
        return watched(model, lambda m: m(batch().bfloat16()))

    assert blamed(run(1), run(-100)) == (0, "", "parameter")


def test_a_fused_gelu_is_not_different(watched):
    class Gelu(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.erf(x / 2**0.5))

    def run(activation):
        model = Net()
        model.blocks[0].act = activation
        return watched(model, train)

    assert samerun.compare(run(Gelu()), run(nn.GELU())).verdict == "close"


def test_an_added_identity_does_not_hide_the_fault(watched):
    def model():
        net = Net()
        net.embed.extra = nn.Identity()
        net.embed.register_forward_hook(lambda module, _, output: module.extra(output))
        return net

    reference = watched(Net(), train)

    assert blamed(reference, watched(model(), train)) == (0, "embed.extra", "structure")
    assert blamed(reference, watched(model(), other_eps)) == (0, "blocks.1.norm", "forward")


class Scale(nn.Module):
    def __init__(self, factor=1.0, shift=0.0):
        super().__init__()
        self.factor, self.shift = factor, shift

    def forward(self, x):
        return x * self.factor - self.shift


def test_the_culprit_is_the_call_that_adds_the_error_and_not_one_that_amplifies_it(watched):
    def run(factor):
        chain = nn.Sequential(Scale(), Scale(factor), *(Scale(2, 1) for _ in range(6)))
        return watched(chain, lambda m: m(1 + batch() * 1e-3))

    amplified = samerun.compare(run(1), run(1 + 1e-6))

    assert (amplified.verdict, amplified.findings[-1].rel_l2 > 5e-5) == ("close", True)
    assert blamed(run(1), run(1 + 6e-6)) == (0, "1", "forward")


def test_earlier_rounding_is_not_the_culprit(watched):
    def run(first, last):
        return watched(nn.Sequential(Scale(first), Scale(), Scale(last)), lambda m: m(batch()))

    assert blamed(run(1, 1), run(1 + 2e-7, 1.001)) == (0, "2", "forward")


def test_a_moving_average_of_weights_is_an_update(folder):
    def run(rate):
        model, average = Net(), Net()
        with samerun.record(folder()) as recording:
            recording.watch(model)
            recording.watch(average, "average")
            for _ in range(2):
                average(batch())
                train(model, 1)
                average.head.weight.data.lerp_(model.head.weight.data, rate)
        return recording.path

    assert blamed(run(0.1), run(0.2)) == (1, "head", "update")


def test_logged_values_have_no_culprit(logged):
    assert samerun.compare(logged(1), logged(2)).culprit is None


def test_digests_do_not_blame_a_bias_that_is_partly_noise(watched):
    def run(backend, lr=1e-3):
        torch.manual_seed(0)
        model, data = nn.TransformerEncoderLayer(16, 2, 16, 0.0), torch.randn(5, 3, 16)
        nn.init.normal_(model.norm2.weight)
        optimizer = torch.optim.Adam(model.parameters(), lr)
        with sdpa_kernel(backend):
            return watched(model, lambda m: train(m, 3, optimizer, lambda _: data), level="digest")

    reference = run(SDPBackend.MATH)

    assert samerun.compare(reference, run(SDPBackend.FLASH_ATTENTION)).verdict == "close"
    assert blamed(reference, run(SDPBackend.FLASH_ATTENTION, 1.1e-3))[::2] == (1, "update")


def test_tolerance_follows_the_coarsest_dtype_that_fed_the_entry(watched):
    def program(autocast, nudge=1.0):
        def run(model):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(batch()).float().pow(2).mean()
            samerun.log("loss", [loss, loss.item(), loss.detach()])
            samerun.log("own", torch.ones(3, requires_grad=True) * nudge)

        return run

    reference = watched(Net(), program(False))

    assert samerun.compare(reference, watched(Net(), program(True))).verdict == "close"
    assert samerun.compare(reference, watched(Net(), program(True, 1.001))).first.name == "own"


@pytest.mark.parametrize(
    "spare",
    [
        lambda model: model.register_buffer("spare", torch.ones(2).bfloat16()),
        lambda model: model.embed.register_buffer("spare", torch.ones(2).bfloat16()),
        lambda model: model.register_parameter("spare", nn.Parameter(torch.ones(2).bfloat16())),
        lambda model: model.blocks[0].add_module("spare", nn.Linear(2, 2).bfloat16()),
    ],
)
def test_an_unused_coarse_weight_loosens_nothing(watched, spare):
    def run(eps):
        model = Net()
        spare(model)
        model.blocks[1].norm.eps = eps
        return watched(model, lambda m: train(m, 1))

    assert blamed(run(1e-5), run(1e-3)) == (0, "blocks.1.norm", "forward")


def test_a_coarse_weight_counts_where_the_graph_shows_its_use(watched):
    def run(dtype):
        model = nn.Sequential(Net().embed.to(dtype))
        model.forward = lambda x: (x.to(dtype) @ model[0].weight.T + model[0].bias).float()
        return watched(model, lambda m: train(m, 1))

    assert samerun.compare(run(torch.float32), run(torch.bfloat16)).verdict == "close"


def test_autocast_does_not_hide_another_learning_rate(watched):
    def run(lr):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return watched(model, lambda m: train(m, 2, torch.optim.AdamW(m.parameters(), lr)))

    assert blamed(run(1e-4), run(2e-4)) == (1, "0", "update")


LOSSES = torch.linspace(2.1, 3.3, 7).sqrt()


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [(1e-3, 1.01e-3), (234 / 256, 233 / 256), (LOSSES[0].item(), (LOSSES * 1.01)[0].item())],
)
def test_a_logged_number_takes_its_limit_from_what_fed_it(watched, reference, candidate):
    def run(number, autocast):
        def program(model):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                model(batch())
            samerun.log("number", number)

        return watched(Net(), program)

    assert samerun.compare(run(reference, True), run(candidate, True)).verdict == "different"
    assert samerun.compare(run(reference, False), run(candidate, True)).verdict == "close"
    assert samerun.compare(run(reference, False), run(2 * candidate, True)).verdict == "different"


class Reordered(nn.Linear):
    def forward(self, x):
        return (x.unsqueeze(-2) * self.weight).flip(-1).sum(-1) + self.bias


def normalised(watched, linear, level, after_step=lambda model: None):
    torch.manual_seed(0)
    model = nn.Sequential(linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    optimizer.register_step_post_hook(lambda *_: after_step(model))
    data = [torch.randn(64, 4) for _ in range(3)]
    return watched(model, lambda m: train(m, 3, optimizer, data.__getitem__), level=level)


@pytest.mark.parametrize("level", ["full", "digest"])
def test_a_gradient_of_pure_noise_is_set_aside(watched, level):
    runs = normalised(watched, nn.Linear, level), normalised(watched, Reordered, level)

    result = samerun.compare(*runs)

    assert result.verdict == "close"
    noise = {(found.kind, found.name) for found in result.findings if found.reason == "noise"}
    assert {("parameter_gradient", "0.bias"), ("parameter", "0.bias")} <= noise
    assert "set aside" in str(result)
    assert samerun.compare(*runs, rtol=1e-5).verdict == "different"


@pytest.mark.parametrize("level", ["full", "digest"])
def test_noise_is_set_aside_where_only_the_candidate_s_moves_the_bias(watched, level):
    def run(autocast):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
        nn.init.zeros_(model[0].bias)
        model.forward = torch.autocast("cpu", torch.bfloat16, autocast)(model.forward)
        optimizer, data = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-6), torch.randn(64, 5)
        return watched(model, lambda m: train(m, 2, optimizer, lambda _: data), level=level)

    result = samerun.compare(run(False), run(True))

    bias = next(f for f in result.findings if (f.kind, f.name) == ("parameter", "0.bias"))
    assert (bias.status, bias.reason) == ("close", "noise")


@pytest.mark.parametrize("level", ["full", "digest"])
def test_noise_does_not_excuse_a_real_change(watched, level):
    reference = normalised(watched, nn.Linear, level)
    candidate = normalised(watched, Reordered, level, lambda model: model[0].bias.data.add_(0.1))

    assert blamed(reference, candidate) == (1, "0", "update")


def with_a_noisy_element(watched, noise, fault=0.0, start=0):
    """One element's gradient is far below Adam's epsilon, and differs between the runs."""
    model, first = Net(), torch.arange(32).reshape(8, 4) == 0
    model.embed.weight.register_hook(lambda gradient: gradient.masked_fill(first, noise))
    model.blocks[1].right = nn.Sequential(model.blocks[1].right, scale := Scale())

    def data(step):
        scale.factor = 1 + fault * (step >= start)
        return batch(step)

    return watched(model, lambda m: train(m, 3, data=data))


def test_what_a_set_aside_weight_accounts_for_is_close(watched):
    result = samerun.compare(*(with_a_noisy_element(watched, n) for n in (1e-10, 1.3e-10)))

    noise = {found.name for found in result.findings if found.reason == "noise"}
    assert result.verdict == "close"
    assert "embed.weight" in noise


@pytest.mark.parametrize("start", [0, 1, 2])
def test_a_set_aside_weight_does_not_hide_a_fault(watched, start):
    reference = with_a_noisy_element(watched, 1e-10)
    candidate = with_a_noisy_element(watched, 1.3e-10, 1e-4, start)

    assert blamed(reference, candidate) == (start, "blocks.1.right.1", "forward")


def test_a_shorter_run_is_not_blamed_on_the_model(watched):
    result = samerun.compare(watched(Net(), train), watched(Net(), lambda model: train(model, 2)))

    assert (result.verdict, result.first.step, result.culprit) == ("different", 2, None)
    assert "as is all of this step" in str(result)
