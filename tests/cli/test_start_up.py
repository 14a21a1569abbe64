import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import samerun
from samerun.cli.diff import diff
from samerun.core.dtypes import BFLOAT16_BITS, number_at
from samerun.storage.in_memory import nest_run
from samerun.symptoms.growth import largest_number

SLOW = {"ml_dtypes", "rich", "zipfile", "tempfile", "jinja2", "matplotlib", "yaml", "torch"}


def write_run(path, array):
    with samerun.record(path):
        samerun.log("x", array)


@pytest.mark.parametrize("write", [write_run, lambda path, array: save_file({"x": array}, path)])
def test_a_diff_of_bfloat16_loads_no_slow_library(tmp_path, write):
    reference = np.arange(1, 65).reshape(8, 8).astype(ml_dtypes.bfloat16)
    candidate = reference.copy()
    candidate[2, 3] = -7.5
    write(tmp_path / "a", reference)
    write(tmp_path / "b", candidate)

    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samerun", "diff", "a", "b"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert "Worst at [2, 3]: 20 -> -7.5" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & SLOW


@pytest.mark.parametrize("threads", [None, "2"])
def test_a_diff_leaves_the_threads_variable_as_it_was(logged, monkeypatch, threads):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if threads:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", threads)

    assert diff.main([str(logged(1.0)), str(logged(2.0))], standalone_mode=False) == 1

    assert os.environ.get("OPENBLAS_NUM_THREADS") == threads


def test_the_stand_in_for_bfloat16_reads_alike_and_refuses_arithmetic():
    values = np.array([1.5, -3e38, np.inf], ml_dtypes.bfloat16)
    bits = values.view(BFLOAT16_BITS)

    assert [number_at(bits, n) for n in range(3)] == values.astype(float).tolist()
    assert largest_number("bfloat16") == float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    with pytest.raises((TypeError, ValueError)):
        bits.astype(np.float32)
    with pytest.raises(TypeError):
        bits + bits


def test_a_file_and_an_array_in_memory_have_one_bfloat16(tmp_path):
    values = np.array([0.0, 2.0], ml_dtypes.bfloat16)
    save_file({"x": values}, tmp_path / "a.safetensors")

    same, signed = (
        nest_run({"x": x}, "memory") for x in (values, values * np.array([-1, 1], values.dtype))
    )

    assert samerun.compare(tmp_path / "a.safetensors", same).verdict == "identical"
    assert samerun.compare(tmp_path / "a.safetensors", signed).findings[0].reason == "bits"
