"""Acting once the program has imported a library, without importing it first."""

import importlib.abc
import sys
import types
from collections.abc import Callable
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` once the program has imported `name`. Importing it first would take away the
    program's chance to set environment variables. Returns a function that cancels this."""

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
            if fullname != name:
                return None
            others = (other for other in sys.meta_path if other is not self)
            spec = next(filter(None, (f.find_spec(fullname, path, target) for f in others)), None)
            loader: Any = spec and spec.loader
            if loader is not None:
                execute = loader.exec_module

                def exec_module(module: types.ModuleType) -> None:
                    del loader.exec_module
                    execute(module)
                    cancel()
                    action()

                loader.exec_module = exec_module
            return spec

    def cancel() -> None:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]

    finder = Finder()
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    return cancel
