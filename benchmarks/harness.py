"""Timing things against a peer in the same run, and printing each ratio beside its target."""

import gc
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import samerun


def best(*actions, repeat=5, between=lambda: None):
    """Return each action's best time. They take turns, so that drift hits all alike."""
    times = [[] for _ in actions]
    for _ in range(repeat):
        for action, taken in zip(actions, times, strict=True):
            between()
            gc.collect()
            start = time.perf_counter()
            action()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


def heap(action):
    """Return the peak of Python's and NumPy's heap during an action, in MB."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def report(what, figure, unit="x", *, at_most=None, at_least=None):
    verdict = ""
    if at_most is not None:
        verdict = f"target <= {at_most:g}  {'met' if figure <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target >= {at_least:g}  {'met' if figure >= at_least else 'MISSED'}"
    print(f"{what:<66}{figure:>9.3g} {unit:<5} {verdict}", flush=True)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def recorded(path, value, **options):
    with samerun.record(path, overwrite=True, **{"level": "full", **options}):
        samerun.log("x", value)
    return path


def one_ulp_off(tensor):
    import torch

    words = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    return torch.where(tensor.isfinite() & (tensor != 0), (words + 1).view(tensor.dtype), tensor)
