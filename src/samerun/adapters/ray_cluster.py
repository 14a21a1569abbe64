"""Connecting to a Ray cluster, or starting a local one that talks to no other host."""

import atexit
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from samerun.core.errors import UsageError, require

_lock = threading.Lock()
own_cluster: dict[str, str] = {}
"""Where samerun started Ray itself: the variables that tasks must get back."""


def connect(address: str | None) -> Any:
    """Return `ray`, connected to the named cluster or to a local one that it starts."""
    with _lock:
        address = address or os.environ.get("RAY_ADDRESS")
        if address in (None, "local"):
            return _start_on_loopback()
        ray = require("ray", "ray")
        if not ray.is_initialized():
            ray.init(address, logging_level="warning")
        elif (
            address != "auto"
            and "://" not in str(address)
            and str(address).rpartition(":")[2]
            != ray.get_runtime_context().gcs_address.rpartition(":")[2]
        ):
            raise UsageError(f"this process is connected to another Ray cluster than {address}")
        return ray


def _start_on_loopback() -> Any:
    """Left to its defaults, Ray finds its address by routing towards a public one, asks the cloud
    metadata addresses for its provider, and reports to its makers that statistics are off."""
    quiet = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
    }
    before = {name: os.environ.get(name) for name in (*quiet, "HOME")}
    real_home = str(Path.home())
    try:
        os.environ.update(quiet)
        ray = require("ray", "ray")
        if ray.is_initialized():
            return ray
        # Read on import, which the user may have done already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        # Ray skips the metadata addresses only if this file is in the home folder.
        home = os.environ["HOME"] = tempfile.mkdtemp(prefix="samerun-ray-")
        atexit.register(shutil.rmtree, home, ignore_errors=True)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        ray.init(
            "local", _node_ip_address="127.0.0.1", include_dashboard=False, logging_level="warning"
        )
        own_cluster["HOME"] = real_home
        return ray
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
