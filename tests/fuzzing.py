"""Running scripts/fuzz_readers.py. `SAMERUN_FUZZ=10000` asks for that many inputs."""

import os
import subprocess
import sys
from pathlib import Path


def fuzz(reader, samples):
    """Feed a reader damaged copies of the files in `samples`, in the folder above them."""
    count = int(os.environ.get("SAMERUN_FUZZ", "150"))
    script = Path(__file__).parent / "scripts" / "fuzz_readers.py"
    words = [sys.executable, script, reader, samples, str(count)]
    done = subprocess.run(words, cwd=samples.parent, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-5000:]
    refused, opened, slowest = done.stdout.split()
    print(f"{reader}: {refused} refused, {opened} opened, the slowest in {slowest} s")
    assert min(int(refused), int(opened)) > count / 20
