"""Whether a module's own code makes a discrete choice, such as routing a token to an expert."""

import types
from functools import lru_cache
from typing import Any

from torch import nn

_OPERATIONS = frozenset(
    {"topk", "argmax", "argmin", "argsort", "sort", "kthvalue", "multinomial", "round", "sign",
     "bucketize", "searchsorted"}
)  # fmt: skip


def selects(module: nn.Module) -> bool:
    """Whether its `forward`, or a method or function that this names, calls such an operation."""
    cls: Any = type(module)
    return _reaches(cls)


@lru_cache(maxsize=4096)
def _reaches(cls: type) -> bool:
    pending, seen = [vars(base).get("forward") for base in cls.__mro__], set[object]()
    while pending and len(seen) < 50:
        function = pending.pop()
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        names, codes = set[str](), [function.__code__]
        for code in codes:
            names.update(code.co_names)
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        if names & _OPERATIONS:
            return True
        pending.append(vars(function).get("__wrapped__"))
        for name in sorted(names):
            pending.append(function.__globals__.get(name))
            pending += [vars(base).get(name) for base in cls.__mro__ if base is not nn.Module]
    return False
