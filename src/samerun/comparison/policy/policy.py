"""Deciding a whole step: each pair, and then what depends on the pairs before it."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from samerun.comparison.align.alignment import Alignment, Pair
from samerun.comparison.measure.measurement import Measurement
from samerun.comparison.policy.decide import decide, decide_unpaired
from samerun.comparison.policy.limits import Tolerance
from samerun.comparison.policy.noise import Noise
from samerun.comparison.policy.outcome import Outcome
from samerun.comparison.policy.padding import Masks, mark_padding
from samerun.comparison.policy.unobserved import observed
from samerun.core.run import Step


class Policy:
    """Turns measurements into outcomes, and remembers what later steps need."""

    def __init__(self, rule: Tolerance, replayed: bool) -> None:
        self._rule, self._replayed = rule, replayed
        self.same_gradients = True
        """Whether every parameter's gradient has matched bit for bit so far."""
        self._masks: dict[int, Masks] = defaultdict(dict)
        self._noise: dict[int, Noise] = defaultdict(Noise)

    def decide(self, aligned: Alignment, measured: Sequence[Measurement | None]) -> list[Outcome]:
        """Return the outcomes of a step, or of its next stretch."""
        rank, reference, candidate, pairs = aligned
        outcomes = [self._outcome(*one, aligned) for one in zip(pairs, measured, strict=True)]
        if self._rule.default:
            self._noise[rank].set_aside(outcomes)
        if reference.unobserved or candidate.unobserved:
            outcomes = list(observed(outcomes, reference, candidate))
        mark_padding(outcomes, self._rule, self._masks[rank])
        return [_if_replayed(o, reference) for o in outcomes] if self._replayed else outcomes

    def next_step(self) -> None:
        """Forget what holds within one step only."""
        self._masks.clear()
        for noise in self._noise.values():
            noise.next_step()

    def _outcome(self, pair: Pair, measured: Measurement | None, aligned: Alignment) -> Outcome:
        r, c, entry = pair.reference, pair.candidate, pair.entry
        if r is None or c is None:
            lacking = aligned.reference if r is None else aligned.candidate
            found = decide_unpaired(entry, lacking, extra=r is None)
            return Outcome(r, c, entry, pair.position, found)
        # Gradients that match bit for bit bring no error into the weights, whatever their dtype.
        if entry.kind == "parameter" and self.same_gradients and not (entry.buffer or entry.call):
            r, c = structs.replace(r, precision=None), structs.replace(c, precision=None)
        return Outcome(r, c, entry, pair.position, decide(r, c, measured, self._rule))


def _if_replayed(outcome: Outcome, reference: Step) -> Outcome:
    """Without the reference's tensor, a boundary carries the error of all that came before it."""
    own, found = outcome.reference, outcome.finding
    unfollowed = (reference.whole and not reference.entries) or (
        own and not own.full and own.kind != "parameter"
    )
    if found and unfollowed and found.reason not in ("gap", "cut_short", "shape", "dtype"):
        return outcome.revised(status="unchecked", reason="not_replayed")
    return outcome
