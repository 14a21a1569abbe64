"""A script that records for itself while `samerun record` is recording it."""

import os
import shutil
import time
from pathlib import Path

from samerun.recording.children import process_name
from samerun.storage import layout


def adopt(home: Path, children: Path) -> None:
    """Make a rank's finished folder a child of the outer run too. Its files never change, so
    links serve where the file system has them."""
    child = children / f"{process_name(os.getpid())}-{time.monotonic_ns():020d}"
    left_out = shutil.ignore_patterns(layout.START, layout.CHILDREN)
    shutil.copytree(home, child / "rank-0", ignore=left_out, copy_function=_link)
    layout.write_manifest(child, "run")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
