"""Acting once the program has imported a library, without importing it first."""

import importlib.abc
import sys
import types
from collections.abc import Callable
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    """Stands first in `sys.meta_path` for as long as some action waits for an import."""

    def __init__(self) -> None:
        self.waiting: list[tuple[str, Callable[[], object]]] = []

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        if all(name != fullname for name, _ in self.waiting):
            return None
        others = (other for other in sys.meta_path if other is not self)
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in others)), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                del loader.exec_module
                execute(module)
                for item in [item for item in self.waiting if item[0] == fullname]:
                    self.cancel(item)
                    item[1]()

            loader.exec_module = exec_module
        return spec

    def cancel(self, item: tuple[str, Callable[[], object]]) -> None:
        self.waiting = [other for other in self.waiting if other is not item]
        if not self.waiting and self in sys.meta_path:
            sys.meta_path.remove(self)


_finder = _Finder()


def after_import(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once the program has imported `name`. Importing it first would take away the
    program's chance to set environment variables. Returns a function that cancels this."""
    item = name, action
    if name in sys.modules:
        action()
    else:
        _finder.waiting.append(item)
        sys.meta_path[:] = [_finder, *(other for other in sys.meta_path if other is not _finder)]
    return lambda: _finder.cancel(item)
