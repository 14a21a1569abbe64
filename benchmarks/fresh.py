"""`samerun diff` in a fresh process, against the scripts that it replaces.

Each figure is the median wall time of a whole process. "Beyond start-up" takes off the time of the
same program, run just before, on two float32 tensors of 1 KB. So what a dtype alone loads counts.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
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


def against(baselines, programs, repeat):
    """Return the median seconds of each baseline, of each program, and of each difference. That is
    small beside the machine's drift, so all of them take turns."""
    turns = [one for pair in zip(baselines, programs, strict=True) for one in pair]
    rounds = np.array([best(*turns, repeat=1) for _ in range(repeat)])
    base, own = rounds[:, 0::2], rounds[:, 1::2]
    return [np.median(times, axis=0) for times in (base, own, own - base)]


def timed(name, tensors):
    """Report whole processes, and return the four programs' times beyond start-up."""
    large = programs(folder / "large", tensors)
    os.sync()
    _, whole, beyond = against(small[:3], large[:3], 41)
    _, (peer,), (peer_beyond,) = against(small[3:], large[3:], 5)
    report(f"{name}: samerun diff of two runs, whole process", whole[0], "s")
    report("  of two files", whole[1], "s")
    report("  load both files and assert_close, whole process", peer, "s")
    return *beyond, peer_beyond


torch.manual_seed(0)
gc.freeze()  # `best` collects before each run
with scratch() as folder:
    small = programs(folder / "small", [torch.randn(256)])
    bare, starts, _ = against([process(sys.executable, "-c", "import numpy")] * 2, small[:2], 41)
    for what, numpy, start in zip(("runs", "files"), bare, starts, strict=True):
        report(f"Start-up, as a diff of two tiny {what}", start, "s")
        report("  over import numpy", start / numpy, at_most=1.5)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        tensor = torch.randn(2**28 // dtype.itemsize // 4096, 4096).to(dtype)
        *ours, read, _ = timed(f"256 MB {str(dtype).removeprefix('torch.')}", [tensor])
        for what, beyond in zip(("runs", "files"), ours, strict=True):
            report(f"  {what}, beyond start-up: over one read", beyond / read, at_most=2)
    *ours, _, peer = timed("5,000 tensors of 4 KB", list(torch.randn(5000, 1024)))
    for what, beyond in zip(("runs", "files"), ours, strict=True):
        report(f"  {what}, beyond start-up: faster than assert_close", peer / beyond, at_least=5)
