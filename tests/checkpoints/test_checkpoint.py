import collections
import random
import resource
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from models import Net, train
from torch import nn

import samerun
from samerun import Checkpoint, is_restorable, traceable


@traceable
class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_holders_see_the_restored_values(tmp_path):
    def make():
        return {
            "list": [1, np.zeros(2)],
            "set": {1},
            "window": collections.deque([1], maxlen=3),
            "tensor": torch.zeros(2, dtype=torch.bfloat16, requires_grad=True),
            (1, "key"): [2**70, float("inf"), -0.0, 1j, b"\xff", "\udcff", np.float16(1), (1, [2])],
        }

    state, fresh = make(), make()
    state["list"][1] += 5
    state["list"].append(torch.ones(1))
    state["set"], state["new"] = {2, 3}, collections.Counter("aab")
    state["tensor"].data += 1
    fresh["window"].extend([7, 8])
    fresh["gone"] = 1
    holders = {**fresh, "array": fresh["list"][1]}
    Checkpoint(tmp_path, state=state).save(3)

    assert Checkpoint(tmp_path, state=fresh).restore() == 3

    assert repr(fresh) == repr(state)
    assert all(fresh[key] is holders[key] for key in make())
    assert holders["array"].tolist() == [5, 5]


def test_frames_and_generators(tmp_path):
    times = pd.date_range("2020", periods=2, tz="Europe/Paris")
    columns = {
        "n": [1, 2],
        "s": ["a", None],
        "c": pd.Categorical(["x", "y"]),
        "t": times,
        "i": pd.array([1, None]),
    }
    frame = pd.DataFrame(columns).set_axis(
        pd.MultiIndex.from_arrays([[1, 2], ["a", "b"]], names=["p", None])
    )
    generators = [
        np.random.default_rng(),
        np.random.RandomState(),
        random.Random(),
        torch.Generator(),
    ]
    live = frame.copy()
    checkpoint = Checkpoint(tmp_path, frame=live, generators=generators)

    def draw():
        own = [g.random() for g in generators[:3]] + [torch.rand(1, generator=generators[3])]
        return [*own, random.gauss(), np.random.randn(), torch.rand(1)]

    draw()
    checkpoint.save(0)
    expected = draw()
    del live["n"]
    checkpoint.restore()

    pd.testing.assert_frame_equal(live, frame)
    assert draw() == expected


def test_traceable_objects(tmp_path):
    @traceable(blacklist="b")
    class Parent:
        pass

    @traceable(whitelist=("a", "b", "big"))
    class Listed(Parent):
        def __init__(self, n):
            self.a = self.b = self.c = n
            self.big = np.full(2**18, n)

    @traceable
    class Slotted:
        __slots__ = ("x",)

    def make(n):
        bag = Bag()
        vars(bag).update(
            listed=Listed(0), slotted=Slotted(), lock=threading.Lock(), big=np.full(2**18, n)
        )
        bag.listed.__init__(n)
        bag.child = Bag()
        bag.child.parent = bag
        return bag

    saved, fresh = make(1), make(0)
    saved.slotted.x, saved.late = 5, [1]
    with pytest.warns(samerun.SamerunWarning, match=r"bag\.(big|listed) is over 1 MB"):
        Checkpoint(tmp_path, bag=saved, listed=saved.listed).save(1)

    Checkpoint(tmp_path, bag=fresh, listed=fresh.listed).restore()

    assert (fresh.listed.a, fresh.listed.b, fresh.listed.c, fresh.listed.big[0]) == (1, 0, 0, 1)
    assert (fresh.slotted.x, fresh.late, fresh.big[0], fresh.child.parent) == (5, [1], 0, fresh)


def test_is_restorable():
    assert is_restorable(np.zeros(100)) == is_restorable([torch.zeros(200)]) == (True, 800)
    assert is_restorable(np.zeros(100), memory_limit=799) == (False, 800)
    assert not any(is_restorable(value)[0] for value in (len, [object()], np.array([len])))


def test_wrappers_make_no_difference(tmp_path):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        inner, bare = Net(), Net()
        train(inner, 1)
        expected = [parameter.clone() for parameter in inner.parameters()]
        inner.blocks[0] = torch.compile(inner.blocks[0])
        wrapped = Checkpoint(
            tmp_path, model=torch.compile(nn.parallel.DistributedDataParallel(inner))
        )
        wrapped.save(1)
        Checkpoint(tmp_path, model=bare).restore()
        inner.head.bias.data.zero_()
        wrapped.restore()
    finally:
        torch.distributed.destroy_process_group()

    for model in (bare, inner):
        assert all(map(torch.equal, model.parameters(), expected))


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def trainer(lr=0.01, decay=None, steps=0):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay or (lambda n: 0.9**n))
    for _ in range(steps):
        train(model, 1, optimizer)
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, None),
        ({"lr": 0.5}, r"lr: 0\.01 -> 0\.5"),
        ({"decay": lambda n: 1}, r"0\.9\*\*n' -> 'lambda n: 1'"),
    ],
)
def test_setup_changes_warn_and_progress_does_not(tmp_path, options, words):
    Checkpoint(tmp_path, **trainer(steps=2)).save(2)
    checkpoint = Checkpoint(tmp_path, **trainer(**options))

    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoint.restore()

    assert len(caught) == bool(words)
    if words:
        with pytest.warns(samerun.SamerunWarning, match=words):
            warnings.warn(caught[0].message, stacklevel=1)


class Picky:
    value, accepts = 0, True

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        if self.value and not self.accepts:
            raise KeyError("no")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda m: setattr(m["model"], "head", nn.Linear(8, 3)),
            r"model\.head\.weight was saved as float32\[2, 8\]",
        ),
        (
            lambda m: setattr(m["model"], "more", nn.Linear(1, 1)),
            r"model\.more\.bias was not saved",
        ),
        (
            lambda m: m.update(optimizer=torch.optim.SGD(m["model"].parameters())),
            "optimizer was saved as a AdamW",
        ),
        (
            lambda m: m.update(optimizer=torch.optim.AdamW(m["model"].head.parameters())),
            "param_groups",
        ),
        (lambda m: setattr(m["picky"], "accepts", False), "picky refused"),
        (lambda m: m.update(other=[]), "other is not in it"),
    ],
)
def test_a_failed_restore_changes_nothing(tmp_path, spoil, words):
    saved = {"log": [1], **trainer(steps=1), "picky": Picky()}
    saved["picky"].value = 1
    Checkpoint(tmp_path / "saved", **saved).save(1)
    fresh = {"log": [], **trainer(), "picky": Picky()}
    spoil(fresh)
    Checkpoint(tmp_path / "before", **fresh).save(0)

    with pytest.raises(ValueError, match=words):
        Checkpoint(tmp_path / "saved", **fresh).restore()

    Checkpoint(tmp_path / "after", **fresh).save(0)
    assert samerun.compare(tmp_path / "before", tmp_path / "after").verdict == "identical"


def counting(folder, **options):
    state = {"frozen": np.arange(50_000), "large": np.zeros(50_000), "small": np.zeros(1)}
    checkpoint = Checkpoint(folder, state=state, **options)

    def save(step):
        state["large"][:] = state["small"][:] = step
        checkpoint.save(step)

    def restore(**options):
        step = checkpoint.restore(**options)
        assert step is None or ((state["large"] == step).all() and state["small"] == step)
        return step

    return save, restore


@pytest.mark.parametrize("background", [False, True])
def test_the_last_two_stay_and_share_what_did_not_change(tmp_path, background, cli):
    save, restore = counting(tmp_path, background=background)
    assert restore() is None

    for step in (1, 2, 3, 3):
        save(step)

    assert (restore(), restore(step=2)) == (3, 2)
    with pytest.raises(FileNotFoundError, match=r"\[2, 3\]"):
        restore(step=1)
    assert sum(path.stat().st_size for path in tmp_path.glob("tensors/*")) < 3.2 * 400_000
    assert "in state.large" in cli("diff", *sorted(tmp_path.glob("*step*"))).stdout
    assert "state.frozen" in cli("show", tmp_path).stdout


def test_a_background_save_finishes_at_exit(python, tmp_path):
    python(
        "-c",
        "import samerun, numpy as np; samerun.Checkpoint('c', a=np.ones(10**7)).save(4, background=True)",
    )

    assert Checkpoint(tmp_path / "c", a=np.zeros(10**7)).restore() == 4


def test_a_flipped_byte_falls_back_to_the_one_before(tmp_path):
    save, restore = counting(tmp_path)
    save(1)
    before = set(tmp_path.rglob("*"))
    save(2)

    for path in set(tmp_path.rglob("*")) - before:
        content = path.read_bytes()
        path.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
        with pytest.warns(samerun.SamerunWarning, match="falling back to step 1"):
            assert restore() == 1
        with pytest.raises(samerun.SamerunError, match="damaged"):
            restore(step=2)
        path.write_bytes(content)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    save, restore = counting(tmp_path)
    save(1)
    files, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (restore(), set(tmp_path.rglob("*"))) == (1, files)


KILLER = """
    import os, random, time
    import numpy as np, samerun

    state = {"large": np.zeros(100_000), "small": np.zeros(1)}
    checkpoint, pause = samerun.Checkpoint("c", state=state), random.Random(0)
    checkpoint.save(0)
    for kill in range(100):
        start = checkpoint.restore()
        reader, writer = os.pipe()
        children = []
        for _ in range(1 + kill % 2):  # every other time, two processes save to one folder
            if (child := os.fork()) == 0:
                for step in range(start + 1, 10**9):
                    state["large"][:] = state["small"][:] = step
                    checkpoint.save(step)
                    os.write(writer, b".")
            children.append(child)
        os.close(writer)
        time.sleep(pause.uniform(0, 0.06))
        for child in children:
            os.kill(child, 9)
            os.waitpid(child, 0)
        finished = len(os.read(reader, 10**4))
        os.close(reader)
        step = checkpoint.restore()
        assert step >= start + (finished if len(children) == 1 else min(finished, 1))
        assert (state["large"] == step).all() and state["small"] == step
    checkpoint.save(step)
    print(step > 20, len(os.listdir("c/tensors")) <= 4)
"""


def test_100_kills_lose_no_finished_checkpoint(python, script):
    done = python("-W", "error::UserWarning", script(KILLER))

    assert (done.stdout, done.stderr) == ("True True\n", "")


def test_bad_members_and_folders(tmp_path, logged):
    with pytest.raises(ValueError, match="cannot change in place"):
        Checkpoint(tmp_path / "c", epoch=3)
    with pytest.raises(ValueError, match=r"state\.f is a"):
        Checkpoint(tmp_path / "c", state={"f": object()}).save(0)
    with pytest.raises(samerun.SamerunError, match="not a samerun checkpoint"):
        Checkpoint(logged(1), state={})
