"""The machine, the packages, the command and the commit that a run had."""

import os
import platform
import random
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from samerun.adapters.switches import switches
from samerun.setup import secrets
from samerun.source.origin import is_users_file

MAX_DIFF_CHARACTERS = 200_000
_VARIABLES = (
    "CUBLAS", "CUDA", "CUDNN", "NVIDIA", "NCCL", "OMP", "MKL", "OPENBLAS", "ONEDNN", "DNNL",
    "ATEN", "NPY", "TORCH", "PYTORCH", "TF_", "XLA", "JAX", "KERAS", "HF_", "PYTHONHASHSEED",
)  # fmt: skip


def numerics() -> dict[str, Any]:
    """Return the switches and seeds as they are at this moment."""
    return {**switches(), "seeds": {"python": _python_seed(), "numpy": _numpy_seed()}}


def surroundings() -> dict[str, Any]:
    """Return the packages imported so far, the machine, the variables and the command."""
    variables = {
        name: secrets.MASK if secrets.is_secret(name, value) else secrets.mask_text(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLES)
        and not name.startswith("TORCHELASTIC_")  # new at each launch
    }
    return {
        "packages": _packages(),
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _processor(),
        "cpu_count": os.cpu_count(),
        "variables": variables,
        "argv": secrets.mask_argv(sys.argv),
    }


def program_folder() -> Path:
    """Return the folder of the user's script or, under an installed program, the current one."""
    script = vars(sys.modules["__main__"]).get("__file__")
    own = script and is_users_file(script) and Path(script).parent.name != "bin"
    return (Path(script).parent if script and own else Path()).absolute()


def git_state(folder: Path) -> dict[str, str]:
    """Return the commit, remote and uncommitted diff of the repository that holds `folder`."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return {}

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        return done.stdout[: 2 * MAX_DIFF_CHARACTERS].decode(errors="replace").strip()

    try:
        untouched = "-c", "diff.autoRefreshIndex=false"  # or else it may rewrite the user's index
        diff = git(*untouched, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
        return {
            "diff": secrets.mask_diff(diff)[:MAX_DIFF_CHARACTERS],
            "commit": git("rev-parse", "--verify", "--quiet", "HEAD"),
            "remote": secrets.mask_text(git("config", "remote.origin.url")),
        }
    except (OSError, subprocess.TimeoutExpired):
        return {}


def _packages() -> dict[str, str]:
    found = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name[:1] == "_" or name in sys.stdlib_module_names:
            continue
        namespace = getattr(module, "__dict__", {})
        version = namespace.get("__version__")
        if not isinstance(version, str) and (file := namespace.get("__file__")):
            home = os.path.dirname(os.path.dirname(file) if "__path__" in namespace else file)
            version = _installed(home).get(name.lower())
        if isinstance(version, str):
            found[name] = str.__str__(version)
    return dict(sorted(found.items()))


@cache
def _installed(folder: str) -> dict[str, str]:
    """Read versions off folder names, which is a hundred times faster than the metadata."""
    names = (path.stem.partition("-") for path in Path(folder).glob("*.dist-info"))
    return {name.lower(): version for name, _, version in names}


@cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _numpy_seed() -> int | str | None:
    """NumPy's global state starts with its seed, until the first number is drawn."""
    module = sys.modules.get("numpy.random")
    if module is None or module.get_bit_generator().seed_seq is not None:
        return "unseeded"
    state = module.get_state(legacy=False)["state"]
    seed = int(state["key"][0]) if "key" in state else 0
    fresh = module.RandomState(seed).get_state()[1]
    return seed if "key" in state and (fresh == state["key"]).all() else None


def _python_seed() -> int | None:
    """Undo the two passes that spread a small seed over Python's state. A draw erases it."""
    state, low = random.getstate()[1], 2**32 - 1

    def spread(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & low

    start = 19650218
    for index in range(1, 6):
        start = spread(start, 1812433253) + index & low
    four, five = ((state[i] + i & low) ^ spread(state[i - 1], 1566083941) for i in (4, 5))
    seed = five - (start ^ spread(four, 1664525)) & low
    return seed if random.Random(seed).getstate()[1] == state else None
