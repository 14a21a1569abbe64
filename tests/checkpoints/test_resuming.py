import itertools
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

import samerun
from samerun import Checkpoint, resumable

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


class Noisy(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.loaded += 1
        return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 3


class Stream(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield self.at + random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def mixed(samples):
    return torch.tensor(samples) + random.random() / 100


LOADERS = {
    "shuffled": lambda **o: DataLoader(Noisy(), 2, shuffle=True, collate_fn=mixed, **o),
    "own generator": lambda **o: DataLoader(
        Noisy(), 1, shuffle=True, generator=torch.Generator(), **o
    ),
    "unbatched": lambda **o: DataLoader(Noisy(), None, shuffle=True, **o),
    "weighted": lambda **o: DataLoader(
        Noisy(), batch_sampler=BatchSampler(WeightedRandomSampler([1] * 5, 7), 2, True), **o
    ),
    "distributed": lambda **o: DataLoader(
        Noisy(), 2, sampler=DistributedSampler(Noisy(), 2, 1), **o
    ),
    "stream": lambda **o: DataLoader(Stream(), 2),
    "even stream": lambda **o: DataLoader(Stream(), 1),
}


def take(loader, count):
    """Take batches as a training loop does, and check that no pass is empty."""
    batches = []
    while len(batches) < count:
        taken = [
            np.asarray(batch).tolist() for batch in itertools.islice(loader, count - len(batches))
        ]
        assert taken
        batches += taken
    return batches


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_from_every_batch(name):
    state = torch.get_rng_state(), random.getstate()
    expected = take(resumable(LOADERS[name](), seed=1), 12)

    for stop in range(12):
        first, second = (resumable(LOADERS[name](), seed=1) for _ in range(2))
        take(first, stop)
        second.load_state_dict(first.state_dict())
        assert take(second, 12 - stop) == take(first, 12 - stop) == expected[stop:]
    assert (
        take(resumable(LOADERS[name](num_workers=2, persistent_workers=True), seed=1), 12)
        == expected
    )
    assert take(resumable(LOADERS[name](), seed=2), 12) != expected
    assert len(set(map(str, expected))) == 12
    assert torch.equal(state[0], torch.get_rng_state())
    assert state[1] == random.getstate()


def test_epochs_are_reshuffled_and_skipped_samples_are_not_loaded():
    loader = resumable(DataLoader(Noisy(), shuffle=True), seed=0)
    epochs = [[int(sample) for sample in loader] for _ in range(3)]
    fresh = resumable(DataLoader(Noisy(), shuffle=True), seed=0)
    fresh.load_state_dict({"seed": 0, "epoch": 2, "position": 3})

    assert ([int(sample) for sample in fresh], fresh.dataset.loaded) == (epochs[2][3:], 2)
    assert sorted(epochs[0]) == sorted(epochs[1]) == [0, 1, 2, 3, 4]
    assert epochs[0] != epochs[1]


def test_an_iterable_dataset_without_state_is_refused():
    with pytest.raises(ValueError, match="state_dict"):
        resumable(DataLoader(torch.utils.data.ChainDataset([])))


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_stateful_data_loader_is_a_member(tmp_path, stop):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run(folder, total):
        torch.manual_seed(0)
        loader, seen = StatefulDataLoader(range(6), 2, shuffle=True), []
        checkpoint = Checkpoint(tmp_path / folder, loader=loader, seen=seen)
        checkpoint.restore()
        while len(seen) < total:
            for batch in itertools.islice(loader, total - len(seen)):
                seen.append((batch + torch.rand(1)).tolist())
                checkpoint.save(len(seen))
        return seen

    run("broken", stop)

    assert run("broken", 9) == run("whole", 9)


TRAINING = """
    import os, random, sys, numpy as np, torch, samerun
    import torch._dynamo  # which optimizers import; once here, not in every child
    from torch import nn

    class Data(torch.utils.data.Dataset):
        def __len__(self): return 8
        def __getitem__(self, index):
            return torch.randn(4) + index + random.random() + np.random.rand()

    def train(run, workers, start, forget=None):
        torch.manual_seed(start), random.seed(start), np.random.seed(start)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        loader = samerun.resumable(torch.utils.data.DataLoader(Data(), 3, shuffle=True, num_workers=workers), seed=0)
        members = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, loader=loader)
        members.pop(forget, None)
        checkpoint = samerun.Checkpoint("saved", keep=99, **members)
        with samerun.record(run) as recording:
            recording.watch(model)
            step = checkpoint.restore(step=start) if start else 0
            while step < 9:
                for batch in loader:
                    optimizer.zero_grad()
                    scaler.scale(model(batch).pow(2).mean() * random.random()).backward()
                    scaler.step(optimizer), scaler.update(), scheduler.step(), samerun.step()
                    step += 1
                    if not start:
                        checkpoint.save(step)

    jobs = [("whole", 2, 0)] + [(f"{w}-{s}", w, s) for w in (2, 0) for s in range(1, 9)]
    for job in jobs + [(name, 2, 3, name) for name in ("model", "optimizer", "scheduler", "loader")]:
        if os.fork() == 0:
            train(*job)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def test_a_resume_from_every_step_is_identical_or_names_what_was_forgotten(
    python, script, tmp_path
):
    done = python(script(TRAINING))
    assert done.returncode == 0, done.stderr

    for workers, start in itertools.product((2, 0), range(1, 9)):
        result = samerun.compare(tmp_path / "whole", tmp_path / f"{workers}-{start}")
        assert (result.verdict, result.start) == ("identical", start)
        assert workers == 0 or result.setup == ()
    for name in ("model", "optimizer", "scheduler", "loader"):
        result = samerun.compare(tmp_path / "whole", tmp_path / name)
        assert (result.verdict, result.setup[0].path) == ("different", f"{name}.state")


def test_a_keras_model_resumes_exactly(python, script):
    source = """
        import sys, keras, numpy as np, samerun, tensorflow as tf
        def run(seed, folder, total):
            keras.utils.set_random_seed(seed)
            layers = keras.layers
            model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)])
            model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
            seen = tf.Variable(0)
            checkpoint = samerun.Checkpoint(folder, model=model, optimizer=model.optimizer, seen=seen)
            for step in range(checkpoint.restore() or 0, total):
                model.train_on_batch(np.random.rand(6, 4), np.random.rand(6, 1))
                seen.assign_add(1)
                checkpoint.save(step + 1)
            return [*model.get_weights(), seen.numpy()]
        run(0, "broken", 2)
        print(samerun.assert_same(run(0, "whole", 4), run(1, "broken", 4), exact=True).verdict)
    """

    done = python(script(source))

    assert done.stdout == "identical\n", done.stderr


def test_the_long_run_recipe_ends_at_the_right_module(cli):
    example = Path(__file__).parents[2] / "examples" / "long_run.py"
    for run, flags in (("old", []), ("new", ["--faulty", 217])):
        cli(
            "record",
            "-o",
            run,
            "--level",
            "digest",
            example,
            "--checkpoints",
            f"{run}-saved",
            "--stop",
            230,
            *flags,
        )

    report = cli("diff", "old", "new").stdout

    assert report.startswith("DIFFERENT from step 217")
    assert "Largest error by step: 217:" in report
    for command in re.findall(r"(?m)^  samerun (record .*)", report):
        assert cli(*shlex.split(command), "--resume", 200, "--stop", 218).returncode == 0
    report = cli("diff", "old-step217", "new-step217").stdout
    assert report.startswith("DIFFERENT from step 217, forward pass, in 1 (Clip)")
    assert "Worst at" in report
    assert "Compared from step 200" in report
