import argparse
import codecs
import collections
import copy
import dataclasses
import datetime
import enum
import os
import pathlib
import pickle
import sys
import tracemalloc
import types
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fuzzing import fuzz
from models import Net

import samerun
from samerun.storage import in_memory
from samerun.storage.foreign import pickled_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(?!samerun)")


@pytest.fixture
def theirs(monkeypatch):
    """A module of classes that only the writer of a file has."""
    module = types.ModuleType("their_project")
    module.Config = dataclasses.make_dataclass("Config", ["rate", "parent"])
    module.Slots = dataclasses.make_dataclass("Slots", ["rate"], slots=True)
    module.Mode = enum.Enum("Mode", "FAST SLOW")
    module.Table = type("Table", (dict,), {})
    module.Pair = collections.namedtuple("Pair", "a b")
    module.Tagged = type("Tagged", (torch.Tensor,), {})
    for name in ("Config", "Slots", "Mode", "Table", "Pair", "Tagged"):
        getattr(module, name).__module__ = module.__name__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def values(path):
    return {entry.name: entry.array().tolist() for entry in samerun.load(path).entries}


def checkpoint(theirs, n):
    looped = theirs.Config(n, None)
    looped.parent = theirs.Config(0, looped)
    tagged = torch.ones(2).as_subclass(theirs.Tagged)
    tagged.scale = n
    return {
        "args": argparse.Namespace(lr=n / 10),
        "best": np.float32(n),
        "rng": np.random.RandomState(n).get_state(),
        "generator": np.random.default_rng(n),
        "looped": looped,
        "slots": theirs.Slots(n),
        "mode": theirs.Mode(n),
        "by_mode": {theirs.Mode(n): 1},
        "table": theirs.Table(a=n),
        "pair": theirs.Pair(0, n),
        "tagged": tagged,
        "counts": collections.Counter("a" * n),
        "groups": collections.defaultdict([int, list][n - 1]),
        "recent": collections.deque([n], 5),
        "seen": {"a", str(n), theirs.Mode.FAST},
        "when": datetime.date(2020, 1, n),
        "where": pathlib.Path("runs", str(n)),
        "raw": bytes([200 + n]) * 999,
        "buffer": bytearray([n]),
        "text": "é" * 999 + str(n),
        "huge": 2**99 + n,
        "z": 1j * n,
        "function": [os.getcwd, os.getpid][n - 1],
        "objects": np.array([None, n], object),
        "masked": np.ma.array([1, 2], mask=[0, n - 1]),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_change_shows_whatever_class_holds_it(tmp_path, theirs, protocol):
    torch.save(checkpoint(theirs, 1), tmp_path / "a.pt")
    for name, n in (("same.pt", 1), ("other.pt", 2)):
        torch.save(checkpoint(theirs, n), tmp_path / name, pickle_protocol=protocol)
    keys = set(checkpoint(theirs, 1))
    del sys.modules["their_project"]

    found = samerun.compare(tmp_path / "a.pt", tmp_path / "other.pt").findings

    assert samerun.compare(tmp_path / "a.pt", tmp_path / "same.pt").verdict == "identical"
    assert {f.name.partition(".")[0] for f in found if f.status == "different"} == keys
    assert {"args.lr", "best", "looped.rate", "slots.rate", "tagged.scale"} < {
        f.name for f in found
    }
    assert values(tmp_path / "a.pt")["looped.parent.parent"] == "the object at looped"


def tensors():
    x = torch.arange(24.0).reshape(4, 6) % 5
    z = torch.complex(x, x + 1)
    words = torch.arange(16, dtype=torch.uint8)
    kinds = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
    plain = [k for k in kinds if str(k).startswith(("torch.f", "torch.bf", "torch.com"))]
    plain += [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64]
    return {
        **{str(kind): words.clone().view(kind) for kind in plain},
        "view": x.t()[1:, ::2],
        "expanded": x[:1].expand(3, 6),
        "scalar": x[1, 1],
        "empty": x[:0],
        "mask": x > 1,
        "parameter": torch.nn.Parameter(x),
        "conjugate": z.conj(),
        "repeats": torch.sparse_coo_tensor([[0, 0, 2]], [[1.0, 2], [3, 4], [5, 6]], (3, 2)),
        "csr": x.to_sparse_csr(),
        "csc": x.to_sparse_csc(),
        "bsr": x.to_sparse_bsr((2, 3)),
        "bsc": x.to_sparse_bsc((2, 3)),
        "batched": torch.stack([x, x.flip(0)]).to_sparse_csr(),
        "nested": torch.nested.nested_tensor([x[:1], x[1:]]),
        "quantised": torch.quantize_per_tensor(x, 0.37, 3, torch.quint8),
        "by_channel": torch.quantize_per_channel(x, x[:, 0] + 0.3, torch.arange(4), 0, torch.qint8),
    }


def test_tensors_read_as_torch_holds_them(tmp_path):
    torch.save(tensors(), tmp_path / "new.pt")
    old = {k: v for k, v in tensors().items() if not k.startswith("torch.")}
    torch.save(old, tmp_path / "old.pt", _use_new_zipfile_serialization=False)

    samerun.assert_same(tensors(), tmp_path / "new.pt", exact=True)
    samerun.assert_same(old, tmp_path / "old.pt", exact=True)


def test_a_large_sparse_tensor_is_compared_in_parts(tmp_path):
    for name, at in (("a.pt", [[9, 5, 5]]), ("b.pt", [[5, 9, 5]])):
        torch.save({"w": torch.sparse_coo_tensor(at, [1.0, 1, 1], (10**12,))}, tmp_path / name)

    assert samerun.compare(tmp_path / "a.pt", tmp_path / "b.pt").verdict == "identical"
    assert values(tmp_path / "a.pt")["w.values"] == [2, 1]


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_read_as_numpy_holds_them(tmp_path, protocol, monkeypatch):
    monkeypatch.setattr(pickled_arrays, "_PIECE", 101)
    x = np.random.default_rng(0).normal(size=(6, 5, 4))
    arrays = {
        "plain": x,
        "fortran": np.asfortranarray(x),
        "permuted": x.transpose(1, 0, 2),
        "big_endian": x.astype(">f4"),
        "bfloat16": x.astype(ml_dtypes.bfloat16),
        "empty": x[:0],
        "text": np.array(["a", "温度"]),
        "days": np.array(["2020-01-02"], "M8[D]"),
        "records": np.array([(1, [2, 3])], [("i", "i2"), ("v", "f4", 2)]),
        "scalar": np.int16(3),
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))

    samerun.assert_same(arrays, tmp_path / "a.pkl", exact=True)


def test_a_whole_model_has_the_names_of_its_state_dict(tmp_path):
    model = Net()
    changed = copy.deepcopy(model)
    changed.head.weight.data[1, 5] += 1
    torch.save(model, tmp_path / "a.pt")
    torch.save(changed, tmp_path / "b.pt", _use_new_zipfile_serialization=False)

    (found,) = samerun.compare(tmp_path / "a.pt", tmp_path / "b.pt").findings

    assert (found.name, found.index) == ("head.weight", (1, 5))
    assert set(model.state_dict()) < set(values(tmp_path / "a.pt"))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_callable_is_data_and_is_never_called(tmp_path):
    payload = Payload(tmp_path / "ran")
    torch.save(payload, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(payload, 0))
    np.save(tmp_path / "c.npy", np.array([payload]))
    np.savez(tmp_path / "d.npz", x=np.array([payload]))
    (tmp_path / "e.pkl").write_bytes(b"cthis\ns\n.")

    for name in ("a.pt", "b.pt", "c.npy", "d.npz"):
        assert list(values(tmp_path / name).values()) == ["posix.mkdir", str(payload.marker)]
    assert values(tmp_path / "e.pkl") == {"e": "this.s"}
    assert not payload.marker.exists() and "this" not in sys.modules


class Encoded:
    def __reduce__(self, text="a" * 2**20):
        return codecs.encode, (text, "latin1")


def doubled(levels, key=None):
    value = 0
    for _ in range(levels):
        value = [value, value] if key is None else {key: value, "b": value}
    return pickle.dumps(value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (doubled(40), "more than 1,000,000 values"),
        (doubled(18, "k" * 4000), "names of more than"),
        (b"\x80\2N" + b"\x85" * 100_000 + b".", "nested more than 64"),
        (b"\x80\4\x8e" + (2**60).to_bytes(8, "little"), "past its end"),
        (b"\x80\2h\5.", "nothing to work on"),
        (pickle.dumps([Encoded() for _ in range(999)], 2), "repeats a large argument"),
        (pickle.dumps(np.zeros(1, "M8[7D]")).replace(b"K\7", b"K\0"), r"M8\[0D"),
        (pickle.dumps(1) * 2, "after its pickle"),
    ],
    ids=range(8),
)
def test_a_pickle_past_the_limits_is_refused(tmp_path, content, cause):
    (tmp_path / "a.pkl").write_bytes(content)

    with pytest.raises(samerun.SamerunError, match=rf"a\.pkl.*{cause}"):
        samerun.load(tmp_path / "a.pkl")


def test_a_tensor_cannot_reach_outside_its_storage(tmp_path):
    torch.save({"w": torch.ones(77)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"K\x4d\x85", b"K\x4e\x85"))

    with pytest.raises(samerun.SamerunError, match="outside its storage"):
        samerun.load(tmp_path / "b.pt")


def test_arrays_inside_unknown_classes_stay_off_the_heap(tmp_path, theirs, monkeypatch):
    monkeypatch.setattr(in_memory, "IN_MEMORY_BYTES", 2**16)
    monkeypatch.setattr(pickled_arrays, "_PIECE", 2**16)
    for n in (1, 2):
        held = theirs.Config(torch.full((2**22,), n / 3), np.full(2**21, n / 3))
        torch.save(held, tmp_path / f"{n}.pt")
    samerun.compare(tmp_path / "1.pt", tmp_path / "2.pt")
    tracemalloc.start()

    found = samerun.compare(tmp_path / "1.pt", tmp_path / "2.pt").findings

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [finding.mismatches for finding in found] == [2**22, 2**21]
    assert peak < 2**24


def test_damage_gives_a_result_or_a_clear_error(tmp_path, theirs):
    (samples := tmp_path / "samples").mkdir()
    kinds = {k: v for k, v in tensors().items() if not k.startswith("torch.")}
    objects = {k: v for k, v in checkpoint(theirs, 1).items() if k not in ("rng", "raw", "text")}
    arrays = [np.ones((2, 3)).T, np.zeros(1, "i2,2f4"), np.array(["2020"], "M8[D]"), np.float32(1)]
    torch.save(kinds, samples / "tensors.pt")
    torch.save(objects, samples / "objects.pt", pickle_protocol=4)
    torch.save(torch.nn.Linear(2, 2), samples / "old.pt", _use_new_zipfile_serialization=False)
    np.savez(samples / "arrays.npz", x=arrays[1], meta={"a": arrays[0]})
    for protocol in (2, 5):
        (samples / f"arrays{protocol}.pkl").write_bytes(pickle.dumps(arrays, protocol))
    dcp.save({"w": torch.ones(2, 3), "step": 1}, checkpoint_id=samples / "sharded", no_dist=True)

    fuzz("checkpoint", samples)
