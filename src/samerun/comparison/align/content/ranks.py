"""Several ranks, or several steps, as one step of one process."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile

from msgspec import structs

from samerun.comparison.align.entries import identity
from samerun.comparison.align.shards import content, made_whole
from samerun.core.entry import GRADIENT_KINDS, TRAINING_KINDS, WEIGHT_KINDS, Entry
from samerun.core.run import Step

_OF_CALLS = frozenset({"input", "output", "gradient", "input_gradient", "recomputed"})
OF_WEIGHTS = WEIGHT_KINDS | {"settings", "optimizer_state"}
ON_RANK = " on rank "
"""Joins a model's name and the number of a rank that holds a part or a copy of it."""


def one_after_another(steps: Iterable[Step]) -> Step:
    """Join steps of inference. A later step's calls count on from the earlier steps'."""
    entries: list[Entry] = []
    offsets: Counter[object] = Counter()
    listed = list(steps)
    for step in listed:
        ends = offsets.copy()
        for entry in step.entries:
            site = (entry.model, entry.module) if entry.kind in _OF_CALLS else identity(entry)[:3]
            if entry.kind in OF_WEIGHTS and offsets[site]:
                continue
            ends[site] = max(ends[site], offsets[site] + entry.call + 1)
            first = entries[0] if entries else entry
            entries.append(
                structs.replace(
                    entry, call=entry.call + offsets[site], position=len(entries), step=first.step,
                    rank=first.rank,
                )
            )  # fmt: skip
        offsets = ends
    unobserved = list(dict.fromkeys(item for step in listed for item in step.unobserved))
    return Step(entries, unobserved, all(step.finished for step in listed))


def as_one_process(steps: Mapping[int, Step], copies: bool) -> tuple[Step, int]:
    """Return all ranks' entries as one step, and into how many parts the ranks split the batch.

    Ranks with other data are further forward passes. Ranks with the same data hold further models,
    whose tensors and weights may be parts of the other run's. Without `copies`, an entry that
    repeats the lowest rank's is left out.
    """
    if len(steps) == 1 or not all(step.finished for step in steps.values()):
        first = steps[min(steps)]
        return Step(first.entries, first.unobserved, all(s.finished for s in steps.values())), 1
    steps = made_whole(steps)
    groups: dict[object, list[int]] = {}
    for rank, step in sorted(steps.items()):
        before = takewhile(lambda entry: entry.kind != "output", step.entries)
        data = tuple(
            content(e) for e in before if e.kind in ("input", "value") and e.caller is None
        )
        groups.setdefault(data, []).append(rank)
    lowest = {identity(entry): content(entry) for entry in steps[min(steps)].entries}
    passes = []
    for number, ranks in enumerate(groups.values()):
        entries = []
        for place, rank in enumerate(ranks):
            for entry in steps[rank].entries:
                weight = entry.kind in OF_WEIGHTS
                if not (place or (number and weight)):
                    entries.append(entry)
                elif entry.model is None or (entry.kind in TRAINING_KINDS and not weight):
                    continue
                elif (copies and weight) or not (
                    weight and (number or lowest.get(identity(entry)) == content(entry))
                ):
                    tag = (
                        rank
                        if weight
                        else next(iter(groups.values()))[place % len(next(iter(groups.values())))]
                    )
                    entries.append(structs.replace(entry, model=f"{entry.model}{ON_RANK}{tag}"))
        entries.sort(key=lambda entry: entry.position)
        passes.append(Step(entries, steps[ranks[0]].unobserved))
    joined = one_after_another(passes)
    # Weights' gradients and updates come after every part of the batch.
    late = (GRADIENT_KINDS | OF_WEIGHTS) - _OF_CALLS - {"parameter"}
    entries = (
        sorted(joined.entries, key=lambda entry: entry.kind in late)
        if len(groups) > 1
        else joined.entries
    )
    entries = [structs.replace(entry, position=n, rank=0) for n, entry in enumerate(entries)]
    return Step(entries, joined.unobserved), len(groups)
