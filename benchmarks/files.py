"""TensorDumper, and comparing other tools' files."""

import contextlib
import io
import json
import timeit

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from harness import best, heap, recorded, report, scratch
from huggingface_hub import hf_hub_download

import samerun

dumper, Type = samerun.TensorDumper(), samerun.TensorDumper.Type
names = {"dumper": dumper, "kind": Type.JSON}
calls = timeit.repeat("dumper.add_tensor_data('x', 1, kind)", globals=names, number=10**6)
report("a disabled TensorDumper call", min(calls) * 1000, "ns", at_most=150)


def dumped(folder, tensor, dump_type):
    """Dump a tensor, and return functions that add it one ulp off and that compare."""
    dumper.disable()
    dumper.enable(folder)
    dumper.add_tensor_data("x", tensor, dump_type)
    dumper.dump()
    nudged = np.nextafter(tensor, np.float32(9))

    def add():
        dumper.disable()
        dumper.enable(folder)
        dumper.add_tensor_data("x", nudged, dump_type)

    def compare():
        with contextlib.redirect_stdout(io.StringIO()):
            dumper.compare_to_dumped_data()

    return add, compare, nudged


with scratch() as folder:
    rng = np.random.default_rng(0)
    add, compare, _ = dumped(folder / "json", rng.random((2000, 1000), np.float32), Type.JSON)
    text = folder / "json" / "0" / "tensors.json"
    ours, parse = best(compare, lambda: json.loads(text.read_bytes()), between=add)
    report("JSON dump: million elements a second", 2 / ours, "", at_least=2)
    report("JSON dump: time over json.load alone", ours / parse)

    tensor = rng.random(2**26, np.float32)
    add, compare, nudged = dumped(folder / "binary", tensor, Type.BINARY)
    runs = recorded(folder / "a", tensor), recorded(folder / "b", nudged)
    ours, kernel = best(compare, lambda: samerun.compare(*runs, atol=1e-6), between=add, repeat=8)
    report("256 MB binary dump: time over compare of two runs", ours / kernel)
    dumper.disable()

    weights = safetensors.numpy.load_file(
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    )
    files = folder / "a.safetensors", folder / "b.safetensors"
    safetensors.numpy.save_file(weights, files[0])
    safetensors.numpy.save_file(
        {k: np.nextafter(v, np.float32(99)) for k, v in weights.items()}, files[1]
    )

    def peer():
        torch.testing.assert_close(*map(safetensors.torch.load_file, files))

    ours, theirs = best(lambda: samerun.compare(*files), peer)
    report("distilgpt2 checkpoints: faster than load and assert_close", theirs / ours, at_least=8)
    # tracemalloc cannot see torch's memory, so the peer counts as its two state dicts alone.
    loaded = 2 * sum(array.nbytes for array in weights.values()) / 2**20
    share = heap(lambda: samerun.compare(*files)) / loaded
    report("distilgpt2 checkpoints: heap over loading both", share, at_most=0.25)
