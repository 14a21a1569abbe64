"""From two commands, or one command and a git revision, to the line at fault."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from samerun.comparison.result import Comparison
from samerun.core.errors import CommandError, OccupiedError, UsageError
from samerun.core.globs import Globs
from samerun.recording.options import parse_options
from samerun.recording.processes import Command, interruptible
from samerun.workflows.commands import Recorded, record_command
from samerun.workflows.investigation import Investigation
from samerun.workflows.programs import Logbook, Program, Recorder
from samerun.workflows.revisions import Repository

DEFAULT_STEPS = 10


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def explain(
    reference: str | Sequence[str],
    candidate: str | Sequence[str] | None = None,
    *,
    rev: str | None = None,
    bisect: bool = False,
    stop_after: int = DEFAULT_STEPS,
    output: str | os.PathLike[str] | None = None,
    ignore: Iterable[str] | str = (),
    timeout: float | None = None,
    progress: Callable[[str], None] | None = _to_stderr,
) -> Comparison:
    """Run two commands, say whether they compute the same, and if not, name the line at fault.

    Each command runs several times, side effects included. It is split as a shell would split it,
    and runs without one.

    Args:
        reference: The command that is taken to be right. With `rev`, the only command.
        candidate: The command that is checked against it.
        rev: Take the reference from this git revision, and the candidate from the working tree.
        bisect: Also find `commit`, the first after `rev` that changes more than rounding.
        stop_after: How many steps to compare.
        output: An empty folder to keep the runs in.
        ignore: Globs on the names of entries to leave out.
        timeout: The seconds that each run may take.
        progress: Called with a line before and after each run. None keeps quiet.

    Example:
        >>> import sys
        >>> code = "import samerun, sys; samerun.log('rate', float(sys.argv[1]))"
        >>> old, new = ([sys.executable, "-c", code, rate] for rate in ("0.1", "0.2"))
        >>> samerun.explain(old, new, progress=None).first.name
        'rate'
    """
    if (candidate is None) == (rev is None):
        raise UsageError('give two commands, each in quotes, or one with --rev: "python train.py"')
    if bisect and rev is None:
        raise UsageError("--bisect needs --rev, the revision that is known to be right")
    steps, ignored = parse_options(stop_after=stop_after).stop_after, Globs(ignore).patterns
    commands = (
        Command.parse(reference),
        Command.parse(reference if candidate is None else candidate),
    )
    kept: list[str] = []
    with interruptible(), _folder_for_runs(output, kept) as folder:
        logbook = Logbook(folder, progress or (lambda line: None))
        new = Program(
            "candidate", "now" if rev else "candidate", _recorder(commands[1], timeout), logbook
        )
        investigate = partial(Investigation, steps=steps or DEFAULT_STEPS, ignore=ignored)
        if rev is None:
            old = Program("reference", "reference", _recorder(commands[0], timeout), logbook)
            result = investigate(old, new).answer()
        else:
            history = _History(commands[0], rev, timeout, logbook, investigate)
            result = history.explain(new, bisect)
        kept += result.reference, result.candidate
    return result


@contextmanager
def _folder_for_runs(output: str | os.PathLike[str] | None, kept: list[str]) -> Iterator[Path]:
    """Without `output`, only the runs in `kept` stay, and only until Python exits: a page is
    drawn from them."""
    if output is not None:
        if Path(output).exists() and (not Path(output).is_dir() or any(Path(output).iterdir())):
            raise OccupiedError(f"{output} is not empty; the runs need a folder of their own")
        yield Path(output)
        return
    folder = Path(tempfile.mkdtemp(prefix="samerun-"))
    try:
        yield folder
    finally:
        for run in folder.iterdir() if kept else [folder]:
            if str(run) not in kept:
                shutil.rmtree(run, ignore_errors=True)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _recorder(command: Command, timeout: float | None) -> Recorder:
    def record(path: Path, *, variables: Mapping[str, str], **options: Any) -> Recorded:
        tidy = {"PYTHONDONTWRITEBYTECODE": "1", **variables}  # leave no __pycache__ in the project
        return record_command(command, path, variables=tidy, timeout=timeout, **options)

    return record


class _History:
    """One command, at the commits of the repository that holds the current folder."""

    def __init__(
        self, command: Command, revision: str, timeout: float | None, logbook: Logbook,
        investigate: Callable[[Program, Program], Investigation],
    ) -> None:  # fmt: skip
        self._command, self._revision, self._timeout = command, revision, timeout
        self._logbook, self._investigate = logbook, investigate
        self._repository = Repository.here()
        self._good = self._repository.resolve(revision)

    def explain(self, now: Program, bisect: bool) -> Comparison:
        if bisect:
            self._repository.check_ancestor(self._good, self._revision)
        name = self._revision[:12] if self._good.startswith(self._revision) else self._revision
        with self._at(self._good, "reference", name) as reference:
            result = self._investigate(reference, now).answer()
            return (
                self._bisected(result, reference)
                if bisect and result.verdict == "different"
                else result
            )

    @contextmanager
    def _at(self, commit: str, side: str, name: str) -> Iterator[Program]:
        with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
            checkout = Path(scratch).resolve() / self._repository.root.name
            self._repository.checkout(commit, checkout)
            command = self._repository.moved(self._command, checkout)
            yield Program(side, name, _recorder(command, self._timeout), self._logbook)

    def _bisected(self, result: Comparison, reference: Program) -> Comparison:
        assert result.inquiry is not None
        repository, remarks = self._repository, list(result.inquiry.remarks)
        culprits = {}

        def differs(commit: str) -> bool | None:
            with self._at(commit, f"commit-{commit[:12]}", commit[:12]) as program:
                try:
                    found = self._investigate(reference, program).verdict()
                except CommandError as error:
                    self._logbook.say(f"    passed over: {error.message}")
                    return None
            self._logbook.say(f"    {commit[:12]} is {found.verdict}")
            culprits[commit] = found.culprit
            return None if found.verdict == "inconclusive" else found.verdict == "different"

        head, commit, subject = repository.resolve("HEAD"), None, ""
        committed = head != self._good and (not repository.is_edited or differs(head))
        if committed is False:
            remarks.append("No commit is to blame: the difference comes from uncommitted changes.")
        else:
            commit, *unsure = repository.bisect(self._good, differs)
            if committed is None and commit == head:
                remarks.append("HEAD could not be judged. The cause may be an uncommitted change.")
            if unsure:
                names = ", ".join(each[:12] for each in unsure[:5])
                remarks.append(
                    f"The first may also be among those that could not be judged: {names}."
                )
            then, now = culprits.get(commit), result.culprit
            if then and now and (then.module, then.cause) != (now.module, now.cause):
                where = then.module or then.model
                remarks.append(f"That commit differs in {where}. The lines are the working tree's.")
            subject = repository.subject(commit)
        inquiry = structs.replace(
            result.inquiry, experiments=tuple(self._logbook.experiments), remarks=tuple(remarks),
            commit_subject=subject,
        )  # fmt: skip
        return replace(result, commit=commit, inquiry=inquiry)
