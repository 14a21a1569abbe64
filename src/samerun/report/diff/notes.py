"""How a comparison was made, and what to do next."""

import json
import shlex
from collections.abc import Iterator

from samerun.comparison.result import Comparison, Finding
from samerun.core.text import count, plain, short
from samerun.report.diff.lines import inquiry_notes
from samerun.report.wording import entry_name, lead_of

_SHOWN = 5


def notes(comparison: Comparison) -> Iterator[str]:
    """Yield what a reader needs to know beside the verdict."""
    counts, findings = comparison.counts, comparison.findings
    if comparison.shared_faults:
        yield from (f"Both runs have a fault {fault}." for fault in comparison.shared_faults)
        yield _command("health", comparison.candidate)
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
    if comparison.suggests_align:
        none = not counts["identical"] + counts["close"] + counts["different"]
        yield (
            "The runs have no entry name in common."
            if none
            else "The runs are not twins: much has another name or shape, and was not compared."
        ) + " To pair them by value:"
        yield _command(
            "diff",
            comparison.reference,
            comparison.candidate,
            "--align",
            *["--gather"] * comparison.gathered,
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
    noise = [found for found in findings if found.reason == "noise"]
    if noise and comparison.verdict != "different":
        amount = count(len(noise), "entry was", "entries were")
        yield f"{amount} set aside as rounding noise in a gradient, first {entry_name(noise[0])}."
    lead = lead_of(comparison) or next((f for f in findings if f.reason == "near_limit"), None)
    if comparison.inquiry:  # it has run the experiments that would be suggested
        yield from inquiry_notes(comparison)
        return
    if comparison.replayed:
        yield "This is a replay: each module is judged on the reference's inputs."
    elif (
        comparison.mixed_precision
        and not (comparison.alignment or "candidate" in comparison.not_torch)
        and not (comparison.horizon and comparison.horizon.reason != "near_limit")
    ):
        yield ("Across dtypes rounding builds up. A replay judges each module without it:")
        program = comparison.commands.get("candidate", ("SCRIPT",))
        words = ["-o", f"{comparison.candidate}-replay", "--replay", comparison.reference, *program]
        yield f"  samerun record {plain(shlex.join(words), 2000)}"
    yield from _to_settle(comparison)
    if lead is not None and lead.estimated:
        yield from _next_move(comparison, lead)


def _to_settle(comparison: Comparison) -> Iterator[str]:
    """Give the experiment that decides an inconclusive comparison."""
    if comparison.noise:
        yield f"Limits allow for the noise measured in {plain(shlex.join(comparison.noise))}."
    if (horizon := comparison.horizon) is None or horizon.finding.estimated:
        return
    reference, candidate = comparison.reference, comparison.candidate
    if horizon.reason == "near_limit" and "reference" in comparison.not_torch:
        yield "To settle it, compare the two programs in a higher precision, or give --rtol."
        return
    if horizon.reason != "near_limit" and (
        comparison.alignment or "candidate" in comparison.not_torch
    ):
        yield "To settle it, compare the two programs in float32."
        return
    if horizon.reason != "near_limit":
        if not comparison.replayed:
            program = comparison.commands.get("candidate", ("SCRIPT",))
            yield "To settle it, judge each module on the reference's inputs:"
            yield _command("record", "-o", f"{candidate}-replay", "--replay", reference, *program)
            yield _command("diff", reference, f"{candidate}-replay")
        return
    seed = len(comparison.noise) + 1
    noise = f"{reference}-noise{seed if seed > 1 else ''}"
    dither = ["--dither-seed", str(seed)] if seed > 1 else ["--dither"]
    yield "To settle it, measure the noise" + (
        " once more, or compare in float32:" if seed > 1 else ":"
    )
    yield _command(
        "record", "-o", noise, *dither, *comparison.commands.get("reference", ("SCRIPT",))
    )
    options = (word for run in (*comparison.noise, noise) for word in ("--noise", run))
    yield _command(
        "diff", reference, candidate, *options, *["--align"] * bool(comparison.alignment)
    )


def _command(*words: str) -> str:
    return f"  samerun {plain(shlex.join(words), 2000)}"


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
    first = lead.step - (lead.kind == "parameter" and lead.step > 0)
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
