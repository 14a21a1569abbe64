"""Whole ports through `align`: the clean one passes, and a planted fault is blamed rightly."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from jobs import launch
from torch import nn
from torch.nn import functional

import samerun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.randint(1, 30, (2, 10), generator=torch.Generator().manual_seed(0))


def aligned(*runs, **options):
    return samerun.compare(*runs, align=True, **options)


def blamed(*runs):
    culprit = aligned(*runs).culprit
    return culprit and (culprit.module, culprit.candidate_module, culprit.cause)


def scaled(model, site, factor=1.03):
    module = model.get_submodule(site)
    plain = module.forward
    module.forward = lambda *args, **named: plain(*args, **named) * factor
    return model


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=30, hidden_size=32, intermediate_size=40, num_hidden_layers=2,
        num_attention_heads=2, initializer_range=0.1,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Embedding(30, 24), nn.LayerNorm(24)
        self.gate, self.up, self.down = nn.Linear(24, 40), nn.Linear(24, 40), nn.Linear(40, 24)
        self.head = nn.Linear(24, 30)

    def forward(self, ids):
        x = self.embed(ids)
        h = self.norm(x)
        return self.head(x + self.down(functional.silu(self.gate(h)) * self.up(h)))


class Product(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.kernel = nn.Parameter(torch.cat([layer.weight for layer in layers]).T.contiguous())
        self.shift = nn.Parameter(torch.cat([layer.bias for layer in layers]))

    def forward(self, x):
        return x @ self.kernel + self.shift


class Fused(nn.Module):
    """`Gated` with other names, one fused and transposed matrix, and no batch axis."""

    def __init__(self, last=lambda y: y):
        super().__init__()
        net, self.last = Gated(), last
        self.table, self.ln = net.embed, net.norm
        self.both, self.back, self.out = (
            Product(net.gate, net.up),
            Product(net.down),
            Product(net.head),
        )

    def forward(self, tokens):
        x = self.table(tokens)
        gate, up = self.both(self.ln(x)).chunk(2, -1)
        return self.last(self.out(x + self.back(functional.silu(gate) * up)))


def flat(model):
    return model(IDS.flatten())


@pytest.fixture
def gated(watched):
    return watched(Gated().requires_grad_(False), lambda m: m(IDS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_port(watched, gated, dtype):
    def port(model):
        return watched(model.to(dtype).requires_grad_(False), flat)

    clean = aligned(gated, port(Fused()))

    assert clean.verdict == "close"
    assert "up.weight is both.kernel: transposed, fused, as rows 40:80 of 80" in str(clean)
    assert blamed(gated, port(scaled(Fused(), "both"))) == ("gate", "both", "forward")
    assert blamed(gated, port(scaled(Fused(), "back", 3))) == ("down", "back", "forward")
    assert aligned(clean.candidate, gated).verdict == "close"


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        (lambda y: y.roll(10, 0), "different"),
        (lambda y: y.flip(1), "different"),
        (lambda y: torch.cat([y[:7], y[6:7], y[8:]]), "different"),
        (torch.zeros_like, "different"),
        (lambda y: y[:-1], "inconclusive"),
        (lambda y: y.sum(), "inconclusive"),
    ],
)
def test_a_result_that_is_mixed_up_or_cut_never_passes(watched, gated, last, verdict):
    assert aligned(gated, watched(Fused(last).requires_grad_(False), flat)).verdict == verdict


def test_a_wrong_weight_is_the_cause(watched, gated):
    port = Fused().requires_grad_(False)
    port.back.kernel *= 1.01

    assert blamed(gated, watched(port, flat)) == ("down", "back", "parameter")


def test_a_scale_that_is_moved_into_the_next_layer_is_no_fault(watched, gated):
    port = scaled(Fused().requires_grad_(False), "ln", 1.25)
    port.both.kernel /= 1.25

    result = aligned(gated, watched(port, flat))

    assert result.verdict == "close"
    assert any("agrees again" in sentence for sentence in result.not_covered)


def test_permuted_neurons_pass_and_half_a_permutation_is_named(watched, gated):
    def permuted(*names):
        net, order = Gated().requires_grad_(False), torch.randperm(40)
        for name in names:
            layer = getattr(net, name)
            layer.weight.data = layer.weight[:, order] if name == "down" else layer.weight[order]
            layer.bias.data = layer.bias if name == "down" else layer.bias[order]
        return watched(net, lambda m: m(IDS))

    whole, half = aligned(gated, permuted("gate", "up", "down")), permuted("up")

    assert whole.verdict == "close" and "rows permuted" in str(whole)
    for result in (aligned(gated, half), samerun.compare(gated, half)):
        assert (result.culprit.module, result.culprit.reason) == ("up", "permuted")


def test_cached_decoding_against_a_full_pass(watched):
    def decode(end=10, spoil=1.0):
        def program(model):
            cache = model(IDS[:, :6]).cache
            cache.layers[1].values *= spoil
            for at in range(6, end):
                model(IDS[:, at : at + 1], cache=cache)
                samerun.step()

        return watched(llama(), program)

    whole, clean = watched(llama(), lambda m: m(IDS)), decode()

    assert aligned(whole, clean).verdict == aligned(clean, whole).verdict == "close"
    assert blamed(whole, decode(spoil=1.01))[0] == "model.layers.1.self_attn"
    assert "never given 2 rows" in str(aligned(whole, decode(end=9)))


def test_generate_with_and_without_a_cache(watched):
    def run(cache, model=None):
        options = {"max_new_tokens": 3, "use_cache": cache, "do_sample": False, "pad_token_id": 0}
        return watched(model or llama(), lambda m: m.generate(IDS, **options))

    reference = run(False)

    assert aligned(reference, run(True)).verdict == "close"
    assert blamed(reference, run(True, scaled(llama(), "model.layers.0.mlp", 3)))[0] in (
        "model.layers.0.mlp", "model.layers.0.mlp.down_proj"
    )  # fmt: skip


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_and_shuffled_batch_against_single_prompts(watched, side):
    prompts = [IDS[0], IDS[1, :3], IDS[1, 3:]]
    ids = nn.utils.rnn.pad_sequence(prompts[::-1], True, padding_side=side)
    mask = (ids != 0).long()

    def batch(mask, ids=ids):
        positions = ((ids != 0).cumsum(1) - 1).clamp(0)
        return watched(
            llama(), lambda m: m(position_ids=positions, attention_mask=mask, input_ids=ids)
        )

    single, padded = watched(llama(), lambda m: [m(p[None]) for p in prompts]), batch(mask)

    assert aligned(single, padded).verdict == aligned(padded, single).verdict == "close"
    assert "Padded positions." in aligned(single, padded).not_covered
    assert aligned(single, batch(mask[1:], ids[1:])).verdict == "inconclusive"
    if side == "left":
        assert blamed(single, batch(torch.ones_like(mask)))[0] == "model.layers.0.self_attn"


def test_channels_last_with_a_shuffled_batch(watched):
    class Last(nn.Module):
        def __init__(self, net, order):
            super().__init__()
            self.kernel = nn.Parameter(net[0].weight.permute(2, 3, 1, 0).contiguous())
            self.dense, self.order = net[4], order

        def forward(self, x):
            y = functional.conv2d(x.permute(0, 3, 1, 2), self.kernel.permute(3, 2, 0, 1), stride=2)
            return self.dense(y.relu().mean((2, 3))[self.order])

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    net, x = nn.Sequential(*layers, nn.Linear(8, 8)), torch.randn(3, 3, 9, 9)
    runs = [
        watched(Last(net, order), lambda m: m(x[[2, 0, 1]].permute(0, 2, 3, 1)))
        for order in ([0, 1, 2], [1, 2, 0])  # the second undoes the shuffle halfway
    ]
    reference = watched(net, lambda m: m(x))

    assert [aligned(reference, run).verdict for run in runs] == ["close", "different"]


def test_a_peft_model_against_its_merged_form(watched):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(llama(), config).eval().requires_grad_(False)
    reference, faulty = watched(adapted, lambda m: m(IDS)), copy.deepcopy(adapted)
    faulty.base_model.model.model.layers[1].mlp.down_proj.scaling["default"] *= 1.02

    clean, wrong = (watched(m.merge_and_unload(), lambda m: m(IDS)) for m in (adapted, faulty))

    assert aligned(reference, clean).verdict == "close"
    site = "model.layers.1.mlp.down_proj"
    assert blamed(reference, wrong)[:2] == (f"base_model.model.{site}", site)


def test_logged_values_meet_watched_ones(folder, gated):
    def port(factor=1.0):
        w = {name: value.numpy() for name, value in Gated().state_dict().items()}
        with samerun.record(folder()) as run:
            samerun.log("tokens", tokens := IDS.numpy().ravel())
            x = w["embed.weight"][tokens]
            h = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + np.float32(1e-5))
            both = np.hstack([h @ w[f"{n}.weight"].T + w[f"{n}.bias"] for n in ("gate", "up")])
            both[:, 40:] *= np.float32(factor)
            samerun.log("both", both)
            x = x + (both[:, :40] / (1 + np.exp(-both[:, :40])) * both[:, 40:]) @ w["down.weight"].T
            samerun.log("y", (x + w["down.bias"]) @ w["head.weight"].T + w["head.bias"])
        return run.path

    assert aligned(gated, port()).verdict == "close"
    assert blamed(gated, port(1.001)) == ("up", None, "forward")
    assert aligned(port(), gated).verdict == "close"
    assert aligned(port(1.001), port()).first.name == "both"


def trained(
    watched,
    model,
    parts=1,
    steps=range(2),
    rate=1e-2,
    mean=False,
    optimizer=None,
    stepping=True,
    **options,
):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), rate)

    def program(model):
        for step in steps:
            for ids in ((IDS + step) % 30).reshape(4, 5).chunk(parts):
                logits = model(ids.flatten() if isinstance(model, Fused) else ids).reshape(-1, 30)
                loss = functional.cross_entropy(
                    logits, ids.flatten().sqrt().long(), reduction="sum"
                )
                (loss / (ids.numel() if mean else 20)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if stepping:
                samerun.step()

    return watched(model, program, **options)


def test_micro_batches_through_fused_weights(watched):
    reference, faulty = trained(watched, Gated()), Fused()
    plain = faulty.back.forward
    faulty.back.forward = lambda x: plain(x + 0.01 * (x - x.detach()))
    clean = trained(watched, Fused(), 2)

    assert aligned(reference, clean).verdict == aligned(clean, reference).verdict == "close"
    assert blamed(reference, trained(watched, faulty, 2)) == ("down", "back", "backward")
    assert aligned(reference, trained(watched, Fused(), 2, mean=True)).culprit.reason == "loss"
    assert aligned(reference, trained(watched, Fused(), 2, rate=0.011)).culprit.reason == "settings"
    in_one_step = (trained(watched, m, n, stepping=False) for m, n in ((Gated(), 1), (Fused(), 2)))
    assert aligned(*in_one_step).verdict == "close"
    assert "lacks 1 step" in str(aligned(reference, trained(watched, Fused(), 2, range(1))))
    digests = aligned(reference, trained(watched, Fused(), 2, level="digest"))
    assert digests.verdict == "inconclusive" and "holds digests" in str(digests)


def test_a_resumed_run_that_counts_from_zero(watched):
    def resumed(keep_state):
        model = Gated()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        trained(watched, model, optimizer=optimizer)
        return trained(
            watched, model, steps=range(2, 4), optimizer=optimizer if keep_state else None
        )

    reference = trained(watched, Gated(), steps=range(4))
    clean, culprit = aligned(reference, resumed(True)), aligned(reference, resumed(False)).culprit

    assert clean.exit_status == 0 and "step 0 is the reference's step 2" in str(clean)
    assert (culprit.step, culprit.cause, culprit.reason) == (3, "update", "state")
    assert samerun.compare(reference, clean.candidate).suggests_align


def test_other_data_and_unrelated_models(watched, gated):
    other = watched(Fused(), lambda m: m((IDS.flatten() + 1) % 30))
    unrelated = watched(nn.Linear(5, 3), lambda m: m(torch.randn(7, 5)))

    assert aligned(gated, other).culprit.cause == "input"
    assert aligned(gated, unrelated).verdict == "inconclusive"
    assert "no input in common" in str(aligned(gated, unrelated))


def test_a_plain_diff_prints_the_command_and_a_saved_alignment_is_taken_back(
    watched, gated, cli, tmp_path
):
    clean, faulty = (
        watched(m.requires_grad_(False), flat) for m in (Fused(), scaled(Fused(), "back"))
    )
    plain, saved = samerun.compare(gated, clean), tmp_path / "pairs.yaml"

    done = cli("diff", gated, clean, "--save-alignment", saved, "--json")

    assert f"samerun diff {gated} {clean} --align" in str(plain) and "No number differs" not in str(
        plain
    )
    assert json.loads(done.stdout)["alignment"]["modules"]["down"] == "back"
    assert samerun.compare(gated, clean, rename=saved).verdict == "close"
    assert samerun.compare(gated, faulty, rename=saved).culprit.module == "down"
    text = saved.read_text()
    saved.write_text(text.replace('"down.output": "back.output"', '"down.output": null'))
    assert samerun.compare(gated, faulty, rename=saved).culprit.module == ""
    saved.write_text(text.replace('"back.output"', '"nowhere"'))
    with pytest.raises(samerun.SamerunError, match="the candidate lacks: nowhere"):
        samerun.compare(gated, clean, rename=saved)


def test_the_views_name_both_sides(watched, gated, tmp_path):
    result = aligned(gated, watched(scaled(Fused(), "back").requires_grad_(False), flat))

    result.save(tmp_path / "page.html")

    page = (tmp_path / "page.html").read_text()
    assert "In the candidate, that is back." in str(result)
    assert "both.kernel" in samerun.render_markdown(result)
    blamed = page.partition('<tr class="removed">')[2].partition("</tr>")[0]
    assert ">down<" in blamed and ">back<" in blamed
    assert '"details":[{' in page.replace(" ", "")


def test_a_small_branch_that_is_off_by_three_percent_in_bfloat16(watched):
    class Block(nn.Module):
        def __init__(self, share):
            super().__init__()
            torch.manual_seed(0)
            self.inner, self.share = nn.Linear(48, 48), share

        def forward(self, x):
            return x + self.share * self.inner(x)

    x = torch.randn(64, 48, generator=torch.Generator().manual_seed(1))
    reference = watched(nn.Sequential(Block(0.2)), lambda m: m(x))

    clean, faulty = (
        aligned(
            reference, watched(nn.Sequential(Block(share)).bfloat16(), lambda m: m(x.bfloat16()))
        )
        for share in (0.2, 0.206)
    )

    assert clean.verdict == "close"
    assert (faulty.culprit.module, faulty.culprit.finding.excess.measure) == ("0", "term")


RANKS = """
    import os, sys, torch, samerun, torch.distributed as dist
    from torch import nn
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)

    def whole():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 12, bias=False)), torch.randn(8, 12)

    class Split(nn.Module):
        def __init__(self, net, factor):
            super().__init__()
            half, self.factor = slice(8 * rank, 8 * rank + 8), factor
            self.column, self.row = nn.Linear(12, 8), nn.Linear(8, 12, bias=False)
            self.column.load_state_dict({k: v[half] for k, v in net[0].state_dict().items()})
            self.row.weight.data = net[2].weight.data[:, half].clone()
            self.column.register_forward_hook(lambda _, __, y: y * factor)

        def forward(self, x):
            y = self.row(self.column(x).tanh()).clone()
            dist.all_reduce(y)
            return y

    for name, factor in (("clean", 1), ("faulty", 1 + rank / 100)):
        net, x = whole()
        with samerun.record(f"tensor-{name}") as run, torch.no_grad():
            run.watch(Split(net, factor))(x)
        renamed = nn.Sequential(nn.Sequential(*net))
        with samerun.record(f"data-{name}") as run:
            parallel = nn.parallel.DistributedDataParallel(run.watch(renamed))
            (parallel(x[rank::2]).square().mean() * factor).backward()
            torch.optim.SGD(renamed.parameters(), 0.1).step()
    dist.destroy_process_group()
"""


def test_ranks_against_one_process(watched, script, tmp_path):
    def run(train):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 12, bias=False))
        x = torch.randn(8, 12)

        def step(model):
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()

        return watched(net.requires_grad_(train), step if train else lambda m: m(x))

    assert launch(tmp_path, 2, script(RANKS)) == [0, 0]

    for kind, reference, fault in (
        ("tensor", run(False), ("0", "forward")),
        ("data", run(True), ("", "backward")),
    ):
        clean, faulty = (
            aligned(reference, tmp_path / f"{kind}-{n}", gather=True) for n in ("clean", "faulty")
        )
        assert clean.verdict == "close", str(clean)
        assert (faulty.culprit.module, faulty.culprit.cause) == fault


def test_a_model_s_own_loss_over_micro_batches(watched):
    def run(parts, train, model=None):
        def program(model):
            for ids in IDS.chunk(parts):
                loss = model(ids, labels=ids).loss / parts
                if train:
                    loss.backward()

        return watched((model or llama()).requires_grad_(train), program)

    evaluated = run(1, False), run(2, False)

    whole = run(1, True)

    assert aligned(whole, run(2, True)).verdict == "close"
    assert blamed(whole, run(2, True, scaled(llama(), "model.norm")))[0] == "model.norm"
    assert aligned(*evaluated).verdict == "inconclusive"
    assert aligned(*evaluated, ignore="output.loss").verdict == "close"
