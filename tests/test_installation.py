import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual.blocks import run_page

ROOT = Path(__file__).parent.parent
SCRIPT = """
    import sys, numpy as np, samerun
    samerun.log("x", np.arange(6.0).reshape(2, 3) ** float(sys.argv[1]))
"""


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, **options)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works_and_then_runs_the_tutorial(tmp_path, script, origin):
    source, tools = tmp_path / "source", tmp_path / "env" / "bin"
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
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
    run(tools / "pip", "install", "--no-compile", package, env={**outside, **compiler})
    shutil.rmtree(source)

    for power in ("2", "3"):
        run(
            tools / "samerun",
            "record",
            "-o",
            power,
            script(SCRIPT),
            power,
            cwd=tmp_path,
            env=outside,
        )
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run(tools / "samerun", "diff", "2", "3", "--html", "diff.html", cwd=tmp_path, env=outside)

    assert caught.value.returncode == 1
    assert b"Worst at [1, 2]: 25 -> 125" in caught.value.stdout
    assert "Worst at [1, 2]" in (tmp_path / "diff.html").read_text()
    assert list(tools.parent.rglob("samerun/py.typed"))
    assert list(tools.parent.rglob("samerun/recording/startup/sitecustomize.py"))
    built = origin == "wheel" and shutil.which("cc") is not None
    assert any(tools.parent.rglob("samerun/core/_native*")) == built

    torch = re.search(r"torch==.*", (ROOT / "requirements" / "demo.txt").read_text())[0]
    run(tools / "pip", "install", "--no-compile", torch, env=outside)
    (reader := tmp_path / "reader").mkdir()
    path = os.pathsep.join([str(tools), os.environ["PATH"]])

    run_page(ROOT / "docs" / "tutorial.md", reader, {**outside, "PATH": path})

    assert (reader / "diff.html").is_file()
