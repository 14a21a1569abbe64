"""Telling the user's own code from installed packages."""

import os
import sys
import sysconfig
from functools import lru_cache

_SAMERUN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


@lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """Whether code from `path` is the user's. Editable installs and notebook cells are."""
    if path.startswith(("<frozen", _SAMERUN)):
        return False
    real = os.path.realpath(path)
    installed = {"site-packages", "dist-packages"} & set(real.split(os.sep))
    return not installed and not real.startswith(_STDLIB)


def is_users_module(name: str | None) -> bool:
    """Whether the module of this name is the user's."""
    if name == "__main__" or name not in sys.modules:
        return True
    namespace = vars(sys.modules[name])
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return is_users_file(path) if path else name not in sys.stdlib_module_names and "." not in name
