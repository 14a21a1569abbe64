import io
import json
import os
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from models import Net, train

import samerun
from samerun.storage import in_memory
from samerun.storage.foreign import archives


def shards(state, path):
    path.mkdir()
    places = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(state)}
    for name in set(places.values()):
        safetensors.torch.save_file(
            {k: v for k, v in state.items() if places[k] == name}, path / name
        )
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def reordered(state):
    return {key: np.asfortranarray(tensor.numpy().astype(">f4")) for key, tensor in state.items()}


WRITERS = {
    "a.safetensors": lambda state, path: safetensors.torch.save_file(state, path, {"shape": "x"}),
    "sharded": shards,
    "a.npz": lambda state, path: np.savez(path, **state),
    "packed.npz": lambda state, path: np.savez_compressed(path, **reordered(state)),
    "a.pt": torch.save,
    "best.pth.tar": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "old.PTH": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("level", ["full", "digest"])
def test_a_file_pairs_with_other_files_and_with_a_run(tmp_path, watched, name, level, monkeypatch):
    monkeypatch.setattr(in_memory, "IN_MEMORY_BYTES", 100)
    state = Net().state_dict()
    WRITERS[name](state, tmp_path / name)
    run = watched(Net(), train, level=level)

    assert samerun.compare(run, tmp_path / name).counts["identical"] == len(state)
    assert samerun.compare(tmp_path / name, run).verdict == "identical"
    assert "2 later steps left out" in str(samerun.compare(tmp_path / name, run))
    state["head.weight"][1, 5] += 1
    torch.save(state, tmp_path / "other.ckpt")
    (found,) = samerun.compare(tmp_path / name, tmp_path / "other.ckpt").findings
    assert (found.step, found.kind, found.name, found.index) == (0, "value", "head.weight", (1, 5))
    assert samerun.compare(run, tmp_path / "other.ckpt").first.name == "head.weight"


def test_lone_tensors_pair_whatever_their_names(tmp_path, cli):
    np.save(tmp_path / "a.npy", np.float32([1, 2]))
    torch.save(torch.tensor([1, 2.0]).bfloat16(), tmp_path / "b.bin")

    assert cli("diff", "a.npy", "b.bin").stdout.startswith("CLOSE")
    assert "float32[2]" in cli("show", "a.npy").stdout


def test_structured_arrays_and_nested_checkpoints(tmp_path):
    np.save(tmp_path / "t.npy", np.array([(1, [2, 3])], [("i", "i2"), ("v", "f4", 2)]))
    torch.save({"epoch": 3, "state": [{"dtype": torch.half}]}, tmp_path / "c.pt")

    entries = samerun.load(tmp_path / "t.npy").entries + samerun.load(tmp_path / "c.pt").entries

    assert {entry.name: entry.array().tolist() for entry in entries} == {
        "t.i": [1], "t.v": [[2, 3]], "epoch": 3, "state.0.dtype": "torch.float16",
    }  # fmt: skip


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.pt"])
def test_large_files_are_not_loaded(tmp_path, name):
    for number, path in enumerate((tmp_path / name, tmp_path / f"b{name}")):
        WRITERS[name]({"w": torch.full((2**24,), float(number))}, path)
    samerun.compare(tmp_path / name, tmp_path / f"b{name}")
    tracemalloc.start()

    result = samerun.compare(tmp_path / name, tmp_path / f"b{name}")

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.first.mismatches == 2**24
    assert peak < 2**24


@pytest.mark.parametrize("name", [*(name for name in WRITERS if name.count(".") == 1), "a.npy"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.97])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    WRITERS.get(name, lambda _, path: np.save(path, np.ones(999)))(Net().state_dict(), path)
    os.truncate(path, int(path.stat().st_size * kept))

    with pytest.raises(samerun.SamerunError, match=rf"{name}.*truncated"):
        samerun.load(path)


def test_claims_beyond_the_file_are_refused(tmp_path, monkeypatch):
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.writestr("x.npy", stream.getvalue())
    np.savez_compressed(tmp_path / "c.npz", x=np.zeros(10**6))
    torch.save(torch.ones(1).expand(10**12), tmp_path / "d.pt")
    monkeypatch.setattr(archives, "FREE_EXPANSION", 10**6)

    for name, cause in (
        ("a.safetensors", "claims"),
        ("b.npz", "claims"),
        ("c.npz", "expands"),
        ("d.pt", "expands"),
    ):
        with pytest.raises(samerun.SamerunError, match=rf"{name}.*{cause}"):
            samerun.load(tmp_path / name)


def test_incomplete_or_escaping_shards_are_refused(tmp_path):
    shards(Net().state_dict(), tmp_path / "s")
    index = tmp_path / "s" / "model.safetensors.index.json"
    (tmp_path / "s" / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(samerun.SamerunError, match=r"00002-of.*missing"):
        samerun.load(index)
    index.write_text(json.dumps({"weight_map": {"w": "../x.safetensors"}}))
    with pytest.raises(samerun.SamerunError, match="outside its folder"):
        samerun.load(index)
    index.unlink()
    with pytest.raises(samerun.SamerunError, match="1 of 2 shards"):
        samerun.load(index.parent)


def dump(folder, text, encoding="utf-8", **side_files):
    (folder / "0").mkdir(parents=True)
    (folder / "0" / "tensors.json").write_bytes(text.encode(encoding))
    for name, content in side_files.items():
        (folder / "0" / f"[tensors.json]{name}").write_bytes(content)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_other_editors_save_it(folder, encoding):
    text = '{\n"é": [1.5, NaN]\n}\n'

    result = samerun.compare(
        dump(folder(), text), dump(folder(), text.replace("\n", "\r\n"), encoding)
    )

    assert result.verdict == "identical"


@pytest.mark.parametrize(
    ("text", "other", "verdict"),
    [
        ("[0.1, 2]", np.float32([0.1, 2]), "identical"),
        ("[0.1, 2]", np.float64([0.1 + 1e-9, 2]), "different"),
        ("[1.001, 2]", np.float16([1, 2]), "close"),
        ("[1.5, 2]", np.int8([1, 2]), "different"),
        ("[257, 2]", np.int8([1, 2]), "different"),
        ("[-1]", np.uint64([2**64 - 1]), "different"),
        ("[2]", np.array([True]), "different"),
        ("[0.1, 2]", "[0.10000001, 2.0]", "close"),
        ("[9007199254740992]", "[9007199254740993]", "different"),
        ("[1, 2]", "[1.0, 2.0]", "identical"),
    ],
)
def test_json_numbers_take_the_other_sides_dtype(folder, logged, text, other, verdict):
    candidate = dump(folder(), f'{{"x": {other}}}') if isinstance(other, str) else logged(other)

    assert samerun.compare(dump(folder(), f'{{"x": {text}}}'), candidate).verdict == verdict


META = json.dumps({"file_data_shape": [2], "file_data_dtype": "torch.float32"}).encode()


@pytest.mark.parametrize(
    ("text", "side_files", "cause"),
    [
        ('{"x": "x.bin"}', {"x.bin": bytes(7), "x.bin.meta.json": META}, r"x\.bin is truncated"),
        ('{"x": "x.bin"}', {"x.bin": bytes(8), "x.bin.meta.json": b"{}"}, "does not describe"),
        (
            '{"x": "x.bin"}',
            {"x.bin": bytes(16), "x.bin.meta.json": META.replace(b"float32", b"object")},
            "dtype",
        ),
        ('{"x": "x.bin"}', {}, "missing"),
        ('{"x": "x.png"}', {"x.png": b"\x89PNG", "x.png.meta.json": b"{}"}, r"x\.png is truncated"),
        ('{"x": "x.pkl"}', {"x.pkl": b""}, "pickle"),
        ('{"x": "../../x.bin"}', {}, "outside its folder"),
        ('{"x": 1, "x": 2}', {}, "twice"),
        ('{"x": [1,', {}, "not valid JSON"),
        ("[" * 100_000, {}, "nested"),
        ('{"x":' * 99 + "1" + "}" * 99, {}, "nested"),
    ],
    ids=range(11),
)
def test_a_bad_dump_is_refused(folder, text, side_files, cause):
    with pytest.raises(samerun.SamerunError, match=cause):
        samerun.load(dump(folder(), text, **side_files))


def test_arrays_after_the_first_in_an_npy_file_are_not_ignored(tmp_path):
    with (tmp_path / "two.npy").open("wb") as file:
        np.save(file, [1])
        np.save(file, [2])

    with pytest.raises(samerun.SamerunError, match=r"two\.npy holds .* after its array"):
        samerun.load(tmp_path / "two.npy")


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_headers_that_numpy_writes_and_its_public_reader_refuses(tmp_path):
    arrays = {
        "named": np.array([(1.5,)], [("温度\u200b", "f4")]),
        "wide": np.ones(1, [(f"column_{n}", "f4") for n in range(600)]),
        "small": np.array([0.5, 2], ml_dtypes.float8_e5m2),
    }
    np.savez(tmp_path / "a.npz", **arrays)

    samerun.assert_same(tmp_path / "a.npz", arrays, exact=True)
    assert len(samerun.load(tmp_path / "a.npz").entries) == 602


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"\x89HDF\r\n", "HDF5"),
    ],
)
def test_a_file_that_is_something_else_is_called_that(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)

    with pytest.raises(samerun.SamerunError, match=cause):
        samerun.load(tmp_path / "model.safetensors")
