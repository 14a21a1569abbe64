import importlib.util
import sysconfig
import venv
from pathlib import Path

import pytest

NEEDED = ("ml_dtypes", "msgspec", "numpy", "safetensors", "xxhash")


@pytest.fixture
def environment(tmp_path):
    """Make an environment with what recording needs and no more, and one version of a library."""

    def make(name, factor, packages=NEEDED):
        venv.create(home := tmp_path / name, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
        for package in packages:
            folder = Path(importlib.util.find_spec(package).origin).parent
            for part in (folder, folder.with_name(f"{package}.libs")):
                (site / part.name).symlink_to(part)
        (site / "library.py").write_text(f"__version__ = '{factor}.0'\nFACTOR = {factor}")
        return home

    return make


SOURCE = """
    def work() -> int:
        import library
        return library.FACTOR

    if __name__ == "__main__":
        import samerun
        samerun.log("output", work())
"""


def test_existing_environments_are_compared_as_they_are(cli, script, environment):
    old, new = environment("old", 1), environment("new", 2)
    script(SOURCE, "work.py")

    across = cli("across", "work.py:work", "--env", old, "--env", new / "bin/python")
    explained = cli("explain", "old/bin/python work.py", "new/bin/python work.py")

    for done in (across, explained):
        assert done.returncode == 1, done.stderr
        assert "environment.packages.library   1.0 -> 2.0" in done.stdout


def test_one_that_cannot_record_is_told_what_to_install(cli, script, environment):
    script(SOURCE, "work.py")
    lacking = environment("lacking", 1, NEEDED[:-1])

    done = cli("across", "work.py:work", "--env", lacking, "--env", lacking)

    assert done.returncode == 2
    assert done.stderr.endswith("lacking/bin/python -m pip install xxhash\n")
