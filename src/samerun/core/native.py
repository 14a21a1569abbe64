"""The compiled kernels of `native.c`, where a compiler was at hand when samerun was installed."""

import importlib
from typing import Any

try:
    kernels: Any = importlib.import_module("samerun.core._native")
except ImportError:
    kernels = None

FORMATS = {"float32": 0, "bfloat16": 1, "float16": 2}
