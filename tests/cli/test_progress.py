import os
import pty
import subprocess
import sys

SOURCE = """
    import time, samerun
    @samerun.component
    def slow_step(n: int):
        time.sleep(1)
    slow_step.map([1, 2])
"""


def test_long_work_shows_a_bar_only_on_a_terminal(script, python):
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, script(SOURCE)], stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    os.close(terminal)
    shown = os.read(screen, 2**16)
    os.close(screen)

    assert b"Slow step" in shown
    assert python(script(SOURCE)).stderr == ""
