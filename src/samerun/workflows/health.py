"""Saying what is wrong with one run, or with a command, which is then rerun to name the lines."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from samerun.core.errors import CommandError, MissingError, UsageError
from samerun.core.operation import SCRIPT
from samerun.core.run import Run
from samerun.core.text import count, plain
from samerun.recording.commands import why_empty
from samerun.recording.processes import Command, Exit, interruptible
from samerun.recording.seeding import GENERATORS, VARIABLE
from samerun.storage.opening import open_run
from samerun.symptoms.examine import examine, in_order
from samerun.symptoms.lines import IN_SCRIPT, can_have_lines, steps_of_lines
from samerun.symptoms.result import Health, Symptom
from samerun.symptoms.steps import is_within
from samerun.workflows.commands import record_command

Announce = Callable[[str], None]

SPOILED_STEPS = 20
"""A command is stopped once its weights have been NaN for so many steps. It would run for hours."""
_MOST_STEPS = 3
"""The rerun records the operations of so many faulty steps."""


def health(
    run: str | os.PathLike[str] | Run | Sequence[str],
    *,
    stop_after: int | None = None,
    output: str | os.PathLike[str] | None = None,
    announce: Announce | None = None,
    progress: Callable[[float], None] | None = None,
    interrupted: Callable[[Health], None] | None = None,
) -> Health:
    """Say what is wrong with one run, with no reference: where a NaN is born, which weights do not
    learn, and where values leave their history.

    Args:
        run: A run's folder, for which digests are enough. Or a command, such as
            `"python train.py"`, which is recorded and, to name a fault's line, run once more.
        stop_after: End the command after this many steps. By default it runs to its end.
        output: Keep the command's run in this folder, with the call where a NaN is born in full.
        announce: Called with a sentence before each run of the command.
        progress: Called from time to time with the share of the run that has been read.
        interrupted: On Ctrl-C, called with the symptoms of the command's steps so far.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Threshold(2, float("nan")))
        >>> with samerun.record("runs/a", level="digest") as run:
        ...     _ = run.watch(model)(torch.ones(4))
        >>> (symptom,) = samerun.health("runs/a").symptoms
        >>> symptom.kind, symptom.module, symptom.phase
        ('nonfinite', '1', 'forward')
    """
    if isinstance(run, Run | os.PathLike) or (isinstance(run, str) and _is_recorded(run)):
        if stop_after is not None or output is not None:
            raise UsageError("--stop-after and -o are for a command, and this is a recorded run")
        return examine(open_run(run), progress)
    command, say = Command.parse(run), announce or (lambda _: None)
    with interruptible(), tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        path = Path(scratch, "run") if output is None else Path(output)
        say(f"Recording digests of `{command}`")
        result = None

        def shown(found: Health) -> Health:
            folder = None if output is None else str(output)
            return replace(found, run=folder, command=tuple(command.masked), rerun=None)

        try:
            recorded = record_command(
                command, path, may_fail=True, variables=same_seeds(), level="digest",
                stop_after=stop_after, flight_recorder=output is not None,
                stop_spoiled=SPOILED_STEPS,
            )  # fmt: skip
            result = shown(examine(recorded.run, progress))
            if recorded.run.coverage and recorded.run.coverage.stopped_at not in (None, stop_after):
                result = _stopped_early(result)
            if recorded.exit.status:
                why = f"the command {recorded.exit}"
                result = replace(result, cut_short=why, output=recorded.exit.output)
            return _with_lines(result, recorded.run, command, Path(scratch, "operations"), say)
        except KeyboardInterrupt:
            if interrupted is not None and why_empty(path, Exit(0)) is None:
                interrupted(result or shown(examine(open_run(path))))
            raise


def _stopped_early(result: Health) -> Health:
    why = f", as its weights had been NaN for {SPOILED_STEPS}."
    spoiled = any(s.kind == "nonfinite" and s.steps >= SPOILED_STEPS for s in result.faults)
    sentences = [
        sentence.removesuffix(".") + why if spoiled and "was stopped" in sentence else sentence
        for sentence in result.not_covered
    ]
    return replace(result, not_covered=sentences)


def same_seeds() -> dict[str, str]:
    """Return the variables that make an unseeded program repeat itself. Its own seeds still win."""
    hash_seed = os.environ.get("PYTHONHASHSEED", "random").replace("random", "0")
    return {VARIABLE: ",".join(f"{name}=0" for name in GENERATORS), "PYTHONHASHSEED": hash_seed}


def _is_recorded(text: str) -> bool:
    """Tell a run's path from a command."""
    if os.path.isfile(text) and text.endswith(".py") and not os.access(text, os.X_OK):
        raise UsageError(f'{plain(text)} is a script. Give its command: "python {plain(text)}"')
    if os.path.exists(text):
        return not (os.path.isfile(text) and os.access(text, os.X_OK) and _starts_program(text))
    program = Command.parse(text).words[0]
    if shutil.which(program) is None and not os.path.isfile(program):
        raise MissingError(f"{plain(text)} does not exist, and {plain(program)} is no program")
    return False


def _starts_program(path: str) -> bool:
    """On some file systems every file is executable, a checkpoint too."""
    with open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


def _with_lines(result: Health, run: Run, command: Command, path: Path, say: Announce) -> Health:
    """Rerun the command with the operations of its faulty modules."""
    lineless = run.coverage.not_torch if run.coverage else ()
    wanted = [s for s in result.faults if can_have_lines(s) and s.model not in lineless]
    wanted = [s for s in wanted if s.step in sorted({s.step for s in wanted})[:_MOST_STEPS]]
    if not wanted:
        return result
    steps = {step for symptom in wanted for step in steps_of_lines(run, symptom)}
    numbers = max(run.steps.values(), key=len)
    needed = sum(number <= max(steps) for number in numbers)
    stopped = run.coverage is not None and run.coverage.stopped_at is not None
    say(
        f"Running it again for {count(needed, 'step')}, to see the operations in "
        f"{plain(wanted[0].module or wanted[0].model or 'the script', 90)}"
    )
    try:
        again = record_command(
            command, path, may_fail=True, variables=same_seeds(), level="digest", steps=steps,
            ops=sorted({pattern for symptom in wanted for pattern in _patterns(symptom)}),
            eager=True, stop_after=needed if stopped or needed < len(numbers) else None,
        )  # fmt: skip
    except CommandError as error:
        sentence = f"No line is named, as the rerun failed: {error.message}."
        return replace(result, not_covered=[*result.not_covered, sentence])
    found = examine(again.run, last_step=max(steps), with_history=False).symptoms
    symptoms, lost = [], False
    for symptom in result.symptoms:
        twin = next((other for other in found if _is_same(symptom, other)), None)
        lost |= symptom in wanted and twin is None
        symptoms.append(_refined(symptom, twin) if twin and symptom in wanted else symptom)
    sentence = (
        "The rerun did not show the same fault, so no line is named. `samerun check` finds out why "
        "a program differs from itself."
    )
    return replace(
        result, symptoms=in_order(symptoms), not_covered=result.not_covered + [sentence] * lost
    )


def _patterns(symptom: Symptom) -> list[str]:
    """Return the globs of `ops` that choose the code behind a symptom."""
    if symptom.model is None or symptom.reason in IN_SCRIPT:
        return [SCRIPT]
    if symptom.reason == "cut":  # the cut can lie anywhere between it and the loss
        return ["*"]
    return [glob.escape(symptom.module)] if symptom.module else [glob.escape(symptom.model), SCRIPT]


def _is_same(symptom: Symptom, other: Symptom) -> bool:
    """The rerun is eager, so it may see further into a compiled module."""
    when = [(s.kind, s.step, s.phase == "backward") for s in (symptom, other)]
    inside = symptom.kind != "no_gradient" and is_within(other.module, symptom.module)
    here = symptom.model == other.model and (inside or other.module == symptom.module)
    return when[0] == when[1] and (here or symptom.model == "compiled")


def _refined(symptom: Symptom, twin: Symptom) -> Symptom:
    """Add what the rerun has found. Only the first run knows how the story went on."""
    symptom = replace(symptom, lines=twin.lines, operation=twin.operation)
    if symptom.kind != "nonfinite" or twin.severity != "fault":
        return symptom
    if (twin.model, twin.module) == (symptom.model, symptom.module):
        return replace(symptom, reason=twin.reason, cure=twin.cure)
    return replace(twin, steps=symptom.steps, kept=False)
