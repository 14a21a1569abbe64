"""Turning the episodes of non-finite values on every rank into symptoms."""

from collections.abc import Iterator
from dataclasses import replace

from samerun.core.entry import WEIGHT_VALUE_KINDS, Entry
from samerun.core.run import Run
from samerun.core.text import count, short
from samerun.symptoms.births import BACKWARD, FORWARD, call_of, counts_of, entries_of_call
from samerun.symptoms.growth import (
    growth_towards,
    is_overflow,
    largest_given,
    largest_number,
    narrowest_dtype,
)
from samerun.symptoms.nonfinite import Episode
from samerun.symptoms.result import Phase, Symptom
from samerun.symptoms.steps import SortedStep, label, magnitude, symptom_at

_MOST = 20
"""How many different births of one rank are described. Each reads a few steps again."""


def nonfinite_symptoms(run: Run, episodes: dict[int, list[Episode]]) -> Iterator[Symptom]:
    """Yield a symptom for each place where non-finite values are born, on each rank."""
    for rank, own in episodes.items():
        peers = [
            episode
            for other, theirs in episodes.items()
            if other != rank and not {rank, other} & set(run.children)
            for episode in theirs
            if episode.is_fault
        ]
        places: dict[object, list[Episode]] = {}
        for episode in own:
            if not any(_is_caught_from(episode, peer) for peer in peers):
                birth = episode.birth
                place = birth.code, birth.entry.kind, episode.is_fault
                places.setdefault(place, []).append(episode)
        for alike in sorted(places.values(), key=lambda alike: not alike[0].is_fault)[:_MOST]:
            steps = sum(episode.last - episode.first + 1 for episode in alike)
            yield replace(_describe(run, rank, alike[0]), steps=steps)


def _is_caught_from(episode: Episode, peer: Episode) -> bool:
    """A collective hands one rank's NaN to the others, where it seems to be born later."""
    if peer.first < episode.first:
        return episode.first <= peer.last
    return peer.first == episode.first and _order(peer) < _order(episode)


def _order(episode: Episode) -> tuple[int, int]:
    entry = episode.birth.entry
    stages = (*FORWARD, "parameter", "loss", "value"), BACKWARD, ("parameter_gradient",)
    return next((n for n, kinds in enumerate(stages) if entry.kind in kinds), 3), entry.position


def _describe(run: Run, rank: int, episode: Episode) -> Symptom:
    entry, code = episode.birth.entry, episode.birth.code
    step = _stretch_with(run, rank, entry)
    phase, reason, cause = _origin(step, episode)
    reason = {"dropped": "harmless", "unsure": "harmless", "skipping": "skipping"}.get(
        episode.fate, reason
    )
    sentences = [
        f"{_capital(label(entry), entry)} holds {_contents(entry)}.",
        cause,
        _fate(episode),
    ]
    call = call_of(step, episode.birth)
    needed = entries_of_call(step, *call) if call else []
    model, module, number = call or (None, "", 0)
    symptom = symptom_at(
        entry, "nonfinite", "fault" if episode.is_fault else "note", phase, reason,
        " ".join(filter(None, sentences)), model=model, module=module, call=number,
        module_type=needed[0].module_type if needed else entry.module_type,
        kept=bool(needed) and all(e.full for e in needed),
    )  # fmt: skip
    if code is not None and entry.kind == "parameter" and episode.was_finite:
        symptom = _before_first_use(run, symptom)
    if episode.is_fault and reason not in ("weight", "masked"):
        symptom = replace(symptom, growth=growth_towards(run, step, episode.birth))
    return symptom


def _stretch_with(run: Run, rank: int, entry: Entry) -> SortedStep:
    stretches = run.read_stretches(rank, entry.step)
    found = next(s for s in stretches if any(e.position == entry.position for e in s.entries))
    return SortedStep(rank, entry.step, found.entries)


def _before_first_use(run: Run, symptom: Symptom) -> Symptom:
    """A weight is recorded as a step first uses it. If no optimizer was seen to leave it finite,
    the step before has changed it."""
    numbers = run.steps[symptom.rank]
    before = numbers[max(numbers.index(symptom.step) - 1, 0)]
    kinds = {
        entry.kind
        for stretch in run.read_stretches(symptom.rank, before)
        for entry in stretch.entries
        if (entry.model, entry.name) == (symptom.model, symptom.names[0])
    }
    by_hand = "parameter_gradient" in kinds and "update" not in kinds
    return replace(symptom, step=before, kept=False) if by_hand else symptom


def _origin(step: SortedStep, episode: Episode) -> tuple[Phase, str, str]:
    """Return the phase and reason of a birth, and a sentence on what its code was given."""
    entry, code, mask = episode.birth
    if entry.kind in ("update", "optimizer_state"):
        return "update", "optimizer", "The optimizer made that from a finite weight and gradient."
    if entry.kind == "optimizer_gradient":
        return "update", "clipping", "It was finite when the backward pass ended."
    if entry.kind in WEIGHT_VALUE_KINDS:
        if episode.was_finite:
            return "update", "outside", "It was finite before, and no recorded optimizer did that."
        return "forward", "weight", "It was so when the run first used it."
    backward = entry.kind in (*BACKWARD, "parameter_gradient")
    phase: Phase = "backward" if backward else "forward"
    if code is None and entry.kind == "input" and not _follows_a_model(step, entry):
        return phase, "data", "The script passed that in."
    if entry.kind == "value" and not step.of["output"]:
        return phase, "logged", ""
    who = "The script's own code" if code is None else "The module's own code"
    who += ", run backward," * backward
    given = largest_given(step, episode.birth)
    if mask is not None:
        reason = "masked" if (counts := counts_of(mask)) is None or counts.below else "computed"
        return phase, reason, f"{who} made that from {label(mask)}, which holds {_contents(mask)}."
    size = f" of up to {short(magnitude(given))}" if given else ""
    made = f"{who} made that from finite values{size}."
    if is_overflow(entry, given):
        dtype = narrowest_dtype(entry)
        return phase, "overflow", f"{made} {dtype} ends at {largest_number(dtype):.5g}."
    return phase, "derivative" if backward else "computed" if code else "loss", made


def _follows_a_model(step: SortedStep, entry: Entry) -> bool:
    """Whether the script may have computed an input from a trained model's result."""
    trained = {e.model for e in step.of["parameter"]}
    before = [e for e in step.of["output"] if e.position < entry.position and e.caller is None]
    return entry.model not in trained and any(e.model in trained for e in before)


def _fate(episode: Episode) -> str:
    reached, later = episode.reached, episode.last - episode.first
    if episode.fate == "unsure":
        return "A digest from an early release cannot tell NaN from a mask of -inf."
    if episode.fate == "dropped":
        return "It reached no loss and no weight."
    if episode.fate in ("skipping", "never_recovers"):
        first, last = (short(scale) for scale in episode.scales)
        return (
            f"The GradScaler skipped every step from here to the last, step {episode.last}, "
            f"while its scale went from {first} to {last}."
        )
    reach = "" if reached is episode.birth.entry else f"It reached {label(reached)}. "
    return (reach + f"It spoiled the next {count(later, 'step')} too." * bool(later)).strip()


def _contents(entry: Entry) -> str:
    assert entry.digest is not None
    counts, total = counts_of(entry), entry.digest.nonfinite
    kinds = [name for name, n in zip(("NaN", "+inf", "-inf"), counts or (), strict=False) if n]
    what = " and ".join(kinds) or "NaN or infinity"
    if entry.size == 1 or entry.kind == "optimizer_state":
        return what
    return f"{what} in {'all' if total >= entry.size else f'{total:,} of'} {entry.size:,} elements"


def _capital(text: str, entry: Entry) -> str:
    """A user's name keeps its case."""
    return text if text.endswith(entry.name) and " " not in text else text[0].upper() + text[1:]
