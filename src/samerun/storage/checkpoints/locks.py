"""Taking turns at a folder of checkpoints, also where the file system has no `flock`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

LEASE_SECONDS = 30.0
"""Without `flock`, a saver on another host counts as dead once it has been silent this long."""
_LOCK, _LEASE = ".lock", ".lease"
# Lustre without `-o flock`, NFS without its lock daemon, and FUSE.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


@contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Keep other processes from saving meanwhile. A kill releases the lock."""
    if not writing and not (folder / _LOCK).exists():
        yield
        return
    with (folder / _LOCK).open("a" if writing else "r") as file:
        if not _flock(file.fileno(), writing):
            with _leased(folder, writing):
                yield
            return
        try:
            yield
        finally:  # a loader's forked workers would hold it for as long as they live
            fcntl.flock(file, fcntl.LOCK_UN)


def _flock(descriptor: int, writing: bool) -> bool:
    if fcntl is None:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


@contextmanager
def _leased(folder: Path, writing: bool) -> Iterator[None]:
    """A lease cannot be shared, so a reader only waits for the save that is under way."""
    from filelock import SoftFileLease

    lease = SoftFileLease(folder / _LEASE, lease_duration=LEASE_SECONDS)
    if writing:
        with lease:
            yield
        return
    if (folder / _LEASE).exists():
        with suppress(OSError), lease:  # the folder may be read-only
            pass
    yield
