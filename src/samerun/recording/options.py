"""What to record, checked before anything is written."""

import operator
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from samerun.core.entry import Coverage
from samerun.core.errors import UsageError
from samerun.core.globs import Globs

Level = Literal["auto", "full", "digest"]
Keep = Literal["all", "budget", "flight", "nothing"]
DEFAULT_BUDGET = 2 * 2**30


@dataclass(frozen=True)
class Options:
    """The arguments of `record` that choose entries, and which of them are kept in full."""

    level: Level
    budget: int
    steps: Container[int] | None
    include: Globs
    exclude: Globs
    eager: bool = False
    dither: int | None = None
    ops: tuple[str, ...] = ()
    widen: bool = False
    stop_after: int | None = None
    most_calls: int | None = None
    """Stop a program that calls its models this often without ending a step."""
    compile_inside: str | None = None
    """In an eager run, compile each module that this one calls, alone."""
    flight_recorder: bool = False
    stop_spoiled: int | None = None
    """Stop a single process once an optimizer has left NaN in its weights for so many steps."""
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.level not in ("auto", "full", "digest"):
            raise UsageError(f"level must be 'auto', 'full' or 'digest', not {self.level!r}")
        if self.flight_recorder and self.level == "full":
            raise UsageError("the flight recorder keeps digests, so it does not go with level full")
        if self.depth is not None and not (type(self.depth) is int and 0 <= self.depth < 2**62):
            raise UsageError(f"depth must be a whole number from 0 up, not {self.depth!r}")
        if self.stop_after is not None and not (
            type(self.stop_after) is int and self.stop_after > 0
        ):
            raise UsageError(
                f"stop_after must be a number of steps from 1 up, not {self.stop_after!r}"
            )

    @property
    def acts_on_torch(self) -> bool:
        """Whether torch must be watched from the start, and not only from the first model."""
        return bool(self.eager or self.dither or self.ops or self.widen)

    def coverage(self) -> Coverage:
        """Return what a run says of itself from the start."""
        widened = "It was widened to float32: what only half precision gets wrong is not seen."
        shallow = f"Modules deeper than {self.depth} were seen only through the calls around them."
        return Coverage(
            self.include.patterns, self.exclude.patterns,
            (widened,) * self.widen + (shallow,) * (self.depth is not None),
            dither=self.dither, ops=self.ops, widened=self.widen, depth=self.depth,
        )  # fmt: skip

    def wants(self, name: str) -> bool:
        """Whether entries of this name are recorded."""
        return (not self.include or name in self.include) and name not in self.exclude

    def keep(self, step: int) -> Keep:
        """Say which of a step's tensors are kept in full."""
        if self.steps is not None and step in self.steps:
            return "all"
        if self.steps is not None or self.flight_recorder:
            return "flight" if self.flight_recorder else "nothing"
        return "all" if self.level == "full" else "budget" if self.level == "auto" else "nothing"

    def as_arguments(self) -> dict[str, Any]:
        """Return these options as JSON data, for `from_arguments` in another process."""
        steps: Any = self.steps
        if isinstance(steps, range):
            steps = {"span": [steps.start, steps.stop, steps.step]}
        return {
            **vars(self),
            "steps": sorted(steps) if isinstance(steps, frozenset) else steps,
            "include": self.include.patterns,
            "exclude": self.exclude.patterns,
        }

    @classmethod
    def from_arguments(
        cls, steps: Any, include: Any, exclude: Any, ops: Any, **others: Any
    ) -> "Options":
        """Undo `as_arguments`."""
        steps = range(*steps["span"]) if isinstance(steps, dict) else parse_steps(steps)
        return cls(
            steps=steps, include=Globs(include), exclude=Globs(exclude), ops=tuple(ops), **others
        )


def parse_options(
    *, level: Level = "auto", budget: int | str = DEFAULT_BUDGET,
    steps: Iterable[int] | int | str | None = None, include: Iterable[str] | str | None = None,
    exclude: Iterable[str] | str | None = None, eager: bool = False, dither: bool | int = False,
    ops: Iterable[str] | str | None = None, widen: bool = False, stop_after: int | None = None,
    compile_inside: str | None = None,
    flight_recorder: bool = False, stop_spoiled: int | None = None, depth: int | None = None,
) -> Options:  # fmt: skip
    """Read these arguments of `record`."""
    return Options(
        level, parse_size(budget), parse_steps(steps), Globs(include), Globs(exclude), eager,
        parse_dither(dither), Globs(ops).patterns, bool(widen), stop_after, None, compile_inside,
        flight_recorder=bool(flight_recorder), stop_spoiled=stop_spoiled, depth=depth,
    )  # fmt: skip


def parse_size(size: float | str) -> int:
    """Read a number of bytes such as 4096, "500MB" or "1.5 GiB". Units are powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*(?:([kmgt])i?)?b?", str(size).strip(), re.I)
    if match is None:
        raise UsageError(f"budget must be a size such as 500MB or 2GB, not {size!r}")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def parse_steps(steps: Iterable[int] | int | str | None) -> Container[int] | None:
    """Read step numbers: a collection, one number, or text such as "3:5", "3:" or "0:100:10"."""
    if steps is None or isinstance(steps, range):
        return steps
    if isinstance(steps, str):
        if re.fullmatch(r"\d+(,\d+)*", steps):
            return frozenset(map(int, steps.split(",")))
        match = re.fullmatch(r"(\d*):(\d*)(?::([1-9]\d*))?", steps)
        if match and (
            span := range(int(match[1] or 0), int(match[2] or 2**62), int(match[3] or 1))
        ):
            return span
        raise UsageError(
            f"steps must be a step (3) or a span that is not empty (3:5), not {steps!r}"
        )
    try:
        return frozenset(map(operator.index, steps if isinstance(steps, Iterable) else [steps]))
    except TypeError as error:
        raise UsageError(
            f"steps must be whole numbers, as in range(3, 5), not {steps!r}"
        ) from error


def parse_dither(dither: bool | int) -> int | None:
    """Return the seed that `dither=` asks for, or None for no noise."""
    if not isinstance(dither, int) or not 0 <= dither < 2**63:
        raise UsageError(f"dither must be True, False or a seed from 1 up, not {dither!r}")
    return int(dither) or None
