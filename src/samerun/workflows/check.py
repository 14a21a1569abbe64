"""Running a script twice, to see whether it is deterministic."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from samerun.core.errors import SamerunError
from samerun.storage.new_run import check_vacant


def record_twice(arguments: Sequence[str], folder: Path) -> list[Path]:
    """Run `samerun record` twice with `arguments`, into `folder/first` and `folder/second`."""
    runs = [folder / "first", folder / "second"]
    for run in runs:
        check_vacant(run, overwrite=False)
    for run in runs:
        command = [sys.executable, "-m", "samerun", "record", "-o", str(run), "--alone", *arguments]
        # The script's own output goes to stderr, so that stdout holds the answer alone.
        if status := subprocess.call(command, stdin=subprocess.DEVNULL, stdout=2):
            raise SamerunError(f"the {run.name} run of the script failed with exit status {status}")
    return runs
