"""What building and running a component cost."""

import contextlib
import importlib
import io
import logging
import subprocess
import sys
import time

from harness import best, report, scratch
from kfp import dsl, local

import samerun


def add(x: int) -> int:
    return x + 1


with scratch() as folder:
    source = "import numpy as np\n" + "".join(
        f"def f{n}(x: int) -> int:\n    y = np.abs(x) + {n}\n    "
        f"return f{max(n - 1, n // 20 * 20)}(y)\n\n"
        for n in range(500)
    )
    (folder / "large.py").write_text(source)
    sys.path.insert(0, str(folder))
    function = importlib.import_module("large").f499
    start = time.perf_counter()
    samerun.func_to_component_text(function)
    report(
        "first build from a 2,000-line module, 20 functions reached",
        time.perf_counter() - start,
        "s",
        at_most=0.3,
    )

    logging.disable()
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(folder))
    ours, theirs = (
        samerun.component(add),
        dsl.component(add, install_kfp_package=False, base_image="python"),
    )
    with contextlib.redirect_stdout(io.StringIO()):
        run, bare, peer = best(
            lambda: ours.run(x=1),
            lambda: subprocess.run([sys.executable, "-c", "pass"]),
            lambda: theirs(x=1),
            repeat=15,
        )
    report("a local run over a bare interpreter start", run / bare, at_most=3)
    report("a local run: faster than kfp.local", peer / run, at_least=1)
