"""How time and memory grow with a run. Each figure is a whole process's, and memory is its peak
resident size, mapped files included."""

import os
import subprocess
import sys
import time

from harness import report, scratch

RECORD = """
import sys, numpy as np, samerun
path, factor, steps, entries, elements, names = sys.argv[1], *map(int, sys.argv[2:])
base = np.random.default_rng(0).random(elements, np.float32) * factor
with samerun.record(path, level="full"):
    for step in range(steps):
        for n in range(entries):
            samerun.log(f"layer{n % names}.output", base + np.float32(step * entries + n))
        samerun.step()
"""


def run(*words):
    """Return a process's seconds and peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode < 2
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure(*size):
    """Record two runs in which every entry differs, and compare them. Each is the better of two."""
    with scratch() as folder:
        recording = min(run("-c", RECORD, folder / str(n), n, *size) for n in (1, 3))
        diff = min(run("-m", "samerun", "diff", folder / "1", folder / "3") for _ in range(2))
        return recording, diff


def growth(what, small, large):
    (record, diff), (long_record, long_diff) = measure(*small), measure(*large)
    report(f"{what}: recording time", long_record[0] / record[0], at_most=12)
    report(f"  recording memory, from {record[1]:.0f} MB", long_record[1] / record[1], at_most=1.25)
    report(f"  diff time, from {diff[0]:.1f} s", long_diff[0] / diff[0], at_most=12)
    report("  diff memory", long_diff[1], "MB", at_most=1000)


growth("1,000 to 10,000 steps of 100 entries", (1000, 100, 16, 100), (10_000, 100, 16, 100))
growth("100,000 to 1,000,000 names in one step", (1, 10**5, 16, 10**6), (1, 10**6, 16, 10**6))
for count in (64, 4096):
    record, diff = measure(1, count, 2**30 // count, count)
    report(f"One step of 4 GB in {count} tensors: recording memory", record[1], "MB", at_most=1000)
    report("  diff memory", diff[1], "MB", at_most=1000)
