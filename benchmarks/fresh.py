"""`samerun diff` in a fresh process, against the scripts that it replaces.

Each figure is the best wall time of several runs of a whole process. "Beyond start-up" takes off
the time of the same program on two float32 tensors of 1 KB, so what a dtype alone loads counts.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
from harness import best, one_ulp_off, recorded, report, scratch
from safetensors.torch import save_file

ASSERT_CLOSE = """
import sys, torch
from safetensors.torch import load_file
torch.testing.assert_close(load_file(sys.argv[2]), load_file(sys.argv[1]))
"""
ONE_READ = """
import sys, numpy as np
for path in sys.argv[1:]:
    np.memmap(path, np.int64, "r").max()
"""
DIFF = [Path(sys.executable).with_name("samerun"), "diff"]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles an installed package's modules


def process(*words):
    return lambda: subprocess.run(words, stdout=subprocess.DEVNULL, check=True)


def programs(folder, tensors):
    """Return the four programs that read these tensors and their neighbours one ulp away."""
    folder.mkdir(exist_ok=True)
    sides = tensors, [one_ulp_off(tensor) for tensor in tensors]
    runs = [recorded(folder / name, side) for name, side in zip("ab", sides, strict=True)]
    files = [folder / "a.safetensors", folder / "b.safetensors"]
    for file, side in zip(files, sides, strict=True):
        save_file({f"x.{number}": tensor.clone() for number, tensor in enumerate(side)}, file)
    python = [process(sys.executable, "-c", code, *files) for code in (ONE_READ, ASSERT_CLOSE)]
    return process(*DIFF, *runs), process(*DIFF, *files), *python


def timed(name, tensors):
    """Report whole processes, and return the four programs' times beyond start-up."""
    large = programs(folder / "large", tensors)
    times = best(*large[:3], *small[:3], repeat=12)
    peer, peer_start = best(large[3], small[3], repeat=3)
    report(f"{name}: samerun diff of two runs, whole process", times[0], "s")
    report("  of two files", times[1], "s")
    report("  load both files and assert_close, whole process", peer, "s")
    return *(times[n] - times[n + 3] for n in range(3)), peer - peer_start


torch.manual_seed(0)
with scratch() as folder:
    small = programs(folder / "small", [torch.randn(256)])
    numpy, *ours = best(process(sys.executable, "-c", "import numpy"), *small[:2], repeat=25)
    report("import numpy", numpy, "s")
    for what, start in zip(("runs", "files"), ours, strict=True):
        report(f"Start-up, as a diff of two tiny {what}: over that", start / numpy, at_most=1.5)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        tensor = torch.randn(2**28 // dtype.itemsize // 4096, 4096).to(dtype)
        *ours, read, _ = timed(f"256 MB {str(dtype).removeprefix('torch.')}", [tensor])
        for what, beyond in zip(("runs", "files"), ours, strict=True):
            report(f"  {what}, beyond start-up: over one read", beyond / read, at_most=2)
    *ours, _, peer = timed("5,000 tensors of 4 KB", list(torch.randn(5000, 1024)))
    for what, beyond in zip(("runs", "files"), ours, strict=True):
        report(f"  {what}, beyond start-up: faster than assert_close", peer / beyond, at_least=5)
