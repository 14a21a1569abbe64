"""Comparing two 2 GB torch files whose tensors lie in classes that the reader does not have."""

import sys
import types

import numpy as np
import torch
from harness import heap, report, scratch

import samerun

sys.modules["their_project"] = theirs = types.ModuleType("their_project")
theirs.State = type("State", (), {"__module__": theirs.__name__})

with scratch() as folder:
    for name, value in (("a.pt", 1.0), ("b.pt", 1.5)):
        state = theirs.State()
        state.weights = [torch.full((2**14, 2**13), value), torch.full((2**13, 2**14), value).T]
        state.moments = {n: torch.full((2**12, 2**12), value).T for n in range(12)}
        state.buffer = np.full(2**26, value, np.float32)  # this one lies inside the pickle
        torch.save(state, folder / name)
    del state, sys.modules["their_project"]

    found = []
    peak = heap(lambda: found.extend(samerun.compare(folder / "a.pt", folder / "b.pt").findings))
    assert len(found) == 15
    size = (folder / "a.pt").stat().st_size / 2**30
    report(f"two {size:.1f} GB torch files of unknown classes: heap", peak, "MB", at_most=300)
