"""Seeding a program's generators from outside, for the experiments of `samerun check`.

A seed that the program sets itself comes later, and so still wins.
"""

import itertools
import os
import random
import sys
from functools import partial
from typing import Any

from samerun.recording.imports import after_import

VARIABLE = "SAMERUN_SEEDS"
GENERATORS = ("torch", "numpy", "random")


def seed_as_asked() -> None:
    """Seed each generator that the variable names, as in `torch=0,numpy=1`, once it is loaded."""
    for item in filter(None, os.environ.get(VARIABLE, "").split(",")):
        name, _, seed = item.partition("=")
        if name == "random":
            random.seed(int(seed))
        elif name == "torch":
            after_import("torch", partial(_seed_torch, int(seed)))
        else:
            after_import("numpy.random", partial(_seed_numpy, int(seed)))


def _seed_torch(seed: int) -> None:
    sys.modules["torch"].manual_seed(seed)


def _seed_numpy(seed: int) -> None:
    module: Any = sys.modules["numpy.random"]
    plain, numbers = module.default_rng, itertools.count()
    module.seed(seed)
    module.default_rng = lambda seed_=None, **named: plain(
        given if (given := named.get("seed", seed_)) is not None else [seed, next(numbers)]
    )
