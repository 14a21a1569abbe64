"""What a verdict does not cover, and what to do next."""

import json
import shlex
from collections.abc import Iterator

from samerun.comparison.result import Comparison, Finding
from samerun.report.wording import count, entry_name, lead_of, plain, short

UNOBSERVED = {
    "compiled": "inside compiled code (--eager looks inside)",
    "not_called": "never called",
    "outside": "called but not part of the model",
    "not_data": "not data",
    "none": "None in one run",
}
_SHOWN = 5


def notes(comparison: Comparison) -> Iterator[str]:
    """Yield what the verdict does not cover."""
    counts, findings = comparison.counts, comparison.findings
    for side, reason in comparison.cut_short.items():
        yield f"The {side} was cut short: {plain(reason)}."
    if any(reason.startswith("it holds no data (rank") for reason in comparison.cut_short.values()):
        yield "If only one rank is meant to record, pass --alone (per_rank=False) when recording."
    if len(set(comparison.world_sizes.values())) > 1:
        one, other = (comparison.world_sizes[side] for side in ("reference", "candidate"))
        how = (
            "Each is compared as one process."
            if comparison.gathered
            else "--gather compares each as one process."
        )
        yield f"The reference has {count(one, 'rank')} and the candidate {other:,}. {how}"
    if (
        counts["missing"]
        and counts["extra"]
        and not counts["identical"] + counts["close"] + counts["different"]
    ):
        yield (
            "The runs have no entry name in common. --rename FILE maps one's names to the other's."
        )
    if rules := list(comparison.suggested_rename.items()):
        yield "Suggested --rename" + (" (--json has all of it):" if len(rules) > _SHOWN else ":")
        yield from (
            f"  {plain(json.dumps(old))}: {plain(json.dumps(new))}" for old, new in rules[:_SHOWN]
        )
    if padded := sum(found.reason == "padding" for found in findings):
        everywhere = padded == counts["different"]
        where = "" if everywhere else f" in {count(padded, 'entry', 'entries')}"
        yield f"Only padded positions, where the attention mask is 0, differ{where}."
    if comparison.rtol is not None or comparison.atol is not None:
        yield f"Tolerance: rtol {short(comparison.rtol or 0)}, atol {short(comparison.atol or 0)}."
    if comparison.ignore:
        yield f"Ignored: {plain(shlex.join(comparison.ignore))}"
    if noise := [found for found in findings if found.reason == "noise"]:
        amount = count(len(noise), "entry was", "entries were")
        yield f"{amount} set aside as rounding noise in a gradient, first {entry_name(noise[0])}."
    lead = lead_of(comparison) or next((f for f in findings if f.reason == "near_limit"), None)
    if comparison.replayed:
        yield "This is a replay: each module is judged on the reference's inputs."
    elif comparison.mixed_precision:
        yield (
            "Across dtypes rounding builds up, and this diff cannot "
            "tell it from a bug. A replay can:"
        )
        program = comparison.commands.get("candidate", ("SCRIPT",))
        words = ["-o", f"{comparison.candidate}-replay", "--replay", comparison.reference, *program]
        yield f"  samerun record {plain(shlex.join(words), 2000)}"
    if comparison.later_steps:
        yield (
            "A file pairs with a run's first step: "
            f"{count(comparison.later_steps, 'later step')} left out."
        )
    if comparison.start:
        yield f"Compared from step {comparison.start}, where a run was resumed."
    if lead is not None and lead.estimated:
        yield from _next_move(comparison, lead)
    elif lead is None and any(found.estimated for found in findings):
        yield (
            "Some errors are estimated from digests, which can miss a few slightly wrong elements."
        )
    yield from _unobserved(comparison)


def _next_move(comparison: Comparison, lead: Finding) -> Iterator[str]:
    """Say how the error grows, and how to record in full the step that digests have found."""
    worst: dict[int, float] = {}
    for found in comparison.findings:
        if found.kind in ("output", "value") and found.step >= lead.step and found.rel_l2:
            worst[found.step] = max(worst.get(found.step, 0.0), found.rel_l2)
    if len(worst) > 1:
        steps = list(worst)
        shown = sorted({steps[min(n, len(steps) - 1)] for n in (0, 1, 10, 100, len(steps))})
        yield "Largest error by step: " + ", ".join(f"{n}: {short(worst[n])}" for n in shown) + "."
    # An update shows in the weights of the step after the one that made it.
    first = lead.step - bool(comparison.culprit and comparison.culprit.cause == "update")
    yield "This rests on digests. To see the elements, record that step of each run in full:"
    sides = [("reference", comparison.reference), ("candidate", comparison.candidate)]
    for side, path in sides[: 1 if comparison.across_ranks else 2]:
        folder = f"{path}-step{lead.step}"
        if side in comparison.commands:
            words = [
                "samerun",
                "record",
                "-o",
                folder,
                "--steps",
                f"{first}:{lead.step + 1}",
                *comparison.commands[side],
            ]
            launcher = "torchrun ... -m " * (comparison.world_sizes.get(side, 1) > 1)
            yield f"  {launcher}{plain(shlex.join(words), 2000)}"
        else:
            yield (
                f"  samerun.record({plain(repr(folder), 2000)}, steps=range({first}, "
                f"{lead.step + 1}))  # or --steps {first}:{lead.step + 1}"
            )


def _unobserved(comparison: Comparison) -> Iterator[str]:
    for reason, text in UNOBSERVED.items():
        items = [item for item in comparison.unobserved if item.reason == reason]
        if items:
            runs = {item.run for item in items}
            where = f" in the {items[0].run}" if len(runs) == 1 and "both" not in runs else ""
            more = f" and {len(items) - 1:,} more" if len(items) > 1 else ""
            yield f"Unobserved{where}, {text}: {plain(items[0].name or items[0].model, 60)}{more}."
