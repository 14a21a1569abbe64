"""Two training steps of distilgpt2, with the fault named on the command line."""

import sys

import torch
from transformers import AutoModelForCausalLM

fault = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
blocks = model.transformer.h
torch.manual_seed(0)
batches = torch.randint(0, 50000, (2, 1, 12))
if fault == "input":
    batches[1, 0, 5] += 1
if fault == "parameter":
    blocks[2].mlp.c_fc.weight.data[:, 7] = 0
if fault == "forward":
    blocks[3].ln_2.eps = 1e-2
if fault == "backward":
    blocks[4].mlp.act.register_full_backward_hook(lambda _, passed, __: (passed[0] * 1.01,))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for tokens in batches:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    if fault == "update":
        blocks[1].attn.c_proj.weight.grad *= 3
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item().hex())
