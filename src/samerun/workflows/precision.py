"""Running a command as it is and in float32, to find where half precision is not enough."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from samerun.comparison.compare import compare
from samerun.comparison.result import Comparison
from samerun.core.errors import CommandError
from samerun.core.text import count
from samerun.recording.processes import Command, interruptible
from samerun.storage.new_run import check_vacant
from samerun.symptoms.precision import judge_precision, lowest_precision
from samerun.workflows.commands import record_command
from samerun.workflows.health import Announce, same_seeds


def precision(
    command: str | Sequence[str],
    *,
    stop_after: int = 1,
    output: str | os.PathLike[str] | None = None,
    announce: Announce | None = None,
) -> Comparison:
    """Name the modules that lose far more precision than their dtype explains, and the lines.

    The command runs twice: as it is, and in float32 with each module given the first run's inputs
    and weights. The result's `faults` are those modules, worst first.

    Args:
        command: Text, which is split as a shell would, or words.
        stop_after: How many steps to run. Every tensor of those is written to disk.
        output: Keep the two runs in this folder, as `half` and `float32`.
        announce: Called with a sentence before each run of the command.

    Example:
        >>> import pathlib, sys
        >>> _ = pathlib.Path("waves.py").write_text('''import torch
        ... class Waves(torch.nn.Linear):
        ...     def forward(self, positions):
        ...         angles = positions.bfloat16() * 0.3
        ...         return angles.cos()
        ... Waves(1, 1)(torch.arange(2000))''')
        >>> culprit = samerun.precision([sys.executable, "waves.py"]).culprit
        >>> culprit.lines[0].text
        'angles = positions.bfloat16() * 0.3'
    """
    parsed, say = Command.parse(command), announce or (lambda _: None)
    with interruptible(), tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        folder = Path(scratch if output is None else output)
        paths = folder / "half", folder / "float32"
        for path in paths:
            check_vacant(path, overwrite=False)
        record = partial(
            record_command, parsed, variables=same_seeds(), level="full", ops="*", eager=True,
            stop_after=stop_after,
        )  # fmt: skip
        say(f"Recording {count(stop_after, 'step')} of `{parsed}`, with every operation")
        half = wide = record(paths[0]).run
        if not any(e.kind == "output" for _, _, step in half.iter_steps() for e in step.entries):
            raise CommandError(f"`{parsed}` called no model, so there is no module to judge")
        if lowest_precision(half) is not None:
            say("Running it again in float32, with each module on the first run's inputs")
            wide = record(paths[1], widen=True, replay=paths[0]).run
        result = judge_precision(compare(wide, half), wide, half)
    return replace(result, commands=dict.fromkeys(result.commands, tuple(parsed.masked)))
