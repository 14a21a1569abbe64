"""One run's operations as a graph of values, and the part of it that leads to a wrong tensor."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property

from samerun.comparison.blame.values import Pool
from samerun.core.operation import Line, Operation, Value

Place = tuple[str, int]


def place(line: Line) -> Place:
    """Return what tells a line apart from the others of its run."""
    return line.file, line.line


class Flow:
    """Operations are known by their index. An operand comes from the latest earlier operation
    that gave the same bytes."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self.sources: list[list[int | None]] = []
        """For each operand of each operation, the operation that made it."""
        self.users: dict[int, list[int]] = defaultdict(list)
        latest: dict[object, int] = {}
        for at, operation in enumerate(operations):
            given = [(value.digest.hash, value.shape) for value in operation.operands]
            self.sources.append([latest.get(key, latest.get(key[0])) for key in given])
            for source in self.sources[-1]:
                if source is not None:
                    self.users[source].append(at)
            for value in operation.results:
                latest[value.digest.hash] = latest[value.digest.hash, value.shape] = at

    def values(self) -> Iterator[Value]:
        """Yield every value, with those inside fused operations."""
        for operation in self.operations:
            yield from (*operation.operands, *operation.results, *operation.inner)

    def maker_of(self, hash: str, before: tuple[int, int]) -> int | None:
        """Return the last operation that gave this content, up to a step and position."""
        made = (
            at
            for at, operation in reversed(list(enumerate(self.operations)))
            if (operation.step, operation.position) <= before
            and any(value.digest.hash == hash for value in operation.results)
        )
        return next(made, None)

    def suspects(self, ends: Sequence[int], other: Pool) -> dict[int, list[Value]]:
        """Walk back from `ends` through the values that the other run lacks. Return each operation
        on the way, in order, with the results of it that were followed.

        A harmless refactor is passed over, since what it ends with appears in both runs.
        """
        found = {at: list(self.operations[at].results[:1]) for at in ends}
        pending = list(ends)
        while pending:
            at = pending.pop()
            for value, source in zip(self.operations[at].operands, self.sources[at], strict=True):
                if source is not None and not other.has(value):
                    pending += [source] * (source not in found)
                    found.setdefault(source, []).append(value)
        return dict(sorted(found.items()))

    @cached_property
    def texts(self) -> set[str]:
        """The text of every line that took part."""
        lines = {line for o in self.operations for line in (*o.stack, *o.construction)}
        return {words(each) for line in lines for each in (line, *read_by(line))}

    @cached_property
    def running(self) -> set[Place]:
        """The lines that asked for an operation, themselves or through a call."""
        return {place(line) for operation in self.operations for line in operation.stack}

    @cached_property
    def deeds(self) -> set[tuple[str, str, str]]:
        """What each line did: its text, an operator and that one's arguments."""
        return {(words(o.line), o.name, o.arguments) for o in self.operations if o.line}


def read_by(line: Line, except_at: Container[Place] = ()) -> Iterator[Line]:
    """Yield the lines that a line reads, and those that they read in turn."""
    for read in line.reads:
        if place(read) not in except_at:
            yield read
            yield from read_by(read, except_at)


def only_copies(operation: Operation) -> bool:
    """Whether an operation leaves the elements, and their order, as they were."""
    given = {value.digest.hash for value in operation.operands}
    return bool(operation.results) and all(v.digest.hash in given for v in operation.results)


def words(line: Line) -> str:
    """Return a line's text without its spacing or comment, which are no edit."""
    return "".join(line.text.partition("  #")[0].split()) or f"{line.function}:{line.line}"
