"""The faults that two runs share, which no comparison of the two can show."""

from dataclasses import replace

from samerun.comparison.result import Comparison
from samerun.storage.opening import is_recorded, open_run

_SHOWN = 3


def with_shared_faults(comparison: Comparison) -> Comparison:
    """Return the comparison with its `shared_faults`. Its verdict stays as it is."""
    if comparison.replayed or not all(
        map(is_recorded, (comparison.reference, comparison.candidate))
    ):
        return comparison
    # A diff of files starts sooner without these.
    from samerun.report.health.text import blocks
    from samerun.symptoms.examine import examine
    from samerun.symptoms.result import Symptom

    last = comparison.first.step if comparison.stopped and comparison.first else None
    known = examine(open_run(comparison.reference), last_step=last, with_history=False).faults
    if not known:  # the usual case, which spares reading the candidate
        return comparison
    own = examine(open_run(comparison.candidate), last_step=last, with_history=False)
    # Runs with other names for their modules have the step and the phase to go by.
    renamed = bool(comparison.rename or comparison.alignment)

    def key(fault: Symptom) -> object:
        return fault.kind, (fault.step, fault.phase) if renamed else (fault.model, fault.module)

    places = set(map(key, known))
    shared = blocks(replace(own, symptoms=tuple(f for f in own.faults if key(f) in places)))
    return replace(comparison, shared_faults=tuple(block.title for block in shared[:_SHOWN]))
