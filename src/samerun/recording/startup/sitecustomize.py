"""Runs at the start of every Python that a recorded script starts, whatever its environment.

It waits for a framework or samerun to be imported, and only then records. Until then it needs
nothing but the standard library of Python 3.6.
"""

import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_SETTINGS = json.loads(os.environ.get("SAMERUN_CHILDREN", "{}"))
_NEEDED = ("ml_dtypes", "msgspec", "numpy", "safetensors", "xxhash")
_FRAMEWORKS = {name.partition(".")[0] for name in os.listdir(os.path.join(_PACKAGE, "watchers"))}


def _run(spec: Any) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def what_is_lacking() -> str:
    """Say what this Python needs before it can record; nothing if it can."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is older than Python 3.11, which samerun needs"
    missing = " ".join(name for name in _NEEDED if importlib.util.find_spec(name) is None)
    return missing and f"its Python lacks packages. Run: {sys.executable} -m pip install {missing}"


def _start() -> None:
    try:
        if what_is_lacking():
            raise ImportError(what_is_lacking())
        if "samerun" not in sys.modules:
            _run(PathFinder.find_spec("samerun", [os.path.dirname(_PACKAGE)]))
        importlib.import_module("samerun.recording.launcher").record_child(**_SETTINGS)
    except Exception as error:
        os.makedirs(_SETTINGS["folder"], exist_ok=True)
        with open(os.path.join(_SETTINGS["folder"], f"{os.getpid()}.unrecorded"), "w") as file:
            file.write(str(error))
        if _SETTINGS["stop_after"]:  # nothing else would stop it
            raise SystemExit(f"samerun: {error}") from error


class _Finder:
    """Starts the recording just before the first framework is imported, or just after samerun."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _FRAMEWORKS | {"samerun"} or name == "registry" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        if name != "samerun":
            _start()
            return importlib.util.find_spec(name)  # through the finders that recording has added
        spec: Any = PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _start()

        spec.loader.exec_module = exec_module
        return spec


class _Checkout:
    """Under `explain --rev`, imports the project's modules from the checkout of that revision. An
    editable install or an absolute path would lead back to the working tree."""

    def __init__(self, project: str, checkout: str) -> None:
        self._project, self._checkout = os.path.realpath(project) + os.sep, checkout

    def _moved(self, path: str) -> str:
        real = os.path.realpath(path)
        moved = os.path.join(self._checkout, real[len(self._project) :])
        tracked = os.path.exists(moved) and os.path.realpath(moved) != real
        return moved if real.startswith(self._project) and tracked else path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] == "samerun":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.has_location and self._moved(spec.origin) != spec.origin:
            return importlib.util.spec_from_file_location(name, self._moved(spec.origin))
        return spec


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
if _SETTINGS:
    sys.meta_path.insert(0, _Finder())
if "SAMERUN_CHECKOUT" in os.environ:
    _places = json.loads(os.environ["SAMERUN_CHECKOUT"])
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Checkout(*_places))
_own = PathFinder.find_spec("sitecustomize")
if _own is not None:  # the one that this file stands in front of
    _run(_own)
