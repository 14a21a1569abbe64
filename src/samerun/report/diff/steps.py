"""The largest error in each step, as the data of a chart."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from samerun.comparison.result import Comparison, Finding
from samerun.core.entry import GRADIENT_KINDS, WEIGHT_VALUE_KINDS
from samerun.report.diff.rows import is_one_sided, number
from samerun.report.wording import error_size

MOST_COLUMNS = 400
GROUPS = ("activations", "gradients", "weights", "logged", "loss")
_GROUP_OF = {
    **dict.fromkeys(("input", "output", "recomputed"), 0),
    **dict.fromkeys(GRADIENT_KINDS, 1),
    **dict.fromkeys(WEIGHT_VALUE_KINDS, 2),
    "value": 3,
    "loss": 4,
}


def step_chart(
    comparison: Comparison, steps: list[int], findings: Mapping[int, Sequence[Finding]]
) -> dict[str, Any]:
    """Return columns of one or more steps each. A group with no figure in a column has None
    there, which is not zero: its entries may be absent, or set aside.

    Steps at either end that only one run has would squeeze the rest, and are left off.
    """
    shared = [at for at, step in enumerate(steps) if not is_one_sided(findings.get(step, ()))]
    start, end = (shared[0], shared[-1] + 1) if shared else (0, 0)
    drawn = steps[start:end]
    width = max(math.ceil(len(drawn) / MOST_COLUMNS), 1)
    stretches = (drawn[at : at + width] for at in range(0, len(drawn), width))
    # After a fault, weights that are set aside have really moved apart.
    drifted = comparison.verdict == "different"
    return {
        "groups": GROUPS,
        "columns": [_column(stretch, findings, drifted) for stretch in stretches],
        "shared": len(shared),
        "off": [_span(part) for part in (steps[:start], steps[end:]) if part],
    }


def _column(
    steps: list[int], findings: Mapping[int, Sequence[Finding]], drifted: bool
) -> dict[str, Any]:
    largest: list[float | None] = [None] * len(GROUPS)
    unequal = [step for step in steps if findings.get(step)]
    no_figure = False
    for found in (found for step in unequal for found in findings[step]):
        error, group = error_size(found), _GROUP_OF.get(found.kind)
        if found.reason == "noise" and not (drifted and found.kind in WEIGHT_VALUE_KINDS):
            continue
        if group is None or error == math.inf:
            no_figure = True
        else:
            largest[group] = max(largest[group] or 0.0, error)
    return {
        "steps": (steps[0], steps[-1]),
        "at": (unequal or steps)[0],
        "equal": not unequal,
        "noFigure": no_figure,
        "errors": [*map(number, largest)],
    }


def _span(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
