"""Measuring pairs on a Ray cluster, ahead of the comparison that needs them.

Workers read the tensors, a task for each rank and step. What depends on earlier steps, such as
noise and blame, stays in this process, so the result is the local one.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from samerun.adapters.ray_cluster import connect
from samerun.comparison.align.alignment import Alignment, Pair
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.measure.pair import measure
from samerun.comparison.runners.local import Measured, to_measure
from samerun.core.entry import Entry
from samerun.core.errors import SamerunError
from samerun.storage.run_folder import PartSource

_TASK_ELEMENTS = 2**26
_TASK_PAIRS = 5_000
_TASKS_PER_CPU = 4
_ENTRIES_AHEAD = 100_000

Batch = list[tuple[Entry, Entry]]


def measured_on_ray(
    steps: Iterable[tuple[int, list[Alignment]]],
    bounds: Bounds,
    address: str | None,
) -> Generator[tuple[int, list[Alignment], Measured], None, None]:
    """Yield each numbered step with the measurements of its stored pairs, while later steps are
    being measured."""
    ray = connect(address)
    remote = ray.remote(_measure_batch)
    most_tasks = _TASKS_PER_CPU * max(ray.cluster_resources().get("CPU", 1), 1)
    ahead: deque[tuple[int, list[Alignment], list[tuple[Any, list[int]]]]] = deque()
    tasks = entries = 0
    unreadable: list[SamerunError] = []

    def oldest() -> tuple[int, list[Alignment], Measured]:
        nonlocal tasks, entries
        number, aligned, started = ahead[0]
        measured = {
            q: f for task, asked in started for q, f in zip(asked, _result(ray, task), strict=True)
        }
        ahead.popleft()
        tasks, entries = tasks - len(started), entries - _size(aligned)
        return number, aligned, measured

    try:
        for number, aligned in _until_unreadable(steps, unreadable):
            ahead.append((number, aligned, []))
            for alignment in aligned:
                for batch in _batches(alignment.pairs):
                    task = remote.remote(list(batch.values()), bounds)
                    ahead[-1][2].append((task, list(batch)))
            tasks, entries = tasks + len(ahead[-1][2]), entries + _size(aligned)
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
    steps: Iterable[tuple[int, list[Alignment]]], errors: list[SamerunError]
) -> Iterator[tuple[int, list[Alignment]]]:
    """Hold back the error of a damaged step: `first` may end the comparison before it."""
    try:
        yield from steps
    except SamerunError as error:
        errors.append(error)


def _size(aligned: list[Alignment]) -> int:
    return sum(2 * len(alignment.pairs) for alignment in aligned)


def _batches(pairs: list[Pair]) -> Iterator[dict[int, tuple[Entry, Entry]]]:
    """Yield the pairs that hashes do not settle and that a worker can read, by their `id`."""
    batch, elements = {}, 0
    for pair in (pairs[places[0]] for places in to_measure(pairs).values()):
        r, c = pair.reference, pair.candidate
        if not (r and c) or {type(r.source), type(c.source)} != {PartSource}:
            continue
        batch[id(pair)], elements = (r, c), elements + r.size * r.full
        if elements >= _TASK_ELEMENTS or len(batch) >= _TASK_PAIRS:
            yield batch
            batch, elements = {}, 0
    if batch:
        yield batch


def _measure_batch(batch: Batch, bounds: Bounds) -> list[Measurement | None]:
    return [measure(reference, candidate, bounds) for reference, candidate in batch]


def _result(ray: Any, task: Any) -> list[Measurement | None]:
    try:
        measured: list[Measurement | None] = ray.get(task)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, SamerunError):
            raise type(cause)(*cause.args) from error
        last = (str(cause).strip().splitlines() or [type(cause).__name__])[-1]
        raise SamerunError(
            f"a Ray worker failed: {last}. Each node needs samerun, "
            "and the runs under the same paths."
        ) from error
    return measured
