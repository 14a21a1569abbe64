"""Starting the ranks of a job, on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(TESTS)}


def launch(folder, size, *words):
    """Run `python WORDS` once for each rank, as a launcher other than torchrun would."""
    store = folder / f"store-{os.urandom(4).hex()}"
    shared = {**os.environ, **LOOPBACK, "WORLD_SIZE": str(size), "STORE": store.as_uri()}
    ranks = [
        subprocess.Popen(
            [sys.executable, *map(str, words)], cwd=folder, env={**shared, "RANK": str(rank)}
        )
        for rank in range(size)
    ]
    try:
        return [rank.wait(timeout=500) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def torchrun(size):
    """Return the words that follow `python` to start torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={size}", *addresses]


@contextmanager
def as_rank(rank, size, **variables):
    """Make this process one rank of a job."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": rank, "WORLD_SIZE": size, **variables}.items():
            patch.setenv(name, str(value))
        yield
