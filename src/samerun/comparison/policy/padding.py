"""Telling differences at padded positions, which kernels fill as they please, from the rest."""

from samerun.comparison.measure import kernel
from samerun.comparison.measure.errors import merge
from samerun.comparison.policy.limits import LIMITS, Tolerance
from samerun.comparison.policy.outcome import Outcome
from samerun.core.dtypes import Array

Masks = dict[str | None, list[Array]]
"""The attention masks that each model has been given so far in a step."""

_ACTIVATIONS = ("input", "output", "gradient", "input_gradient")


def mark_padding(pairs: list[Outcome], rule: Tolerance, masks: Masks) -> None:
    """Give the reason `padding` to what differs only where the model's attention mask is zero."""
    for at, pair in enumerate(pairs):
        entry, found = pair.entry, pair.finding
        if (
            entry.kind == "input"
            and entry.caller is None
            and entry.name.endswith("input.attention_mask")
        ):
            if found is None and len(entry.shape) == 2 and entry.full:
                masks.setdefault(entry.model, []).append(entry.source.view(entry) != 0)
            continue
        if not (
            found
            and found.status == "different"
            and found.mismatches
            and entry.kind in _ACTIVATIONS
        ):
            continue
        known = masks.get(entry.model, [])
        real = known[min(entry.call, len(known) - 1)] if known else None
        if real is None or real.all() or not real.any() or entry.shape[:1] != real.shape[:1]:
            continue
        # A cache keeps its heads before its positions.
        axis = 2 if entry.holder and entry.shape[2:3] == real.shape[1:] else 1
        if entry.shape[axis : axis + 1] != real.shape[1:]:
            continue
        assert pair.reference is not None and pair.candidate is not None
        r, c = (
            side.source.view(side).swapaxes(1, axis) for side in (pair.reference, pair.candidate)
        )
        samples = [
            kernel.measure(r[n][keep], c[n][keep], rule.bounds) for n, keep in enumerate(real)
        ]
        rest = merge(samples)
        most = found.limit and found.limit * LIMITS.row * LIMITS.row
        if rest.within(found.limit, most) if found.limit is not None else not rest.mismatches:
            pairs[at] = pair.revised(reason="padding")
