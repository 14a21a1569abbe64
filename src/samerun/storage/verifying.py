"""Checking a run's stored tensors against their hashes, which a diff otherwise takes on trust."""

from samerun.core.hashing import verified
from samerun.core.run import Run


def verify_run(run: Run) -> int:
    """Raise `FormatError` at the first damaged tensor. Return how many were checked."""
    checked: set[object] = set()
    for rank, steps in run.steps.items():
        for step in steps:
            for entry in (e for part in run.read_stretches(rank, step) for e in part.entries):
                key = rank, entry.file, entry.digest and entry.digest.hash
                if entry.file and entry.digest and key not in checked:
                    checked.add(key)
                    what = f"{entry.name} at step {step} in {run.path} ({entry.file})"
                    verified(entry.source.view(entry), entry.digest.hash, what)
    return len(checked)
