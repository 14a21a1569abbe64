"""The default tolerance: its four properties, its horizon, and noise runs."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import samerun

RANK = {"identical": 0, "close": 0, "inconclusive": 1, "different": 2}


class Site(nn.Module):
    """Computes in float32, goes wrong if it is told to, and rounds once."""

    def __init__(self, fault=None, size=0.0, harmless=False):
        super().__init__()
        self.fault, self.size, self.harmless = fault, size, harmless

    def forward(self, x):
        y = x.float().tanh()
        if self.fault == "scale":
            y = y * (1 + self.size)
        elif self.fault == "token":
            y = y * (1 + self.size * (torch.arange(12) == 5))[:, None]
        elif self.fault == "noise":
            y = y + self.size * y.detach().std() * torch.randn(y.shape, generator=torch.Generator())
        elif self.fault == "backward":
            y = y + self.size * (y - y.detach())
        return (y.to(x.dtype) * 3 / 3) if self.harmless else y.to(x.dtype)


def trained(
    path,
    half=False,
    seed=0,
    fault=None,
    size=0.0,
    harmless=None,
    names="abcdefg",
    steps=2,
    **options,
):
    torch.manual_seed(seed)
    layers = [
        nn.Linear(32, 32), Site(harmless=harmless == "before"), nn.Linear(32, 32),
        Site(fault, size), nn.LayerNorm(32), Site(harmless=harmless == "after"), nn.Linear(32, 16),
    ]  # fmt: skip
    model = nn.Sequential()
    for name, layer in zip(names, layers, strict=True):
        model.add_module(name, layer)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with samerun.record(path, **options) as run:
        run.watch(model)
        for x in torch.randn(3, 2, 12, 32)[:steps]:
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                logits = model(x).float()
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), torch.arange(24) % 16)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            samerun.log(names[0], loss.item())
            samerun.step()
    return path


CASES = st.fixed_dictionaries(
    {
        "half": st.booleans(),
        "seed": st.integers(0, 99),
        "fault": st.sampled_from(["scale", "token", "noise", "backward"]),
        "size": st.floats(-6.5, -0.5).map(lambda exponent: 10**exponent),
        "harmless": st.sampled_from([None, "before", "after"]),
    }
)
quick = settings(max_examples=12)


def compared(folder, case, **both):
    reference = trained(folder(), case["half"], case["seed"], **both)
    return samerun.compare(reference, trained(folder(), **case, **both))


@quick
@given(CASES)
def test_names_change_no_verdict_and_no_culprit(folder, case):
    names = ["bias", "running_mean", "norm", "loss", "weight", "output", "lr"]
    plain, renamed = compared(folder, case), compared(folder, case, names=names)

    assert plain.verdict == renamed.verdict
    if plain.culprit:
        assert names["abcdefg".index(plain.culprit.module)] == renamed.culprit.module


@settings(max_examples=25)
@given(CASES)
def test_digests_never_give_the_opposite_verdict(folder, case):
    full, digest = (compared(folder, case, level=level) for level in ("full", "digest"))

    assert abs(RANK[full.verdict] - RANK[digest.verdict]) < 2


@quick
@given(CASES)
def test_a_harmless_change_is_never_the_culprit(folder, case):
    culprit = compared(folder, case).culprit

    assert culprit is None or culprit.module == "d"


@quick
@given(CASES, st.floats(1.5, 30))
def test_a_larger_fault_is_never_judged_more_kindly(folder, case, factor):
    small, large = (compared(folder, {**case, "size": case["size"] * n}) for n in (1, factor))

    assert RANK[small.verdict] <= RANK[large.verdict]


@pytest.mark.parametrize("level", ["full", "digest"])
@pytest.mark.parametrize(
    ("half", "fault", "size"),
    [(True, "scale", 0.01), (True, "token", 0.1), (True, "backward", 0.05), (False, "noise", 1e-3)],
)
def test_small_faults_show_beside_rounding(folder, half, fault, size, level):
    case = {"half": half, "seed": 0, "harmless": "before"}
    result = compared(folder, {**case, "fault": fault, "size": size}, level=level)

    assert compared(folder, case, level=level).verdict == "close"
    assert (result.culprit.step, result.culprit.module) == (0, "d")
    factor = result.culprit.finding.scale
    assert (
        factor == pytest.approx(1 + size, abs=2e-3)
        if fault in ("scale", "backward")
        else factor is None
    )


def test_a_close_report_names_a_constant_factor_and_what_it_could_not_see(folder):
    result = compared(folder, {"half": True, "seed": 0, "fault": "scale", "size": 0.002}, steps=1)

    assert result.verdict == "close"
    assert "d.output is the reference times a constant factor, 1.00" in str(result)
    assert "could have passed as rounding" in str(result)


def test_a_little_over_the_limit_is_inconclusive_and_says_what_settles_it(folder):
    result = compared(folder, {"half": False, "seed": 0, "fault": "noise", "size": 1.4e-5}, steps=1)

    assert (result.verdict, result.horizon.finding.name) == ("inconclusive", "d.output")
    assert "cleared up to step 0, d.output" in str(result)
    assert f"--noise {result.reference}-noise" in str(result)


class Cancelling(nn.Module):
    """Keeps only the small difference between its inputs, which magnifies their rounding."""

    def forward(self, x):
        return x - x.mean(-1, keepdim=True)


def cancelling(path, harmless=False, fault=0.0, offset=300, steps=2, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Softplus(), Cancelling())
    model[0].register_forward_hook(lambda _, __, y: y.log().exp() if harmless else y)
    model[1].register_forward_hook(lambda _, __, y: y + fault * y.roll(1))
    with samerun.record(path, **options) as run:
        run.watch(model)
        for x in torch.randn(2, 16, 64)[:steps]:
            model(x + offset)
            samerun.step()
    return path


def test_a_noise_run_clears_amplified_rounding_and_no_fault(folder):
    reference, noise = cancelling(folder()), cancelling(folder(), dither=True)
    clean, faulty = cancelling(folder(), True), cancelling(folder(), True, 1e-3)

    assert samerun.compare(reference, clean).exit_status != 0
    assert samerun.compare(reference, clean, noise=noise).verdict == "close"
    assert samerun.compare(reference, faulty, noise=[noise]).culprit.module == "1"
    cancelling(folder(), True, against=reference, noise=noise)


@pytest.mark.parametrize("fault", [2e-4, 1e-2])
def test_a_noise_run_of_the_faulty_program_hides_nothing(folder, fault):
    reference, faulty = cancelling(folder(), offset=0), cancelling(folder(), fault=fault, offset=0)
    noise = cancelling(folder(), fault=fault, offset=0, dither=True)

    try:
        assert samerun.compare(reference, faulty, noise=noise).verdict == "different"
    except samerun.SamerunError as error:
        assert "is no noise run" in str(error)


@pytest.mark.parametrize(
    ("other", "words"), [({"offset": 200}, "other data"), ({"steps": 1}, "fewer steps")]
)
def test_a_noise_run_of_something_else_is_refused(folder, other, words):
    reference = cancelling(folder())

    with pytest.raises(samerun.SamerunError, match=words):
        samerun.compare(reference, reference, noise=cancelling(folder(), dither=True, **other))


def test_a_dithered_run_is_seeded_says_so_and_serves_only_as_noise(folder, cli):
    reference = trained(folder())
    state = torch.get_rng_state()
    noise, again, other = (trained(folder(), dither=seed) for seed in (True, True, 2))
    hashes = [[e.digest.hash for e in samerun.load(run).entries] for run in (noise, again, other)]

    assert torch.equal(state, torch.get_rng_state())
    assert hashes[0] == hashes[1] != hashes[2]
    assert "DITHERED" in cli("show", noise).stdout
    for runs in ((reference, noise), (noise, reference)):
        with pytest.raises(samerun.SamerunError, match="is dithered"):
            samerun.compare(*runs)


class Router(nn.Module):
    def __init__(self, largest=True):
        super().__init__()
        self.largest = largest

    def forward(self, scores):
        return scores.topk(1, largest=self.largest).indices


def test_a_flipped_choice_is_the_horizon_and_a_wrong_one_is_a_fault(watched):
    def run(nudge, largest=True):
        scores = torch.randn(64, 8, generator=torch.Generator())
        scores[:, :2] = 5
        model = nn.Sequential(
            nn.Identity(), Router(largest), nn.Embedding.from_pretrained(torch.eye(8))
        )
        model[0].forward = lambda x: x * (1 + nudge * torch.eye(8)[0] - nudge * torch.eye(8)[1])
        return watched(model, lambda m: m(scores))

    flipped = samerun.compare(run(2e-7), run(-2e-7))

    assert (flipped.verdict, flipped.horizon.reason) == ("inconclusive", "flipped")
    assert "--replay" in str(flipped)
    assert samerun.compare(run(2e-7), run(-2e-7, largest=False)).culprit.module == "1"


def test_runs_that_drift_apart_are_inconclusive(watched):
    class Logistic(nn.Module):
        def forward(self, x):
            return 3.9 * x * (1 - x)

    def run(first):
        model = nn.Sequential(*(Logistic() for _ in range(40)))
        model[0].forward = first
        return watched(model, lambda m: m(torch.linspace(0.1, 0.9, 512).view(4, 128)))

    result = samerun.compare(run(lambda x: x + 0), run(lambda x: x * 3 / 3))

    assert (result.verdict, result.horizon.reason) == ("inconclusive", "drifted")


def test_a_relu_that_flips_is_rounding_and_a_dropped_gradient_is_not(watched):
    def run(nudge, activation):
        x = torch.randn(16, 64, generator=torch.Generator())
        x[0, 0] = 0
        model = nn.Sequential(nn.Identity(), activation)
        model[0].forward = lambda x: x + nudge
        return watched(model, lambda m: m(x.requires_grad_()).sum().backward())

    dropping = nn.Tanh()
    dropping.forward = lambda x: torch.cat([x[:1].detach(), x[1:]]).tanh()

    assert samerun.compare(run(1e-7, nn.ReLU()), run(-1e-7, nn.ReLU())).verdict == "close"
    assert samerun.compare(run(1e-7, nn.Tanh()), run(-1e-7, dropping)).culprit.cause == "backward"


def test_one_wrong_row_beside_a_huge_one():
    reference = torch.randn(2, 32, 64, generator=torch.Generator()).bfloat16()
    reference[:, 0, 3] = 3000
    candidate = copy.deepcopy(reference)
    candidate[1, 7] *= 1.2

    with pytest.raises(samerun.Mismatch, match=r"in row \[1, 7\]"):
        samerun.assert_same(reference, candidate)


def test_weights_in_files_may_differ_only_by_a_cast(tmp_path):
    weight = torch.randn(64, 64, generator=torch.Generator())
    for name, tensor in {
        "a": weight,
        "cast": weight.bfloat16(),
        "tuned": (weight * 1.02).bfloat16(),
    }.items():
        save_file({"w": tensor}, tmp_path / f"{name}.safetensors")

    cast, tuned = (
        samerun.compare(tmp_path / "a.safetensors", tmp_path / f"{n}.safetensors")
        for n in ("cast", "tuned")
    )

    assert (cast.verdict, tuned.verdict) == ("close", "different")
    assert tuned.first.scale == pytest.approx(1.02, abs=1e-3)


def test_verify_finds_damage_that_equal_hashes_would_pass(logged, cli):
    runs = [logged(torch.arange(300_000.0)) for _ in range(2)]
    file = max(runs[1].glob("rank-0/tensors/*"), key=lambda path: path.stat().st_size)
    assert "1 stored tensors match" in cli("show", "--verify", runs[1]).stdout
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")

    assert samerun.compare(*runs).verdict == "identical"
    for words in (["diff", "--verify", *runs], ["show", "--verify", runs[1]]):
        done = cli(*words)
        assert (done.returncode, "do not match their hash" in done.stderr) == (2, True)
