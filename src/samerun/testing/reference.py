"""One test's recording, and its stored reference."""

from __future__ import annotations

import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import xxhash

from samerun.comparison.compare import compare
from samerun.core.errors import SamerunError
from samerun.recording.recording import record, watch_on_import
from samerun.storage.documents import swap_folder
from samerun.storage.new_run import check_vacant
from samerun.storage.opening import load

FOLDER = "__samerun__"
_OF_COMPARE = ("exact", "rtol", "atol", "ignore", "noise", "rename", "align")
_HINT = "run pytest with --samerun-update"


def reference_path(test_file: Path, name: str) -> Path:
    """Return a test's own folder, whose name is safe and distinct on any file system."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:80].strip("-")
    if safe != name:
        safe += f"-{xxhash.xxh3_64_hexdigest(name.encode(errors='backslashreplace'))[:10]}"
    return test_file.parent / FOLDER / test_file.stem / safe


class ReferenceCheck(ExitStack):
    """Records from entry until `finish`."""

    def __init__(self, test_file: Path, name: str, update: bool, options: dict[str, Any]) -> None:
        super().__init__()
        self._reference, self._update = reference_path(test_file, name), update
        self._tolerance = {k: options.pop(k) for k in _OF_COMPARE if k in options}
        self._noise = self._reference.with_name(f"{self._reference.name}.noise")
        self._dithered = bool(options.get("dither"))
        if self._noise.exists() and not self._tolerance.keys() & {"exact", "rtol", "atol"}:
            self._tolerance.setdefault("noise", self._noise)
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="samerun-"))
        self.recording = self.enter_context(record(scratch, per_rank=False, **options))
        # References are committed, and these would change with every checkout.
        self.recording.leave_out_of_setup("git", "argv", "variables")
        self.enter_context(watch_on_import(self.recording))

    def finish(self) -> str | None:
        """End the recording and compare or store it. Return what is wrong, if anything."""
        self.recording.__exit__(None, None, None)
        try:
            if self._dithered:
                return self._store_noise()
            return self._store() if self._update else self._compare()
        except (SamerunError, OSError) as error:
            return str(error)

    def _compare(self) -> str | None:
        if not self._reference.exists():
            return f"there is no reference at {self._reference}. To store one, {_HINT}."
        comparison = compare(self._reference, self.recording.path, **self._tolerance)
        return (
            f"{comparison}\nIf this change is meant, {_HINT}." if comparison.exit_status else None
        )

    def _store(self) -> str | None:
        run = load(self.recording.path)
        rule = {k: v for k, v in self._tolerance.items() if k not in ("noise", "rename", "align")}
        itself = compare(run, run, **rule)
        if itself.exit_status:
            return f"this run could never match, so it was not stored.\n{itself}"
        self._copy_to(self._reference)
        return None

    def _store_noise(self) -> str | None:
        if not self._reference.exists():
            return f"a noise run needs a reference. Without dither, {_HINT}."
        ignore = self._tolerance.get("ignore", ())
        compare(self._reference, self._reference, noise=self.recording.path, ignore=ignore)
        self._copy_to(self._noise)
        return None

    def _copy_to(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        check_vacant(target, overwrite=True)
        new, aside = (target.with_name(f".{target.name}.{s}") for s in ("new", "old"))
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        for child in self.recording.path.iterdir():
            (shutil.copytree if child.is_dir() else shutil.copy)(child, new / child.name)
        swap_folder(new, target, aside)
