import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import samerun
from samerun.storage import layout

rng = np.random.default_rng(0)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_tensors_are_plain_safetensors_stored_once(logged):
    small, large = rng.random(1000), rng.random(500_000)
    run = logged([small, large, small.reshape(10, 100)], [large, small])

    stored = [
        tensor
        for path in run.rglob("*.safetensors")
        for key, tensor in safetensors.numpy.load_file(path).items()
        if key != "sketches"
    ]

    assert sorted(tensor.size for tensor in stored) == [1000, 500_000]
    assert {path.suffix for path in run.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_files_follow_the_umask(logged):
    before = os.umask(0o027)
    try:
        run = logged(np.arange(9))
    finally:
        os.umask(before)

    assert {path.stat().st_mode & 0o777 for path in run.rglob("*") if path.is_file()} == {0o640}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_digest_takes_under_1500_bytes(logged, dtype):
    run = logged([rng.random(5000).astype(dtype) for _ in range(100)], level="digest")

    assert bytes_in(run) - (run / "rank-0" / "setup.json").stat().st_size < 100 * 1500


def test_a_step_of_many_entries_is_written_in_parts(logged, monkeypatch):
    monkeypatch.setattr(layout, "PART_ENTRIES", 7)
    run = logged([np.full(3, n) for n in range(20)], 5)

    assert len(list(run.rglob("*-step0-*.json"))) == 3
    assert [int(entry.array().max()) for entry in samerun.load(run).entries] == [*range(20), 5]


@pytest.mark.parametrize("damage", ["halve", "empty", "delete"])
def test_damage_to_any_file_is_never_identical(logged, tmp_path, damage):
    run = logged([rng.random(1000), rng.random(500_000)], rng.random(9))
    for number, path in enumerate(p for p in sorted(run.rglob("*")) if p.is_file()):
        copy = shutil.copytree(run, tmp_path / f"copy{number}")
        target = copy / path.relative_to(run)
        if damage == "delete":
            target.unlink()
        else:
            os.truncate(target, target.stat().st_size // 2 if damage == "halve" else 0)

        if (damage, path.name) == ("delete", "end.json"):
            assert samerun.compare(run, copy).verdict == "inconclusive"
        else:
            with pytest.raises(samerun.SamerunError, match=copy.name):
                samerun.compare(run, copy)


def test_a_flipped_byte_is_noticed(logged):
    run = logged(np.arange(1000.0))
    (pack,) = run.rglob("values-*")
    pack.write_bytes(pack.read_bytes()[:-1] + b"\x01")
    with pytest.raises(samerun.SamerunError, match="do not match their hash"):
        samerun.load(run).entries[0].array()

    (part,) = run.rglob("*step0*")
    part.write_bytes(part.read_bytes().replace(b'"x"', b'"y"'))
    with pytest.raises(samerun.SamerunError, match="checksum"):
        samerun.load(run)


def test_a_newer_format_is_refused_and_not_overwritten(logged):
    run = logged(1)
    (run / "samerun.json").write_text(json.dumps({"format_version": 99, "kind": "run", "new": 1}))

    with pytest.raises(samerun.SamerunError, match=r"format 99.*Upgrade"):
        samerun.load(run)
    with pytest.raises(FileExistsError, match="format 99"):
        samerun.record(run, overwrite=True)


def test_overwrite_replaces_a_run_and_nothing_else(logged, tmp_path):
    run = logged(1, 2)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        samerun.record(run)

    with samerun.record(run, overwrite=True):
        samerun.log("y", 3)

    assert [entry.name for entry in samerun.load(run).entries] == ["y"]
    assert (run / "notes.txt").read_text() == "mine"
    with pytest.raises(FileExistsError, match="not a samerun run"):
        samerun.record(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="is a file"):
        samerun.record(run / "notes.txt", overwrite=True)
