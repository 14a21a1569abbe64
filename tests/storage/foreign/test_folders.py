import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import samerun
from samerun.storage.foreign import folders

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {"w": torch.full((2,), float(value))}
    if path.suffix.lower() == ".safetensors":
        save_file(state, path)
    elif path.suffix == ".npy":
        np.save(path, state["w"])
    elif path.name in ("model.onnx", "openvino_model.bin"):
        path.write_bytes(bytes([8, value]))
    elif path.name == "sharded":
        dcp.save(state, checkpoint_id=path, no_dist=True)
    elif path.name == "ours":
        samerun.Checkpoint(path, s=state).save(1)
    else:
        torch.save(state, path)


NAMES = {
    "unet/model.safetensors": "unet/w",
    "a/b/pytorch_model.bin": "a/b/w",
    "optimizer.pt": "optimizer.w",
    "pytorch_model.bin": "pytorch_model.w",
    "model.fp16.SAFETENSORS": "model.fp16.w",
    "last": "last.w",
    "mean.npy": "mean",
    "onnx/model.onnx": "onnx/model",
    "openvino_model.bin": "openvino_model",
    "sharded": "sharded/w",
    "ours": "ours/s.w",
}


@pytest.mark.parametrize("held_open", [200, 1])
def test_every_weight_file_counts(tmp_path, held_open, monkeypatch):
    monkeypatch.setattr(folders, "_OPEN_FILES", held_open)
    for side, value in (("a", 1), ("b", 2)):
        write(tmp_path / side / "model.safetensors", 0)
        for name in NAMES:
            write(tmp_path / side / name, value)
    (tmp_path / "a" / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    (tmp_path / "a" / "unet" / "up").symlink_to("..")

    result = samerun.compare(tmp_path / "a", tmp_path / "b")

    assert {finding.name for finding in result.findings} == set(NAMES.values())
    assert {finding.status for finding in result.findings} == {"different"}


def test_files_that_are_not_compared_are_named(tmp_path):
    write(tmp_path / "a" / "weights.pt", 1)
    (tmp_path / "a" / "config.json").write_text("{}")

    result = samerun.compare(tmp_path / "a", tmp_path / "a" / "weights.pt")

    assert result.verdict == "identical"
    assert result.not_covered == ["In the reference: Files that hold no weights: config.json."]


def test_torch_shards_pair_with_safetensors(tmp_path):
    write(tmp_path / "a" / "pytorch_model-00001-of-00001.bin", 1)
    write(tmp_path / "b.safetensors", 1)
    assert samerun.compare(tmp_path / "a", tmp_path / "b.safetensors").verdict == "identical"
    index = tmp_path / "a" / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "pytorch_model-00001-of-00001.bin"}}))

    for path in (index, index.parent):
        assert samerun.compare(path, tmp_path / "b.safetensors").verdict == "identical"


def test_a_damaged_or_missing_file_is_not_passed_over(tmp_path):
    write(tmp_path / "model.safetensors", 1)
    write(tmp_path / "optimizer.pt", 1)
    os.truncate(tmp_path / "optimizer.pt", 200)
    with pytest.raises(samerun.SamerunError, match=r"optimizer\.pt is damaged"):
        samerun.load(tmp_path)
    (tmp_path / "optimizer.pt").unlink()
    (tmp_path / "optimizer.pt").symlink_to("gone")
    with pytest.raises(samerun.SamerunError, match=r"optimizer\.pt is a link"):
        samerun.load(tmp_path)


def test_a_distributed_checkpoint_pairs_with_a_single_file(tmp_path):
    state = {"model": {"w": torch.ones(2, 3).bfloat16(), "none": torch.ones(0)}, "betas": (0.9, 1)}
    dcp.save(state, checkpoint_id=tmp_path / "a", no_dist=True)
    torch.save(state, tmp_path / "a.pt")
    assert samerun.compare(tmp_path / "a", tmp_path / "a.pt").counts["identical"] == 4

    for cause, damage in {
        "truncated": lambda path: os.truncate(path / "__0_0.distcp", 100),
        "did not finish": lambda path: (path / ".metadata").unlink(),
    }.items():
        damage(shutil.copytree(tmp_path / "a", tmp_path / cause))
        with pytest.raises(samerun.SamerunError, match=rf"{cause}.*{cause}"):
            samerun.load(tmp_path / cause)
