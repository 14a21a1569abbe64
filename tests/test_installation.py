import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
    import sys, numpy as np, samerun
    samerun.log("x", np.arange(6.0).reshape(2, 3) ** float(sys.argv[1]))
"""


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, **options)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_bare_environment_records_and_diffs(tmp_path, script, origin):
    source, tools = tmp_path / "source", tmp_path / "env" / "bin"
    shutil.copytree(
        ROOT / "src",
        source / "src",
        ignore=shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info"),
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *words)
        package = f"git+file://{source}"
    run(sys.executable, "-m", "venv", tools.parent)
    # From git, without a compiler.
    compiler = {"CC": "false"} if origin == "git" else {}
    run(tools / "pip", "install", "--no-compile", package, env={**os.environ, **compiler})
    shutil.rmtree(source)

    for power in ("2", "3"):
        run(tools / "samerun", "record", "-o", power, script(SCRIPT), power, cwd=tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run(tools / "samerun", "diff", "2", "3", "--html", "diff.html", cwd=tmp_path)

    assert caught.value.returncode == 1
    assert b"Worst at [1, 2]: 25 -> 125" in caught.value.stdout
    assert "Worst at [1, 2]" in (tmp_path / "diff.html").read_text()
    assert list(tools.parent.rglob("samerun/py.typed"))
    assert list(tools.parent.rglob("samerun/recording/startup/sitecustomize.py"))
    built = origin == "wheel" and shutil.which("cc") is not None
    assert any(tools.parent.rglob("samerun/core/_native*")) == built
