"""Judging pairs on a Ray cluster, ahead of the comparison that needs them.

Workers read the tensors, a task for each rank and step. What depends on earlier steps, such as
noise and blame, stays in this process, so the result is the local one.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from msgspec import structs

from samerun.comparison import kernel
from samerun.comparison.judge import is_identical, judge
from samerun.comparison.judging import Judged, hold_weights_to_own_dtype, is_heavy, question
from samerun.comparison.pairing import Match, Pair, pair_step
from samerun.comparison.result import Finding
from samerun.comparison.tolerance import Rule
from samerun.errors import SamerunError
from samerun.frameworks.ray_cluster import connect
from samerun.store.entry import Entry
from samerun.store.globs import Globs
from samerun.store.run_folder import PartSource

_TASK_ELEMENTS = 2**26
_TASK_PAIRS = 5_000
_TASKS_PER_CPU = 4
_ENTRIES_AHEAD = 100_000

Batch = list[tuple[Entry, Entry]]


def judged_on_ray(
    steps: Iterable[tuple[int, list[Match]]],
    rule: Rule,
    ignore: Globs,
    same_gradients: Callable[[], bool],
    address: str | None,
) -> Generator[tuple[int, list[Match], Judged], None, None]:
    """Yield each numbered step with the findings of its stored pairs, while later steps are being
    judged."""
    ray = connect(address)
    remote = ray.remote(_judge_batch)
    most_tasks = _TASKS_PER_CPU * max(ray.cluster_resources().get("CPU", 1), 1)
    ahead: deque[tuple[int, list[Match], list[tuple[Any, list[object]]]]] = deque()
    tasks = entries = 0
    unreadable: list[SamerunError] = []

    def oldest() -> tuple[int, list[Match], Judged]:
        nonlocal tasks, entries
        number, matches, started = ahead[0]
        judged = {
            q: f for task, asked in started for q, f in zip(asked, _result(ray, task), strict=True)
        }
        ahead.popleft()
        tasks, entries = tasks - len(started), entries - _size(matches)
        return number, matches, judged

    try:
        for number, matches in _until_unreadable(steps, unreadable):
            ahead.append((number, matches, []))
            for match in matches:
                for batch in _batches(_open_pairs(match, ignore, same_gradients())):
                    task = remote.remote(batch, rule, kernel.accelerator.scan is not None)
                    ahead[-1][2].append((task, [question(r, c) for r, c in batch]))
            tasks, entries = tasks + len(ahead[-1][2]), entries + _size(matches)
            while ahead and (tasks > most_tasks or entries > _ENTRIES_AHEAD or not ahead[0][2]):
                yield oldest()
        while ahead:
            yield oldest()
        if unreadable:
            raise unreadable[0]
    finally:
        for *_, started in ahead:
            for task, _ in started:
                ray.cancel(task)


def _until_unreadable(
    steps: Iterable[tuple[int, list[Match]]], errors: list[SamerunError]
) -> Iterator[tuple[int, list[Match]]]:
    """Hold back the error of a damaged step: `first` may end the comparison before it."""
    try:
        yield from steps
    except SamerunError as error:
        errors.append(error)


def _size(matches: list[Match]) -> int:
    return sum(len(match.reference.entries) + len(match.candidate.entries) for match in matches)


def _open_pairs(match: Match, ignore: Globs, same_gradients: bool) -> Batch:
    """Return copies of the pairs that hashes do not settle, and that a worker can read."""
    pairs = [
        Pair(copy := structs.replace(r), structs.replace(c), copy, 0)
        for pair in pair_step(match.reference, match.candidate, ignore)
        if (r := pair.reference)
        and (c := pair.candidate)
        and not is_identical(r, c)
        and isinstance(r.source, PartSource)
        and isinstance(c.source, PartSource)
    ]
    if same_gradients:
        hold_weights_to_own_dtype(pairs)
    batch = [(pair.entry, pair.candidate) for pair in pairs if pair.candidate]
    for one, other in batch:
        if is_heavy(one, other):
            kernel.accelerator.expect(one.dtype or "", one.size)
    return batch


def _batches(pairs: Batch) -> Iterator[Batch]:
    start = elements = 0
    for end, (reference, _) in enumerate(pairs, 1):
        elements += reference.size * reference.full
        if elements >= _TASK_ELEMENTS or end - start >= _TASK_PAIRS or end == len(pairs):
            yield pairs[start:end]
            start, elements = end, 0


def _judge_batch(batch: Batch, rule: Rule, fused: bool) -> list[Finding | None]:
    # The two kernels round their sums differently, so use the one that a local diff would.
    kernel.accelerator.choose(fused)
    return [judge(reference, candidate, rule) for reference, candidate in batch]


def _result(ray: Any, task: Any) -> list[Finding | None]:
    try:
        findings: list[Finding | None] = ray.get(task)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, SamerunError):
            raise cause from None
        last = (str(cause).strip().splitlines() or [type(cause).__name__])[-1]
        raise SamerunError(
            f"a Ray worker failed: {last}. Each node needs samerun, "
            "and the runs under the same paths."
        ) from None
    return findings
