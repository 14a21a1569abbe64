"""The size of reports, and the time that they take. Commands are timed whole, from a cold start."""

import subprocess
import sys

import numpy as np
import torch
from harness import best, recorded, report, scratch
from transformers import AutoModelForCausalLM

import samerun


def command(*words):
    done = subprocess.run([sys.executable, "-m", "samerun", *map(str, words)], capture_output=True)
    assert done.returncode < 2, done.stderr


def training_step(folder):
    for name, eps in [("a", 1e-5), ("b", 1e-2)]:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        model.transformer.h[3].ln_2.eps = eps
        torch.manual_seed(0)
        tokens = torch.randint(0, 50000, (4, 128))
        with samerun.record(folder / name) as run:
            run.watch(model)(tokens, labels=tokens).loss.backward()
            torch.optim.AdamW(model.parameters()).step()
    diff, page = ["diff", folder / "a", folder / "b"], folder / "diff.html"
    alone, with_page = best(
        lambda: command(*diff), lambda: command(*diff, "--html", page), repeat=3
    )
    report("distilgpt2 step, 4 x 128 tokens: the page", page.stat().st_size / 1e6, "MB", at_most=5)
    report("  the diff alone", alone, "s")
    report("  diff --html over (twice the diff, plus 2 s)", with_page / (2 * alone + 2), at_most=1)


def many_findings(folder):
    values = np.random.default_rng(0).random((100_000, 16), np.float32)
    runs = [recorded(folder / str(n), list(values * n)) for n in (1, 2)]
    command("diff", *runs, "--html", folder / "many.html")
    size = (folder / "many.html").stat().st_size / 1e6
    report("100,000 findings: the page", size, "MB", at_most=20)


def many_tables(folder):
    with samerun.record(folder / "tables") as run:
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(500)))
        run.watch(model)(torch.ones(4))
    (seconds,) = best(lambda: command("report", run.path, "-o", folder / "run.pdf"), repeat=3)
    report(f"A PDF of {len(samerun.load(run.path).setup.tables)} tables", seconds, "s", at_most=5)


with scratch() as folder:
    training_step(folder)
    many_findings(folder)
    many_tables(folder)
