import copy

import pytest
import torch
from models import Net, batch
from torch import nn

import samerun


def loop(optimizer, steps=2, before=lambda model: None, after=lambda model: None, marks=True):
    def program(model):
        made = optimizer(model)
        for step in range(steps):
            made.zero_grad()
            model(batch(step)).pow(2).mean().backward()
            before(model)
            made.step()
            after(model)
            if marks:
                samerun.step()

    return program


def adamw(**settings):
    return lambda model: torch.optim.AdamW(model.parameters(), **{"lr": 1e-2, **settings})


def blamed(reference, candidate):
    culprit = samerun.compare(reference, candidate).culprit
    return culprit.step, culprit.module, culprit.cause, culprit.reason


def nudged(model):
    """Change nothing but the rounding."""
    model.embed.register_forward_hook(lambda _, __, output: output * 3 / 3)
    return model


@pytest.fixture(params=["full", "digest"])
def run(request, watched):
    return lambda program, model=None: watched(model or Net(), program, level=request.param)


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize(
    "setting", [{"lr": 1.001e-2}, {"weight_decay": 0.011}, {"betas": (0.9, 0.99)}, {"eps": 1e-7}]
)
def test_a_changed_setting_is_named_even_in_the_last_step(run, setting, marks):
    runs = run(loop(adamw(), 1, marks=marks)), run(loop(adamw(**setting), 1, marks=marks))

    assert blamed(*runs) == (1, "embed", "update", "settings")
    assert f"In step 0 the optimizer had other settings for embed.weight: {min(setting)}=" in str(
        samerun.compare(*runs)
    )


def test_another_class_is_a_setting(run):
    adam = loop(lambda model: torch.optim.Adam(model.parameters(), 1e-2, weight_decay=0.01))

    assert blamed(run(loop(adamw())), run(adam))[2:] == ("update", "settings")


def test_groups_kernels_and_idle_members_are_no_difference(run):
    def regrouped(model):
        groups = [{"params": [p], "name": n} for n, p in reversed(list(model.named_parameters()))]
        return torch.optim.AdamW([*groups, {"params": [nn.Parameter(torch.ones(1))]}], 1e-2)

    reference = run(loop(adamw()))

    assert samerun.compare(reference, run(loop(regrouped))).verdict == "identical"
    for kernel in ("foreach", "fused"):
        assert samerun.compare(reference, run(loop(adamw(**{kernel: True})))).exit_status == 0


def test_a_parameter_that_one_optimizer_lacks(run):
    def forgetful(model):
        return torch.optim.AdamW([p for p in model.parameters() if p is not model.head.bias], 1e-2)

    assert blamed(run(loop(adamw())), run(loop(forgetful))) == (1, "head", "update", "settings")


@pytest.mark.parametrize("model", [Net, lambda: nudged(Net())])
def test_the_gradient_counts_as_the_optimizer_saw_it(run, model):
    def clipped(norm):
        return loop(adamw(), before=lambda m: nn.utils.clip_grad_norm_(m.parameters(), norm))

    assert blamed(run(clipped(0.1)), run(clipped(0.101), model())) == (
        1,
        "embed",
        "update",
        "gradient",
    )


def test_none_is_not_zeros(run):
    def head_bias(gradient):
        return loop(adamw(), before=lambda m: setattr(m.head.bias, "grad", gradient))

    assert blamed(run(head_bias(None)), run(head_bias(torch.zeros(2))))[1:] == (
        "head",
        "update",
        "gradient",
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.clear(),
        lambda state: state["step"].add_(5),
        lambda state: state["exp_avg"].mul_(1.01),
    ],
)
def test_another_state(run, spoil):
    def program(change):
        made = []
        return loop(
            lambda model: made.append(adamw()(model)) or made[0],
            after=lambda model: change(made[0].state[model.head.weight]),
        )

    assert blamed(run(program(len)), run(program(spoil), nudged(Net()))) == (
        2,
        "head",
        "update",
        "state",
    )


class Custom(torch.optim.SGD):
    fault = None

    def step(self):
        weight = self.param_groups[0]["params"][0]
        before = weight.detach().clone()
        super().step()
        if self.fault:
            self.fault(weight.data, before)


@pytest.mark.parametrize("model", [Net, lambda: nudged(Net())])
@pytest.mark.parametrize(
    "fault",
    [
        lambda w, old: w.copy_(old),
        lambda w, old: w.lerp_(old, 0.02),
        lambda w, old: w[3].copy_(old[3]),
    ],
)
def test_another_rule(watched, model, fault):
    def optimizer(fault):
        def make(model):
            torch.optim.SGD(model.parameters())  # so that the parent's step is wrapped too
            made = Custom(model.parameters(), 0.1)
            made.fault = fault
            return made

        return loop(make)

    runs = watched(Net(), optimizer(None)), watched(model(), optimizer(fault))

    assert blamed(*runs) == (1, "embed", "update", "rule")


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_change_between_steps(run, steps, marks):
    clamp = loop(adamw(), steps, after=lambda m: m.head.weight.data.clamp_(-0.2, 0.2), marks=marks)

    found = blamed(run(loop(adamw(), steps, marks=marks)), run(clamp, nudged(Net())))

    assert found[1:] == ("head", "update", "outside")
    assert found[0] == 1


@pytest.mark.parametrize("marks", [True, False])
def test_a_hand_written_optimizer(run, marks):
    class ByHand:
        def __init__(self, model, rate):
            self.model, self.rate, self.zero_grad = model, rate, model.zero_grad

        def step(self):
            for parameter in self.model.parameters():
                parameter.data -= self.rate * parameter.grad

    def by_hand(rate):
        return loop(lambda model: ByHand(model, rate), 3, marks=marks)

    reference = run(by_hand(0.1))
    real = run(loop(lambda model: torch.optim.SGD(model.parameters(), 0.1), 3, marks=marks))

    assert samerun.compare(reference, run(by_hand(0.1), nudged(Net()))).verdict == "close"
    assert samerun.compare(reference, real).exit_status == 0
    assert blamed(reference, run(by_hand(0.101)))[1:] == ("embed", "update", "outside")


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_closures(run, kind):
    def program(rate):
        def train(model):
            def closure():
                optimizer.zero_grad()
                (loss := model(batch()).pow(2).mean()).backward()
                return loss

            optimizer = kind(
                model.parameters(), rate, **{"max_iter": 1} if kind.__name__ == "LBFGS" else {}
            )
            results.append(optimizer.step(closure).item())

        return train

    results = []
    program(0.1)(Net())
    reference = run(program(0.1))

    assert results[0] == results[1]
    assert blamed(reference, run(program(0.2)))[2:] == ("update", "settings")
    assert all(e.dtype for e in samerun.load(reference).training if e.kind == "optimizer_gradient")


@pytest.mark.parametrize(
    "name",
    [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "ASGD",
        "Muon",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ],
)
def test_every_optimizer_keeps_its_bits_and_tells_rounding_from_a_rate(watched, name):
    def program(rate):
        matrices = lambda model: [p for p in model.parameters() if p.ndim == 2]  # noqa: E731
        return loop(lambda model: getattr(torch.optim, name)(matrices(model), lr=rate), 3)

    plain, recorded = Net(), Net()
    program(1e-3)(plain)
    reference = watched(recorded, program(1e-3))

    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))
    assert samerun.compare(reference, watched(nudged(Net()), program(1e-3))).verdict == "close"
    assert blamed(reference, watched(Net(), program(2e-3)))[2:] == ("update", "settings")


def test_a_bare_parameter_with_an_optimizer_of_its_own(run):
    def program(start, rate):
        def train(model):
            gain = nn.Parameter(torch.tensor(start))
            optimizers = adamw()(model), torch.optim.SGD([gain], rate)
            (model(batch()) * gain).pow(2).mean().backward()
            for optimizer in optimizers:
                optimizer.step()

        return train

    reference = run(program(1.0, 0.1))
    rate, start = (
        samerun.compare(reference, run(program(*p))).culprit for p in [(1.0, 0.2), (1.5, 0.1)]
    )

    assert (rate.model, rate.finding.name, rate.reason) == ("optimizer", "parameter_0", "settings")
    assert (start.model, start.cause) == ("optimizer", "parameter")


@pytest.mark.parametrize("early", [True, False])
def test_an_average_that_is_never_called(run, early):
    def average(rate, model):
        def follow(model):
            for own, theirs in zip(made[0].parameters(), model.parameters(), strict=True):
                own.data.lerp_(theirs.data, rate)

        made = [copy.deepcopy(model)] * early
        return run(
            loop(lambda m: made.append(copy.deepcopy(m)) or adamw()(m), 4, after=follow), model
        )

    reference = average(0.01, Net())

    assert samerun.compare(reference, average(0.01, nudged(Net()))).verdict == "close"
    for rate in (0.011, 0.0):
        assert blamed(reference, average(rate, nudged(Net())))[2:] == ("update", "outside")


def scaled(scale, fused=False, unscale=True, dtype=torch.float16):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        for step in range(3):
            with torch.autocast("cpu", dtype, enabled=bool(scale)):
                loss = model(batch(step)).float().pow(2).mean()
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif unscale is False:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            samerun.step()

    return program


def test_a_loss_scale_is_no_difference_and_clipping_before_unscaling_is(watched):
    reference, clean = watched(Net(), scaled(None)), watched(Net(), scaled(1024.0))

    assert samerun.compare(reference, clean).verdict == "close"
    assert samerun.compare(clean, watched(Net(), scaled(256.0))).exit_status == 0
    assert blamed(reference, watched(Net(), scaled(1024.0, unscale=False)))[::3] == (1, "gradient")
    for (_, one), (_, other) in zip(
        *(samerun.load(r).losses for r in (reference, clean)), strict=True
    ):
        assert one == pytest.approx(other, rel=1e-2)


def test_a_fused_kernel_unscales_for_itself(watched):
    runs = [watched(Net(), scaled(1024.0, fused, None)) for fused in (False, True)]

    assert samerun.compare(*runs).exit_status == 0


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_recorded(watched, fused):
    run = watched(Net(), scaled(2.0**20, fused, None))
    skipped = [entry.step for entry in samerun.load(run).training if entry.kind == "skipped"]

    assert skipped[:1] == [0]
    assert (
        samerun.compare(run, watched(nudged(Net()), scaled(2.0**20, fused, None))).exit_status == 0
    )
    assert samerun.compare(run, watched(Net(), scaled(1024.0, fused, None))).verdict == "different"


def test_an_optimizer_that_cannot_be_read_neither_raises_nor_passes(watched):
    class Locked(dict):
        def get(self, *_):
            raise PermissionError("locked")

    def locked(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.state = Locked()
        return optimizer

    with pytest.warns(samerun.SamerunWarning, match="locked"):
        run = watched(Net(), loop(locked))

    assert samerun.compare(run, run).verdict == "inconclusive"


def test_the_loss_needs_no_log(watched, tmp_path):
    def program(offset):
        return lambda model: (model(batch()).pow(2).mean() + offset).backward()

    run = watched(Net(), program(0))
    samerun.save_report(samerun.load(run), tmp_path / "run.html")

    assert samerun.load(run).losses == [(0, Net()(batch()).pow(2).mean().item())]
    assert blamed(run, watched(Net(), program(0.01))) == (0, "", "backward", "loss")
    assert "Loss at backward()" in (tmp_path / "run.html").read_text()


def test_torch_is_left_as_it_was(watched):
    def functions():
        return (
            torch.autograd.backward,
            torch.compile,
            nn.Module.__setstate__,
            torch.amp.GradScaler.step,
        )

    before = functions()
    watched(Net(), loop(adamw()))

    assert functions() == before


@pytest.mark.parametrize("change", ["weight", "copy"])
def test_the_last_change_shows_after_the_last_step_has_ended_and_the_model_is_gone(folder, change):
    def recorded(factor):
        def main():
            model = run.watch(Net())
            best = copy.deepcopy(model)
            loop(adamw(), 1)(model)
            (model if change == "weight" else best).head.weight.data *= factor

        with samerun.record(folder()) as run:
            main()
        return run.path

    assert blamed(recorded(2), recorded(3))[1:] == ("head", "update", "outside")


def normalised(momentum=0.1):
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.Flatten(0, 1), nn.BatchNorm1d(16, momentum=momentum)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 2))


def in_bfloat16(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def test_a_noisy_gradient_under_sgd_is_no_other_rule(run):
    program = loop(lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), 3)

    assert (
        samerun.compare(
            run(program, normalised()), run(program, in_bfloat16(normalised()))
        ).exit_status
        == 0
    )


def test_another_momentum_of_running_statistics_shows_beside_rounding(watched):
    runs = (
        watched(normalised(), loop(adamw(), 1)),
        watched(in_bfloat16(normalised(0.08)), loop(adamw(), 1)),
    )

    assert blamed(*runs)[:3] == (1, "2", "update")


def test_noise_inside_a_model_does_not_excuse_a_logged_number(watched):
    def run(rate, harmless):
        model = normalised()
        model[0].register_forward_hook(lambda _, __, y: y * 3 / 3 if harmless else y)
        steps = iter(range(15))
        log = lambda _: samerun.log("rate", rate if next(steps) == 14 else 1.0)  # noqa: E731
        return watched(model, loop(adamw(), 15, after=log))

    assert samerun.compare(run(1.0, False), run(1.0, True)).verdict == "close"
    assert samerun.compare(run(1.0, False), run(1.05, True)).exit_status != 0


def test_a_line_search_beside_rounding_is_not_different(watched):
    def program(model):
        def closure():
            optimizer.zero_grad()
            (loss := model(batch()).pow(2).mean()).backward()
            return loss

        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=5)
        optimizer.step(closure)

    assert (
        samerun.compare(watched(Net(), program), watched(nudged(Net()), program)).verdict
        != "different"
    )
