"""How fast `compare` is, against `torch.testing.assert_close` and against one read of the data.

`--numpy` measures without the compiled kernel.
"""

import math
import sys

import torch
from harness import best, heap, one_ulp_off, recorded, report, scratch

import samerun

if "--numpy" in sys.argv:
    sys.modules["samerun.core._native"] = None
torch.manual_seed(0)


def large(folder, dtype, fill=None):
    """Return the times of compare, assert_close and one read, and compare's heap."""
    reference = torch.randn(2**28 // dtype.itemsize).to(dtype)
    if fill is not None:  # half in whole blocks, and a causal mask over the rest
        reference[: reference.numel() // 2] = fill
        reference.view(-1, 512, 512).masked_fill_(torch.ones(512, 512).triu(1).bool(), fill)
    candidate = one_ulp_off(reference)
    runs = recorded(folder / "a", reference), recorded(folder / "b", candidate)
    words = [tensor.view(torch.int64).numpy() for tensor in (reference, candidate)]

    def ours():
        assert samerun.compare(*runs).verdict == "close"

    times = best(ours, lambda: [array.max() for array in words], repeat=8)
    if fill is None:
        times += best(lambda: torch.testing.assert_close(candidate, reference), repeat=2)
    return times, heap(ours)


with scratch() as folder:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        name = f"256 MB {str(dtype).removeprefix('torch.')}"
        (ours, read, peer), megabytes = large(folder, dtype)
        report(f"{name}: faster than assert_close", peer / ours, at_least=15)
        report(f"{name}: time over one read of both", ours / read, at_most=2)
        report(f"{name}: heap", megabytes, "MB", at_most=64)
        for fill in (0.0, -math.inf):
            report(
                f"{name}: with {fill} blocks", large(folder, dtype, fill)[0][0] / ours, at_most=2
            )

    references = list(torch.randn(5000, 1024))
    candidates = [one_ulp_off(tensor) for tensor in references]
    runs = recorded(folder / "a", references), recorded(folder / "b", candidates)
    ours, peer = best(
        lambda: samerun.compare(*runs),
        lambda: list(map(torch.testing.assert_close, candidates, references)),
    )
    report("5,000 tensors of 4 KB: faster than assert_close", peer / ours, at_least=5)
