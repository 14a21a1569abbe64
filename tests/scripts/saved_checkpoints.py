"""Write checkpoints as Hugging Face's Trainer and Lightning do, each with a changed copy."""

import shutil

import lightning
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

tokens = torch.arange(32).reshape(4, 8)


def with_trainer(folder):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, report_to="none")
    Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()


class Task(lightning.LightningModule):
    def __init__(self, rate=0.01, activation=torch.nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return self.head(batch.float()).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def edit(path, change):
    change(saved := torch.load(path, weights_only=False))
    torch.save(saved, path)


with_trainer("first")
with_trainer("second")
shutil.copytree("first", "changed")
edit("changed/checkpoint-1/optimizer.pt", lambda saved: saved["state"][1]["exp_avg"][2, 3].add_(1))
edit("changed/checkpoint-1/training_args.bin", lambda saved: setattr(saved, "adam_beta2", 0.95))

trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False)
trainer.fit(Task(), torch.utils.data.DataLoader(tokens, 4))
trainer.save_checkpoint("first.ckpt")
shutil.copy("first.ckpt", "changed.ckpt")
edit("changed.ckpt", lambda saved: saved["state_dict"]["head.weight"][1, 4].add_(1))
edit("changed.ckpt", lambda saved: saved["hyper_parameters"].update(activation=torch.nn.ReLU))
