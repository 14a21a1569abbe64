"""Whether a run may serve as the measure of another's noise."""

from collections.abc import Callable

from samerun.comparison.policy.limits import LIMITS
from samerun.comparison.result import Comparison
from samerun.core.run import Run
from samerun.core.text import plain


def noise_flaw(reference: Run, run: Run, compared: Callable[[], Comparison]) -> str | None:
    """Say why `run` is not the reference again with only other rounding, or return None."""
    if run.flat or run.replayed or reference.flat:
        return "it is a file or a replay"
    if run.world_size != reference.world_size or not all(
        run.has_step(rank, step) for rank, steps in reference.steps.items() for step in steps
    ):
        return "it has fewer steps, or other ranks"
    if run.cut_short:
        return f"it was cut short, as {run.why_cut_short}"
    comparison = compared()
    models = {table.id for table in reference.setup.tables if table.kind == "model"}
    for change in comparison.setup:
        weights = change.path.rpartition(".")[2] in ("hash", "values")
        if change.path.partition(".")[0] in models and not weights:
            return f"its {plain(change.path)} is another"
    culprit, first = comparison.culprit, comparison.first
    found = culprit.finding if culprit else first
    if found is None:
        return None
    excess = found.excess
    # Noise may be amplified beyond the usual limit, which is what a noise run is there to show.
    most = LIMITS.doubt if excess and excess.measure == "scale" else LIMITS.most_widening
    amplified = excess and excess.value <= most * excess.limit
    if amplified and not (culprit and culprit.cause in ("input", "parameter") and not culprit.step):
        return None
    what = (
        "it was given other data"
        if culprit and culprit.cause == "input"
        else "it is another program"
    )
    return f"{what}, as {plain(found.name)} shows in step {found.step}"
