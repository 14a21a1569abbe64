"""Finding the adapters and watchers of the libraries that the user has imported."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any


@cache
def libraries(package: str) -> dict[str, bool]:
    """Return the names of a package's files and folders, and whether each is a folder."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return {module.name: module.ispkg for module in found}


def plugin(package: str, library: str, inner: str, attribute: str) -> Any:
    """Return `attribute` of `package/library.py` or `package/library/inner.py`, or None."""
    name = f"{package}.{library}" + f".{inner}" * libraries(package)[library]
    return getattr(importlib.import_module(name), attribute, None)


def loaded_plugins(package: str, inner: str, attribute: str) -> Iterator[Any]:
    """Yield the plugin of each library that has been imported."""
    loaded = [library for library in libraries(package) if library in sys.modules]
    return filter(None, (plugin(package, library, inner, attribute) for library in loaded))
