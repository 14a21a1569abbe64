"""A script for each trainer, as its users write it. With `fault`, one module's epsilon is off.
`decay`, `warmup` and `clip` each change that setting."""

import sys

import torch

kind, fault = sys.argv[1], "fault" in sys.argv
decay, warmup = (0.1 if "decay" in sys.argv else 0.01), (2 if "warmup" in sys.argv else 1)
clip = 0.02 if "clip" in sys.argv else 0.01
torch.manual_seed(0)
tokens = torch.randint(1, 100, (16, 8))


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 100}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.transformer.h[1].ln_2.eps = 1e-2 if fault else 1e-5
    return model


def with_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        weight_decay=decay,
        warmup_steps=warmup,
        max_grad_norm=clip,
        use_cpu=True,
        report_to="none",
        save_steps=2,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(model := language_model(), arguments, train_dataset=data).train()
    return model.lm_head.weight


def with_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"rate": 1e-2})
            self.embed = torch.nn.Embedding(100, 8)
            self.body = torch.nn.Sequential(
                torch.nn.Dropout(0.1), torch.nn.LayerNorm(8, eps=1e-2 if fault else 1e-5)
            )
            self.head = torch.nn.Linear(8, 100)

        def forward(self, batch):
            return self.head(self.body(self.embed(batch)))

        def training_step(self, batch):
            logits = self(batch) if "self" in sys.argv else self.head(self.body(self.embed(batch)))
            self.log("loss", loss := torch.nn.functional.cross_entropy(logits.mT, batch))
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate, weight_decay=decay)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / warmup, 1))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    loader = torch.utils.data.DataLoader(tokens, 4, shuffle=True)
    trainer = lightning.Trainer(
        max_epochs=2,
        accumulate_grad_batches=2,
        enable_progress_bar=False,
        accelerator="cpu",
        gradient_clip_val=clip,
    )
    trainer.fit(task := Task(), loader, torch.utils.data.DataLoader(tokens[:4], 4))
    return task.head.weight


def with_generate():
    model = language_model().eval()
    return model.generate(
        tokens[:2], max_new_tokens=4, min_new_tokens=4, do_sample=True, pad_token_id=0
    )


print("result", globals()[f"with_{kind}"]().double().sum().item().hex())
