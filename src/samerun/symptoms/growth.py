"""How values grew towards an overflow. The few earlier steps that it takes are read again."""

import math
from bisect import bisect_left

import numpy as np

from samerun.core.dtypes import by_name, family
from samerun.core.entry import Entry
from samerun.core.run import Run
from samerun.symptoms.births import BACKWARD, FORWARD, Birth, taker_of
from samerun.symptoms.result import Growth
from samerun.symptoms.steps import SortedStep, label, magnitude, site_of
from samerun.symptoms.thresholds import THRESHOLDS

_POINTS = 5


def largest_number(dtype: str | None) -> float:
    """Return the largest finite number of a float dtype, and infinity for any other."""
    if dtype is None or family(dtype) != "float":
        return math.inf
    if dtype in np.sctypeDict and by_name(dtype).kind == "f" and by_name(dtype).itemsize > 1:
        return float(np.finfo(dtype).max)
    if dtype == "bfloat16":  # ml_dtypes takes a second to load.
        return (2 - 2.0**-7) * 2.0**127
    import ml_dtypes

    return float(ml_dtypes.finfo(by_name(dtype)).max)


def narrowest_dtype(entry: Entry) -> str | None:
    """Return the dtype with the least range in the code that made an entry."""
    return min((entry.dtype, entry.computed_in), key=largest_number)


def largest_given(step: SortedStep, birth: Birth) -> Entry | None:
    """Return the largest tensor that the code of a birth was handed before it."""
    entry = birth.entry
    kinds = BACKWARD if entry.kind in (*BACKWARD, "parameter_gradient") else FORWARD
    handed = (
        e
        for kind in kinds
        for e in step.of[kind]
        if e.position < entry.position and taker_of(e) == birth.code and _is_float(e)
    )
    return max(handed, key=magnitude, default=None)


def is_overflow(entry: Entry, given: Entry | None) -> bool:
    """Whether the numbers at hand were so large that the product of two is out of range."""
    peak = max(magnitude(entry), magnitude(given) if given else 0.0)
    return peak > math.sqrt(largest_number(narrowest_dtype(entry)))


def growth_towards(run: Run, step: SortedStep, birth: Birth) -> tuple[Growth, ...]:
    """Return how the values grew over the earlier steps, and along the pass, where they did."""
    given = largest_given(step, birth)
    found = _over_steps(run, step, [e for e in (birth.entry, given) if e]), _along(step, given)
    return tuple(growth for growth in found if growth and _rise(growth) >= THRESHOLDS.growth)


def _over_steps(run: Run, step: SortedStep, entries: list[Entry]) -> Growth | None:
    numbers = run.steps[step.rank]
    here = bisect_left(numbers, step.number)
    # Evenly spaced on a log scale, since values explode in a few steps or creep up over thousands.
    back = {round(here ** (n / (_POINTS - 1))) for n in range(_POINTS)} if here else set()
    peaks: dict[object, dict[int, float]] = {site_of(entry): {} for entry in entries}
    for number in (numbers[here - distance] for distance in sorted(back, reverse=True)):
        for stretch in run.read_stretches(step.rank, number):
            for entry in stretch.entries:
                if (known := peaks.get(site_of(entry))) is not None and magnitude(entry):
                    known[number] = max(known.get(number, 0.0), magnitude(entry))
    found = []
    for entry in entries:
        known = peaks[site_of(entry)]
        if magnitude(entry):
            known[step.number] = magnitude(entry)
        if len(known) > 1:
            found.append(
                Growth(label(entry), tuple(f"step {n}" for n in known), (*known.values(),))
            )
    return max(found, key=_rise, default=None)


def _along(step: SortedStep, given: Entry | None) -> Growth | None:
    """Walk back from `given` through the tensors that were each at most half the one after."""
    if given is None:
        return None
    kind = "input_gradient" if given.kind in BACKWARD else "output"
    chain = [given]
    for entry in reversed(step.of[kind]):
        if entry.position < given.position and entry.model == given.model and _is_float(entry):
            if magnitude(entry) > magnitude(given):
                break
            chain += [entry] * (1 <= magnitude(entry) <= magnitude(chain[-1]) / 2)
    chain.reverse()
    spread = sorted({round(n * (len(chain) - 1) / (_POINTS - 1)) for n in range(_POINTS)})
    chain = [chain[at] for at in spread]
    growth = Growth(None, tuple(map(label, chain)), tuple(map(magnitude, chain)))
    return growth if len(chain) > 1 and is_overflow(given, None) else None


def _rise(growth: Growth) -> float:
    return max(growth.peaks[-2:]) / growth.peaks[0]


def _is_float(entry: Entry) -> bool:
    return family(entry.dtype or "") == "float"
