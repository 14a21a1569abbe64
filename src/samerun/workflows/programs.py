"""A user's program that is run again and again, with each run announced, timed and kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from samerun.core.inquiry import Experiment
from samerun.core.run import Run
from samerun.core.text import count, plain
from samerun.workflows.commands import Recorded


class Recorder(Protocol):
    """Records one program, as `record_command` does once it has its command."""

    def __call__(self, path: Path, *, variables: Mapping[str, str], **options: Any) -> Recorded: ...


@dataclass
class Logbook:
    """What the programs of one inquiry share."""

    folder: Path
    say: Callable[[str], None]
    experiments: list[Experiment] = field(default_factory=list)
    held: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that hold the causes of nondeterminism still."""


class Program:
    """One side of an inquiry. `side` names its folders, and `name` is what reports call it."""

    def __init__(self, side: str, name: str, recorder: Recorder, logbook: Logbook) -> None:
        self.side, self.name, self._recorder, self.logbook = side, name, recorder, logbook
        self._runs: dict[str, Run] = {}

    def run(self, why: str, *, again: bool = False, **options: Any) -> Run:
        """Return a run with these options of `record`. It is made once, and once more for
        `again`."""
        key = repr((sorted(options.items()), again, self.logbook.held))
        if key not in self._runs:
            name = f"{self.side}-{len(self._runs)}" if self._runs else self.side
            path = self.logbook.folder / name
            self._runs[key] = self.record(why, path, self.logbook.held, **options)
        return self._runs[key]

    def record(self, why: str, path: Path, variables: Mapping[str, str], **options: Any) -> Run:
        """Make a new run at `path`."""
        how, logbook = _described(**options), self.logbook
        logbook.say(f"[{len(logbook.experiments) + 1}] {plain(self.name)}: {how}, {why}")
        recorded = self._recorder(path, variables=variables, **options)
        logbook.say(f"    took {recorded.seconds:.1f} s")
        logbook.experiments.append(Experiment(self.side, how, why, recorded.seconds))
        return recorded.run


def _described(
    stop_after: int, ops: str = "", compile_inside: str = "", steps: str = "", **switches: Any
) -> str:
    words = {"widen": "in float32", "eager": "eagerly", "dither": "with noise"}
    parts = [count(stop_after, "step"), *(text for key, text in words.items() if switches.get(key))]
    if ops:
        parts.append(f"with the operations of {plain(ops)}")
    elif steps:
        parts.append("with every tensor")
    if compile_inside:
        parts = [parts[0], f"with each module inside {plain(compile_inside)} compiled alone"]
    return " ".join(parts)
