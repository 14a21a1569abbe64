import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import samerun

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell ignores Ctrl-C in a background job, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW = Path(__file__).with_name("slow_tests.txt")
FRAMEWORK = re.compile(
    r"^(import|from) (browsers|equinox|flax|jax|keras|kfp|models|onnx|onnxruntime|optax|"
    r"pandas|tensorflow|torch|transformers)\b",
    re.M,
)


def pytest_addoption(parser):
    parser.addoption("--no-frameworks", action="store_true", help="Run only tests that need none.")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--no-frameworks") and collection_path.match("test_*.py"):
        return bool(FRAMEWORK.search(collection_path.read_text())) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    slow = tuple(f"tests/{line}" for line in SLOW.read_text().splitlines() if line[:1].isalpha())
    for item in items:
        if item.nodeid.startswith(slow):
            item.add_marker("slow")
    if config.getoption("--no-frameworks"):
        items[:] = [item for item in items if not item.get_closest_marker("framework")]


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """A recording searches the heap for models once, and here every framework is in it."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def folder(tmp_path):
    """Return a new path for a run at each call."""
    numbers = itertools.count()
    return lambda: tmp_path / f"run{next(numbers)}"


@pytest.fixture
def logged(folder):
    """Record one step for each value, logged as `x`, and return the run's path."""

    def record(*values, **options):
        with samerun.record(folder(), **options) as run:
            for value in values:
                samerun.log("x", value)
                samerun.step()
        return run.path

    return record


@pytest.fixture
def watched(folder):
    """Record `program(model)` with the model watched, and return the run's path."""

    def record(model, program, **options):
        with samerun.record(folder(), **options) as run:
            run.watch(model)
            program(model)
        return run.path

    return record


@pytest.fixture
def python(tmp_path):
    """Run Python in the test's folder."""

    def run(*words, env=(), **options):
        return subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
            env={**os.environ, **dict(env)},
            **options,
        )

    return run


@pytest.fixture
def cli(python):
    """Run the command in the test's folder."""
    return lambda *words, **options: python("-m", "samerun", *words, **options)


@pytest.fixture
def script(tmp_path):
    """Write a Python file into the test's folder."""

    def write(source, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    return write


@pytest.fixture
def loopback(tmp_path):
    """The settings that keep Ray from reaching any other host; `ray_cluster.py` gives the
    reasons."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
    }
