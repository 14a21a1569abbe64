"""Finding other Python versions on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def find_python(version):
    """Return a working interpreter. CI must have each one; elsewhere a missing one skips."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for path in [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if path and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return str(path)
    import pytest  # The Makefile runs this file before anything is installed.

    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Python {version} is missing")


if __name__ == "__main__":
    print(find_python(sys.argv[1]))
