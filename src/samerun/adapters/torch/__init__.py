"""Reading and writing PyTorch's objects. Import it only once the user has imported torch."""

import re

import torch

from samerun.core.errors import SamerunError

OLDEST = (2, 9)
"""Earlier releases lack some of the names in `compat.py`."""


def check_version(version: str) -> None:
    """Raise for a torch that is too old, before a missing name gives a traceback."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise SamerunError(
            f"samerun needs torch {oldest} or later, and this is {version}. Upgrade torch. "
            "Its saved files can be compared without it."
        )


check_version(str(torch.__version__))
