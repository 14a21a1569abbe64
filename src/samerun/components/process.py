"""Running a task's process, in a cached environment if it needs one.

Ray sends this file to its workers, so it imports only the standard library.
"""

import contextlib
import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

running: set[int] = set()
"""The process groups of the tasks in flight."""


def cache_folder() -> Path:
    """Return where environments and results are kept."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SAMERUN_CACHE") or Path(base, "samerun"))


def environment(packages: list[str], cache: Path) -> str:
    """Return the Python of a virtual environment with these packages, making it only once."""
    key = hashlib.sha256(repr((sys.version, sys.base_prefix, packages)).encode()).hexdigest()[:20]
    home = cache / "environments" / key
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        alone = _locked(lock.fileno())
        if not (home / "ready").exists():
            # Without a lock each process builds its own, and the first to finish offers it to all.
            own = home if alone else Path(tempfile.mkdtemp(prefix=f"{key}-", dir=home.parent))
            if alone and home.is_symlink():
                home.unlink()
            shutil.rmtree(own, ignore_errors=True)
            _build_environment(own, packages)
            with contextlib.suppress(FileExistsError):
                home.symlink_to(own.name)
            home = own
    return str(home.resolve() / "bin" / "python")


def _locked(descriptor: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:  # a cluster's home folders often have no flock
        return False
    return True


def _build_environment(home: Path, packages: list[str]) -> None:
    install = [str(home / "bin" / "python"), "-m", "pip", "install", "--quiet", "--", *packages]
    for command in [[sys.executable, "-m", "venv", str(home)], install][: 1 + bool(packages)]:
        subprocess.run(
            command,
            check=True,
            capture_output=True,
            text=True,
            env=_isolated({}),
            stdin=subprocess.DEVNULL,
        )
    (home / "ready").write_text("\n".join(packages))


def _isolated(extra: dict[str, str]) -> dict[str, str]:
    return {**{k: v for k, v in os.environ.items() if k != "PYTHONPATH"}, **extra}


def execute(folder: Path, job: dict[str, Any]) -> str | None:
    """Run the task laid out in `folder`. Return what went wrong, or None.

    `job` has `python` or `packages` (neither for this Python), `cache`, `timeout`, `retries`,
    `env`, `stdout`, and `command` where the task is not a samerun program.
    """
    if os.name == "nt":
        return "cannot run here: runners need Linux or macOS"
    try:
        python = job.get("python") or (
            sys.executable
            if job["packages"] is None
            else environment(job["packages"], Path(job["cache"] or cache_folder()))
        )
    except subprocess.CalledProcessError as error:
        return f"could not install {' '.join(job['packages'])}:\n{error.stderr.strip()}"
    env = {**os.environ, **job["env"]} if python == sys.executable else _isolated(job["env"])
    env["PATH"] = os.path.dirname(python) + os.pathsep + env.get("PATH", "")
    for _ in range(job["retries"] + 1):
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()
        status = _wait(folder, python, env, job)
        if status is None:
            return f"timed out after {job['timeout']} s"
        if (folder / "out" / "error").exists():
            return "failed:\n" + (folder / "out" / "error").read_text(encoding="utf-8").rstrip()
        if status == 0 and (job["command"] or (folder / "out" / "result").exists()):
            return None
    return (
        f"was killed by {signal.Signals(-status).name}"
        if status and status < 0
        else f"exited with status {status} and no result"
    )


def _wait(folder: Path, python: str, env: dict[str, str], job: dict[str, Any]) -> int | None:
    # The task ends itself when this pipe closes, so it cannot outlive a killed parent.
    lifeline, held = os.pipe()
    command = job["command"] or [
        python,
        str(folder / "program.py"),
        "----task",
        str(folder),
        str(lifeline),
    ]
    try:
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=job["stdout"],
            pass_fds=[lifeline],
            start_new_session=True,
        ) as process:
            running.add(process.pid)
            try:
                return process.wait(job["timeout"])
            except subprocess.TimeoutExpired:
                return None
            finally:
                kill(process.pid)
    finally:
        os.close(lifeline)
        os.close(held)


def kill(group: int) -> None:
    """End a task and whatever it started."""
    running.discard(group)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def cancel() -> None:
    """End every task in flight."""
    for group in list(running):
        kill(group)


def archive(folder: Path) -> bytes:
    """Return a folder's contents, following links."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", dereference=True) as tar:
        tar.add(
            folder, ".", filter=lambda info: None if info.name.endswith("__pycache__") else info
        )
    return stream.getvalue()


def extract(content: bytes, folder: Path) -> None:
    """Undo `archive`."""
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        tar.extractall(folder, filter="data")


def execute_archived(content: bytes, job: dict[str, Any]) -> tuple[str | None, bytes]:
    """Do what `execute` does, on a machine that shares no disk with the caller."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        folder = Path(scratch)
        extract(content, folder)
        problem = execute(folder, job)
        (folder / "out").mkdir(exist_ok=True)
        return problem, archive(folder / "out")
