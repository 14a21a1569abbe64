"""What `samerun explain` costs on distilgpt2, over its two commands' own time for ten steps."""

import resource
import subprocess
import sys
import time

from harness import report, scratch

SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
model.transformer.h[3].attn.scaling *= float(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for tokens in torch.randint(50000, (10, 2, 64)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cost(*commands):
    """Return the commands' seconds on the clock and on the processor, and the last one's output."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = [subprocess.run(words, stdout=subprocess.PIPE, text=True) for words in commands]
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return time.perf_counter() - began, used, done[-1].stdout


with scratch() as folder:
    (script := folder / "train.py").write_text(SCRIPT)
    commands = [[sys.executable, str(script), factor] for factor in ("1", "1.1")]
    alone = cost(*commands)
    explained = cost([sys.executable, "-m", "samerun", "explain", *map(" ".join, commands)])
    print(explained[2])
    assert "h.3.attn" in explained[2] and "transformers/" in explained[2]
    report("explain over its two commands, on the clock", explained[0] / alone[0], at_most=4)
    report("the same in processor time", explained[1] / alone[1], at_most=4)
