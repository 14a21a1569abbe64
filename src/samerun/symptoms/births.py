"""Following a NaN or an infinity back through one step, to the code that made it.

Each entry is made by one piece of code and handed to another: a module's own code, or the
script's. A value is born in the code that made it and was handed none like it.
"""

from collections.abc import Container
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from samerun.core.dtypes import family, widen
from samerun.core.entry import WEIGHT_VALUE_KINDS, Entry, view_to_measure
from samerun.symptoms.steps import Site, SortedStep, is_within, site_of

Code = tuple[str | None, str] | None
"""A model and a module's path, or None for the script."""

FORWARD = frozenset({"input", "output"})
BACKWARD = frozenset({"gradient", "input_gradient"})


class Counts(NamedTuple):
    """How many elements of a tensor are NaN, +inf and -inf."""

    nan: int
    above: int
    below: int


def counts_of(entry: Entry) -> Counts | None:
    """Count a tensor's non-finite elements. A digest from an early release cannot say."""
    assert entry.digest is not None
    if entry.digest.nonfinite_kinds is not None:
        return Counts(*entry.digest.nonfinite_kinds)
    if not entry.full or family(entry.dtype or "") != "float":
        return None
    values = widen(view_to_measure(entry))
    return Counts(*(int(test(values).sum()) for test in (np.isnan, np.isposinf, np.isneginf)))


def may_be_mask(entry: Entry) -> bool:
    """Whether all of a tensor's non-finite elements may be -inf, and it is no single number."""
    assert entry.digest is not None
    if entry.kind not in (*FORWARD, "value", *WEIGHT_VALUE_KINDS) or not entry.shape:
        return False
    if (counts := counts_of(entry)) is None:
        trained = entry.kind in WEIGHT_VALUE_KINDS and not entry.buffer
        return entry.digest.nonfinite < entry.size and not trained
    return not (counts.nan or counts.above)


def habit_of(entry: Entry) -> tuple[Site, bool]:
    """Return the key under which a harmless value is remembered. A mask does not excuse a NaN."""
    return site_of(entry), may_be_mask(entry)


def maker_of(entry: Entry) -> Code:
    """Return the code that computed an entry."""
    module = entry.caller if entry.kind in ("input", "gradient") else entry.module
    return None if module is None else (entry.model, module)


def taker_of(entry: Entry) -> Code:
    """Return the code that an entry was handed to."""
    module = entry.caller if entry.kind in ("output", "input_gradient") else entry.module
    return None if module is None else (entry.model, module)


class Birth(NamedTuple):
    """The first entry that holds a non-finite value, and the code that made it."""

    entry: Entry
    code: Code
    mask: Entry | None = None
    """A non-finite value that the code was given, and that is healthy by itself."""


class Tracer:
    """Finds births in one step. `habits` are the values that earlier steps showed to be harmless.

    Args:
        has_history: An earlier step did no harm, so a value that is no habit is new.
        filtered: The recording left entries out, and with them the paths between others.
    """

    def __init__(
        self, step: SortedStep, habits: Container[tuple[Site, bool]], *, has_history: bool,
        filtered: bool,
    ) -> None:  # fmt: skip
        self._step, self._habits = step, habits
        self._has_history, self._filtered = has_history, filtered

    @cached_property
    def _called(self) -> set[Code]:
        return {(e.model, e.module or "") for kind in FORWARD for e in self._step.of[kind]}

    @cached_property
    def _handed(self) -> dict[Code, list[Entry]]:
        """The non-finite values that each piece of code was given, in order."""
        handed: dict[Code, list[Entry]] = {}
        for entry in self._step.nonfinite:
            if entry.kind in FORWARD or entry.kind in BACKWARD:
                handed.setdefault(taker_of(entry), []).append(entry)
            elif entry.kind in ("parameter", "weight"):
                for user in self._users(entry):
                    handed.setdefault(user, []).append(entry)
        return handed

    def birth_of(self, entry: Entry) -> Birth:
        """Follow the non-finite values of `entry` back as far as they go."""
        birth = self._follow(entry)
        if self._has_history or self._filtered:  # it may have come by a path that was not recorded
            earliest = next(filter(self._is_new_flaw, self._step.nonfinite), entry)
            if earliest.position < birth.entry.position:
                return self._follow(earliest)
        return birth

    def _is_new_flaw(self, entry: Entry) -> bool:
        passed_on = entry.kind in FORWARD or entry.kind in BACKWARD
        return passed_on and not may_be_mask(entry) and habit_of(entry) not in self._habits

    def _follow(self, entry: Entry) -> Birth:
        if entry.kind in WEIGHT_VALUE_KINDS or entry.kind.startswith("optimizer"):
            return Birth(entry, maker_of(entry))
        seen = {entry.position}
        while True:
            code = self._users(entry)[0] if entry.kind == "parameter_gradient" else maker_of(entry)
            given = [e for e in self._given(entry) if e.position not in seen]
            sources = [e for e in given if self._passes_on(e, entry)]
            if not sources:
                return Birth(entry, code, next(reversed(given), None))
            entry = max(sources, key=partial(_nearness, entry))
            seen.add(entry.position)
            if entry.kind in WEIGHT_VALUE_KINDS:
                return Birth(entry, maker_of(entry))

    def _given(self, entry: Entry) -> list[Entry]:
        """Return the non-finite values that the code which made `entry` had at hand."""
        makers = self._users(entry) if entry.kind == "parameter_gradient" else [maker_of(entry)]
        handed = [e for code in makers for e in self._handed.get(code, ())]
        if entry.kind in BACKWARD or entry.kind == "parameter_gradient":
            own = entry.kind == "input_gradient"
            # Forward values count too: zero times NaN is NaN, so one that was dropped comes back.
            earlier = [e for e in handed if e.position < entry.position]
            other_call = (e for e in earlier if e.module == entry.module and e.call != entry.call)
            stale = {e.position for e in other_call if own and e.kind not in WEIGHT_VALUE_KINDS}
            return [e for e in earlier if e.position not in stale]
        start = self._end_of_previous_call(entry)
        # Weights that a module uses without calling their owner are recorded as it returns.
        return [
            e
            for e in handed
            if e.kind in WEIGHT_VALUE_KINDS
            or (e.kind in FORWARD and start < e.position < entry.position)
        ]

    def _end_of_previous_call(self, entry: Entry) -> int:
        code = maker_of(entry)
        ends = (
            e.position
            for e in (self._step.of["output"] if code else ())
            if (e.model, e.module) == code
            and e.position < entry.position
            and (entry.kind == "input" or e.call != entry.call)
        )
        return max(ends, default=-1)

    def _passes_on(self, source: Entry, result: Entry) -> bool:
        """Whether `result` is only where the values of `source` arrive."""
        assert source.digest is not None and result.digest is not None
        if _same_bytes(source, result):
            return True
        if habit_of(source) in self._habits:
            return False
        if not may_be_mask(source):
            return True
        if source.buffer or source.digest.low == source.digest.high:  # only 0 and -inf
            return False
        counts = counts_of(result)
        if counts is None or may_be_mask(result):
            return True
        if self._has_history and result.kind not in (*BACKWARD, "parameter_gradient"):
            return True
        # A softmax or a loss turns at most the masked elements into NaN. Code that spreads -inf
        # over other elements, or flips its sign, was never meant to take a mask.
        spread = result.digest.nonfinite > source.digest.nonfinite or (
            counts.above and result.shape
        )
        return bool(spread) and result.kind in (*FORWARD, "loss", "value")

    def _users(self, weight: Entry) -> list[Code]:
        """Return the calls that use a weight: its owners' or, for one that is never called, that of
        the nearest module above."""
        users: list[Code] = []
        for path in (weight.module or "", *(name.rpartition(".")[0] for name in weight.tied)):
            while path and (weight.model, path) not in self._called:
                path = path.rpartition(".")[0]
            users.append((weight.model, path))
        return users


def _nearness(result: Entry, source: Entry) -> tuple[bool, bool, bool, int]:
    """Rank the sources of a result. What a child took and dropped is earlier than what it gave."""
    is_weight = source.kind in WEIGHT_VALUE_KINDS
    return _same_bytes(source, result), source.kind in BACKWARD, not is_weight, source.position


def _same_bytes(one: Entry, other: Entry) -> bool:
    """Tensors that are NaN throughout are alike without being copies."""
    assert one.digest is not None and other.digest is not None
    return one.digest.hash == other.digest.hash and one.digest.nonfinite < one.size


def call_of(step: SortedStep, birth: Birth) -> tuple[str | None, str, int] | None:
    """Return the model, module and number of the call in which a value was born. For the script's
    own code, that is the outermost call which it was preparing, or had just made."""
    entry = birth.entry
    if birth.code is None:
        last = (
            e for e in step.of["output"][::-1] if e.caller is None and e.position < entry.position
        )
        beside = entry if entry.model is not None else next(last, None)
        return (beside.model, beside.module or "", beside.call) if beside else None
    model, module = birth.code
    if entry.module == module and (entry.kind in FORWARD or entry.kind in BACKWARD):
        return model, module, entry.call
    kinds = BACKWARD if entry.kind in (*BACKWARD, "parameter_gradient") else FORWARD
    handed = (
        e
        for e in reversed(step.entries)
        if e.kind in kinds and (e.model, e.module) == birth.code and e.position < entry.position
    )
    return model, module, next((e.call for e in handed), 0)


def entries_of_call(step: SortedStep, model: str | None, module: str, call: int) -> list[Entry]:
    """Return what it takes to run a call again: its inputs, outputs and weights. A call that was
    not recorded has none."""
    boundary = [
        e
        for e in (*step.of["input"], *step.of["output"])
        if (e.model, e.module, e.call) == (model, module, call)
    ]
    weights = [
        e
        for e in step.of["parameter"]
        if e.model == model and any(is_within(name, module) for name in (e.name, *e.tied))
    ]
    return boundary and boundary + weights
