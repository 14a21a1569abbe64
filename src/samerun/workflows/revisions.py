"""Running a command at another git revision. Nothing is written into the user's repository."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from samerun.core.errors import MissingError, SamerunError, UsageError
from samerun.core.text import plain
from samerun.recording.processes import Command

VARIABLE = "SAMERUN_CHECKOUT"
"""Names the project and its checkout. `recording/startup/sitecustomize.py` reads it."""
_SUBMODULE = "160000"
_REPOSITORY_VARIABLES = (
    "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY",
)  # fmt: skip
"""A git hook has these set. They would point a checkout's commands at the user's repository."""


def _git(folder: Path, *words: str) -> str:
    environment = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *words]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError as error:
        raise MissingError("--rev needs git, which is not installed or not on PATH") from error
    if done.returncode:
        raise SamerunError(f"git failed: {plain(os.fsdecode(done.stderr).strip(), 400)}")
    return os.fsdecode(done.stdout).removesuffix("\n")


@dataclass(frozen=True)
class Repository:
    """A git working tree."""

    root: Path

    @classmethod
    def here(cls) -> "Repository":
        """Return the one that holds the current folder."""
        try:
            return cls(Path(_git(Path(), "rev-parse", "--show-toplevel")))
        except MissingError:
            raise
        except SamerunError as error:
            raise UsageError(f"--rev must be run inside a git repository; {error}") from error

    def resolve(self, revision: str) -> str:
        """Return the hash of a revision's commit."""
        try:
            words = "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
            return _git(self.root, *words)
        except SamerunError as error:
            raise UsageError(f"{self.root} has no revision {revision!r}") from error

    def subject(self, commit: str) -> str:
        """Return the first line of a commit's message."""
        return _git(self.root, "log", "-1", "--no-show-signature", "--format=%s", commit)

    @property
    def is_edited(self) -> bool:
        """Whether a tracked file differs from HEAD."""
        return bool(_git(self.root, "status", "--porcelain", "--untracked-files=no"))

    def check_ancestor(self, commit: str, revision: str) -> None:
        """Raise unless HEAD descends from the commit, as a bisection needs."""
        if _git(self.root, "rev-list", "-1", commit, "^HEAD"):
            raise UsageError(
                f"--bisect needs a revision that HEAD descends from, and {revision} is none. "
                f"`git merge-base {revision} HEAD` prints the nearest that is"
            )

    def checkout(self, commit: str, folder: Path) -> None:
        """Fill `folder` with a commit, and with links to what git does not track, such as data.

        It is a repository of its own that borrows this one's objects, so a program may ask git.
        """
        shared = self.root / _git(self.root, "rev-parse", "--git-common-dir")
        hashes = _git(self.root, "rev-parse", "--show-object-format")
        folder.mkdir(parents=True, exist_ok=True)
        _git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
        (folder / ".git/objects/info/alternates").write_bytes(
            os.fsencode(shared / "objects") + b"\n"
        )
        if (shared / "shallow").exists():
            shutil.copy(shared / "shallow", folder / ".git")
        _git(
            folder, "-c", f"lfs.storage={shared / 'lfs'}", "checkout", "--quiet", "--detach", commit
        )
        for item in _git(self.root, "ls-tree", "-r", "-z", commit).split("\0"):
            about, _, name = item.partition("\t")
            if about.startswith(_SUBMODULE) and (self.root / name / ".git").exists():
                Repository(self.root / name).checkout(about.split()[2], folder / name)
        for name in filter(
            None, _git(self.root, "ls-files", "-z", "--others", "--directory").split("\0")
        ):
            _share(self.root / name, folder / name)

    def moved(self, command: Command, checkout: Path) -> Command:
        """Return the command as it is to run in a checkout."""

        def inside(word: str) -> str:
            return word.replace(f"{self.root}{os.sep}", f"{checkout}{os.sep}")

        folder = checkout / Path.cwd().resolve().relative_to(self.root.resolve())
        folder.mkdir(parents=True, exist_ok=True)
        program, *arguments = command.words
        # An environment's Python finds its packages by its own path, so it must stay where it is.
        if (
            os.sep in program
            and (checkout / os.path.relpath(program, self.root)).resolve()
            == Path(program).resolve()
        ):
            program = os.path.abspath(program)
        else:
            program = inside(program)
        variables = {name: inside(value) for name, value in command.variables.items()}
        variables |= {VARIABLE: json.dumps([str(self.root), str(checkout)]), "PWD": str(folder)}
        return replace(
            command, words=(program, *map(inside, arguments)), variables=variables, folder=folder,
            shown=command,
        )  # fmt: skip

    def bisect(self, good: str, differs: Callable[[str], bool | None]) -> list[str]:
        """Return the first commit after `good`, up to HEAD, that differs. Where `differs` cannot
        tell for the commits just before it, they follow."""
        bad, cleared, skipped = self.resolve("HEAD"), [f"^{good}"], set[str]()
        while True:
            listed = _git(self.root, "rev-list", "--bisect-all", bad, *cleared).splitlines()
            others = [commit for line in listed if (commit := line.split()[0]) != bad]
            if skipped.issuperset(others):
                return [bad, *others]
            commit = next(other for other in others if other not in skipped)
            if (found := differs(commit)) is None:
                skipped.add(commit)
            elif found:
                bad = commit
            else:
                cleared.append(f"^{commit}")


def _share(source: Path, target: Path) -> None:
    """Code is copied, since Python looks for a script's imports where its link leads."""
    if source.name == "__pycache__" or any(parent.is_file() for parent in target.parents):
        return
    if target.is_dir() and source.is_dir() and not target.is_symlink():
        for name in set(os.listdir(source)) - {".git"}:
            _share(source / name, target / name)
    elif not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".py" and source.is_file():
            shutil.copy(source, target)
        else:
            target.symlink_to(source)
