"""Running a script under a recording, as `python` would run it."""

import atexit
import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.adapters.ranks import current_job
from samerun.core.errors import MissingError
from samerun.recording import active
from samerun.recording.children import environment_for_children
from samerun.recording.options import Options
from samerun.recording.recording import Recording, record, start_child
from samerun.recording.seeding import seed_as_asked
from samerun.setup.secrets import mask_argv
from samerun.storage.capture import storable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Program:
    """A script or, with `is_module`, a module, and its arguments."""

    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False

    def check(self) -> None:
        """Raise if the program is not there, without running any of it."""
        if not self.is_module:
            if self.target == "torchrun" and not os.path.exists(self.target):
                raise MissingError(
                    "put the launcher first: torchrun [OPTIONS] -m samerun record -o DIR SCRIPT"
                )
            if not os.path.exists(self.target):
                raise MissingError(f"the script {self.target} does not exist")
            archive = pkgutil.get_importer(os.path.abspath(self.target))
            if archive is not None and not archive.find_spec("__main__", None):
                raise MissingError(f"{self.target} is not a script, and has no __main__.py")
            return
        top = self.target.partition(".")[0]
        spec = top and (
            importlib.machinery.PathFinder.find_spec(top, [os.getcwd(), *sys.path])
            or importlib.util.find_spec(top)
        )
        for name in self.target.split(".")[1:]:
            places = spec and spec.submodule_search_locations
            spec = importlib.machinery.PathFinder.find_spec(name, list(places)) if places else None
        if not spec:
            raise MissingError(f"there is no module named {self.target}")
        places = spec.submodule_search_locations
        if places and not importlib.machinery.PathFinder.find_spec("__main__", list(places)):
            raise MissingError(f"the package {self.target} has no __main__.py")

    def run(self) -> None:
        """Become the program: its `__main__`, `sys.argv` and `sys.path[0]` stay in place."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv[:] = [self.target, *self.arguments]
        path = os.path.abspath(self.target)
        archive = not self.is_module and pkgutil.get_importer(path) is not None
        folder = path if archive else os.path.dirname(os.path.realpath(path))
        sys.path[: not sys.flags.safe_path] = [os.getcwd() if self.is_module else folder]
        if self.is_module or archive:
            # What `python -m` itself calls. The public functions undo their changes on return,
            # which would break pickling in threads and exit handlers.
            runpy._run_module_as_main("__main__" if archive else self.target, not archive)  # type: ignore[attr-defined]
            return
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def launch(program: Program, recording: Recording) -> None:
    """Run `program` in this process, which is to exit afterwards. Its exceptions pass through."""
    words = [*["-m"] * program.is_module, program.target, *program.arguments]
    recording.sink.command = [storable(word) for word in mask_argv(words)]
    failure: list[BaseException | None] = [None]
    # Registered first, so it runs after the program's threads and exit handlers.
    atexit.register(lambda: recording.__exit__(None, failure[0], None))
    recording.watch_whole_program()
    seed_as_asked()
    os.environ.update(environment_for_children(recording.children, recording.options, os.environ))
    try:
        try:
            program.run()
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
        if recording.is_checked:  # an exit handler could not set the exit status
            recording.__exit__(None, None, None)
    except BaseException as error:
        failure[0] = error
        sys.excepthook = _without_own_frames(sys.excepthook)
        raise


def record_child(folder: str, replay: str | None = None, **options: Any) -> None:
    """Record a Python that a recorded script has started, unless it records for itself."""
    if active.current is None:
        seed_as_asked()
        script = None
        if replay is not None:
            from samerun.recording.replay import Replay

            script = Replay(Path(replay), Path(folder), current_job())
        child = start_child(Path(folder), Options.from_arguments(**options), script)
        child.sink.automatic = True
        child.watch_whole_program()


def record_call(function: Callable[[], Any], path: str) -> Any:
    """Record a component's function as a script would be, with its result as `output`."""
    with record(path, per_rank=False) as recording:
        recording.leave_out_of_setup("git", "argv")
        recording.watch_whole_program()
        result = function()
        if result is not None:
            recording.log("output", result)
    return result


def _without_own_frames(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Make a traceback start at the program, and show none of the wrappers around its modules."""

    def show(kind: type, error: BaseException, traceback: types.TracebackType | None) -> Any:
        kept: list[types.TracebackType] = []
        while traceback is not None:
            code = traceback.tb_frame.f_code
            if code in (Program.run.__code__, launch.__code__):
                kept.clear()
            elif not code.co_filename.startswith(_PACKAGE):
                kept.append(traceback)
            traceback = traceback.tb_next
        for item in reversed(kept):
            traceback = types.TracebackType(traceback, item.tb_frame, item.tb_lasti, item.tb_lineno)
        return hook(kind, error.with_traceback(traceback), traceback)

    return show
