"""The error of correct runs, which the default tolerances must allow.

Each model takes three AdamW steps in two ways that differ only in rounding. The table gives the
largest error in the first step, outside gradients that are pure noise, and the verdict on all
three.
"""

import torch
from harness import scratch
from transformers import AutoModel

import samerun
from samerun.core.entry import GRADIENT_KINDS

MODELS = ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
VARIANTS = {
    "float32, sdpa": {"attention": "sdpa"},
    "float16 autocast": {"autocast": torch.float16},
    "bfloat16 autocast": {"autocast": torch.bfloat16},
}


def train(path, name, attention="eager", autocast=None):
    model = AutoModel.from_pretrained(name, attn_implementation=attention).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.manual_seed(0)
    with samerun.record(path, overwrite=True, level="full") as run:
        run.watch(model)
        for tokens in torch.randint(1000, 20000, (3, 2, 16)):
            with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
                hidden = model(tokens).last_hidden_state.float()
            (hidden * torch.randn_like(hidden)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            samerun.step()
    return path


with scratch() as folder:
    for name in MODELS:
        reference = train(folder / "reference", name)
        for variant, options in VARIANTS.items():
            result = samerun.compare(reference, train(folder / "candidate", name, **options))
            errors = {False: [0.0], True: [0.0]}
            for found in result.findings:
                if found.step == 0 and found.reason == "values":
                    errors[found.kind in GRADIENT_KINDS].append(max(found.rel_l2, found.rel_max))
            print(
                f"{name:<42}{variant:<20}values {max(errors[False]):.1e}  "
                f"gradients {max(errors[True]):.1e}  {result.verdict}",
                flush=True,
            )
