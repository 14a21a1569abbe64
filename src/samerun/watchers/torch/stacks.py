"""Which lines of source asked for an operation."""

import linecache
import os
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from samerun.core.operation import Line
from samerun.setup.secrets import mask_code
from samerun.source.statements import lines_read_by
from samerun.storage.capture import storable

_OWN = str(Path(__file__).parents[2]) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
_OPTIMIZERS = os.path.join(_TORCH, "optim") + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MODULE_CALL = os.path.join(_OWN, "watchers", "torch", "intercept.py")
_DEEPEST = 12
_WIDEST = 300


def project_folder() -> Path:
    """Return the git repository that the program runs in or, without one, its working folder."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


class Stacks:
    """Turns frames into lines. Frames of samerun, the standard library and torch's functions are
    passed over, as they only do what a line asked for."""

    def __init__(self) -> None:
        self._origins: dict[str, Any] = {}
        self._lines: dict[tuple[CodeType, int, bool], Line] = {}
        self._project = project_folder()

    def read(self, frame: FrameType | None, until: object) -> tuple[Line | None, tuple[Line, ...]]:
        """Return the line that is responsible, and all that are running inside the code `until`.

        The responsible line is in the innermost module that is not one of torch's: its innermost
        line in the project or, if it has none, in a library. Torch's optimizers have no line.
        """
        stack: list[Line] = []
        chosen = library = None
        while frame is not None and frame.f_code is not until:
            file = frame.f_code.co_filename
            if file not in self._origins:
                self._origins[file] = self._origin(file)
            origin = self._origins[file]
            if origin == "call":
                chosen = chosen or library
            elif origin == "optimizer" and not stack:
                return None, ()
            elif origin in ("project", "library", "torch"):
                stack.append(line := self._line(frame, origin, near=chosen is None))
                chosen = chosen or (line if origin == "project" else None)
                library = library or (line if origin == "library" else None)
            if chosen and len(stack) >= _DEEPEST:
                break
            frame = frame.f_back
        return chosen or library or next(iter(stack), None), tuple(stack)

    def _origin(self, file: str) -> str | None:
        if file == _MODULE_CALL:
            return "call"
        if file.startswith(_OPTIMIZERS):
            return "optimizer"
        if file.startswith(_TORCH):
            plumbing = os.path.basename(file) in ("module.py", "container.py")
            return "torch" if file.startswith(_LAYERS) and not plumbing else None
        if file.startswith((_OWN, "<frozen", "<eval_with_key")):
            return None
        if {"site-packages", "dist-packages"} & set(Path(file).parts):
            return "library"
        return None if file.startswith(_STANDARD) else "project"

    def _line(self, frame: FrameType, origin: Any, near: bool) -> Line:
        """Parsing a file is slow, so a library's far frames go without what they read."""
        parsed = origin == "project" or (origin == "library" and near)
        code, number, _ = key = frame.f_code, frame.f_lineno or 0, parsed
        if key not in self._lines:
            source = linecache.getlines(code.co_filename, frame.f_globals)
            file = storable(self._shown(code.co_filename))

            def text(at: int) -> str:
                return storable(mask_code("".join(source[at - 1 : at]).strip())[:_WIDEST])

            readers = lines_read_by("".join(source), number) if parsed else {}

            def reads(reader: int) -> tuple[Line, ...]:
                own = (at for at in readers if readers[at] == reader)
                return tuple(Line(file, at, "", text(at), origin, reads(at)) for at in own)

            function = storable(code.co_qualname)
            self._lines[key] = Line(file, number, function, text(number), origin, reads(number))
        return self._lines[key]

    def _shown(self, file: str) -> str:
        if file.startswith("<"):
            return file
        paths = Path(os.path.abspath(file)), Path(file).resolve()
        inside = (p.relative_to(self._project) for p in paths if p.is_relative_to(self._project))
        return next(inside, paths[0]).as_posix()
