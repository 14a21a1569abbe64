"""The terminal report: one screen, with the answer on its first line."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator

from samerun.comparison.result import DIFFERENCES, Comparison, Culprit, Finding, Region
from samerun.report.setup_text import render_changes, render_setup
from samerun.report.wording import change, count, difference, entry_name, plain, short
from samerun.store.description import Setup

_SHOWN = 5
_PHASES = {
    "input": "input data",
    "parameter": "initial weights",
    "forward": "forward pass",
    "backward": "backward pass",
    "update": "weight update",
    "structure": "model structure",
}


def render_text(result: Comparison | Setup) -> str:
    """Return the report that `samerun diff` prints, or a setup's tables."""
    if isinstance(result, Setup):
        return "\n".join(render_setup(result))
    sections = (_answer, _why, _others, _totals, notes)
    return "\n".join(line for section in sections for line in section(result))


def _why(comparison: Comparison) -> Iterator[str]:
    if comparison.setup:
        yield "Why, probably" if comparison.first else "The setup differs"
        yield from render_changes(comparison.setup)


def lead_of(comparison: Comparison) -> Finding | None:
    """Return the finding that a report leads with."""
    return comparison.culprit.finding if comparison.culprit else comparison.first


def headline(comparison: Comparison) -> str:
    """Return the answer in one line, which starts with the verdict in capitals."""
    counts, culprit, lead = comparison.counts, comparison.culprit, lead_of(comparison)
    total = sum(counts.values())
    if lead is not None:
        rank = f", rank {lead.rank}" if any(f.rank for f in comparison.findings) else ""
        start = f"DIFFERENT from step {lead.step}{rank}"
        if culprit is None:
            return f"{start}, in {entry_name(lead)}"
        phase = _PHASES[culprit.cause]
        phase = "weights" if culprit.cause == "parameter" and culprit.step else phase
        return f"{start}, {phase}, in {_module(culprit)}"
    if comparison.verdict == "identical":
        return f"IDENTICAL: {count(total, 'entry matches', 'entries match')} bit for bit"
    if comparison.verdict == "close":
        return f"CLOSE: {count(total, 'entry is', 'entries are')} within tolerance"
    if comparison.cut_short:
        return (
            "INCONCLUSIVE: no difference found, but the "
            f"{next(iter(comparison.cut_short))} was cut short"
        )
    if not total:
        return "INCONCLUSIVE: there was nothing to compare"
    unchecked = count(counts["unchecked"], "entry", "entries")
    return f"INCONCLUSIVE: no difference found, but {unchecked} could not be judged"


def _module(culprit: Culprit) -> str:
    name = culprit.module or culprit.model
    if culprit.module and culprit.model != "model":
        name = f"{culprit.model}: {name}"
    kind = culprit.module_type
    return plain(name, 90) + (f" ({plain(kind, 40)})" if kind and kind != name else "")


def _answer(comparison: Comparison) -> Iterator[str]:
    yield headline(comparison)
    yield from (f"  {line}" for line in explanation(comparison))


def explanation(comparison: Comparison) -> Iterator[str]:
    """Yield the sentences that back up the headline."""
    lead, culprit = lead_of(comparison), comparison.culprit
    if lead is None:
        yield from _without_difference(comparison)
        return
    how = difference(lead)
    yield f"{_story(culprit)}: {how}." if culprit else f"{how[0].upper()}{how[1:]}."
    if lead.index is not None and lead.reference and lead.candidate:
        values = change(lead.reference.value, lead.candidate.value)
        yield f"Worst at {list(lead.index)}: {values}" if lead.index else f"Value: {values}"
    if where := _where(lead, comparison.region):
        yield where
    if (hint := comparison.hint) and hint.axes:
        yield f"It matches once its axes are permuted by {list(hint.axes)}, which --rename can do."
    elif hint:
        yield f"It is the reference times a constant factor, {hint.factor:.5g}."
    first = comparison.first
    if culprit and first and lead.status == "close":
        crossing = next(f for f in comparison.findings if f.status == "different")
        yield (
            "The error jumps here, and passes the limit at step "
            f"{crossing.step} in {entry_name(crossing)}."
        )
    elif culprit and first and first != lead:
        yield f"Earlier, at step {first.step}, {entry_name(first)}: {difference(first)}."


def _story(culprit: Culprit) -> str:
    found = culprit.finding
    name = entry_name(found)
    if found.reason == "padding":
        return f"Only padded positions differ. {name}"
    if culprit.cause == "structure":
        return f"No number differs. {name}"
    if culprit.cause == "input":
        return f"It was given other data. {name}"
    if culprit.cause == "parameter":
        return f"It started with other weights. {name}"
    if culprit.cause == "update":
        return f"All agreed in step {culprit.step - 1}. After that step's update, {name} does not"
    if found.kind == "input":
        return f"Its own code passes something else on. {name}"
    if found.kind == "gradient" and found.module == culprit.module:
        return f"The forward pass agrees. What comes back from outside it, {name}, does not"
    if culprit.cause == "backward":
        return f"The gradient that reaches it agrees. The {name} does not"
    output = "Its output" if found.name.endswith("output") and not found.call else name
    parts = {"inputs": culprit.inputs, "weights": culprit.weights}
    agreeing = {part: status for part, status in parts.items() if status in ("identical", "close")}
    if not agreeing:
        return f"{output} differs"
    if set(agreeing.values()) == {"identical"}:
        return f"Its {' and '.join(agreeing)} are identical. {output} is not"
    return f"Its {' and '.join(agreeing)} agree. {output} does not"


def _where(found: Finding, region: Region | None) -> str | None:
    if region is None or found.reference is None or not found.mismatches:
        return None
    shape = found.reference.shape
    elements = math.prod(shape)
    if elements == 1:
        return None
    share = f"{found.mismatches:,} of {elements:,} elements"
    fixed = [axis for axis, at in enumerate(region.index) if at is not None]
    if not fixed:
        return (
            f"The error is {'everywhere' if found.mismatches > elements / 2 else 'scattered'}: "
            f"{share}."
        )
    spot = ", ".join(":" if at is None else str(at) for at in region.index)
    place = "slice"
    if len(fixed) == sum(length > 1 for length in shape):
        place = "element"
    elif fixed == [len(shape) - 1]:
        place = "column"
    elif fixed == [0]:
        place = "row" if found.kind.startswith("parameter") else "sample"
    return f"The error sits in one {place}, [{spot}] of {list(shape)}; {share} differ."


def _without_difference(comparison: Comparison) -> Iterator[str]:
    close = [f for f in comparison.findings if f.status == "close" and f.reason != "noise"]
    if close:
        first, largest = close[0], max(close, key=lambda found: found.rel_l2 or 0)
        yield f"First inexact: step {first.step}, {entry_name(first)}, {difference(first)}."
        if largest is not first:
            yield (
                f"Largest error: step {largest.step}, {entry_name(largest)}, {difference(largest)}."
            )
        if limits := [found.limit for found in close if found.limit]:
            yield (
                f"A fault with a relative error under {short(max(limits))} "
                "could have passed as rounding."
            )
    elif not any(comparison.counts.values()):
        yield "Neither run has an entry. Call a torch module or samerun.log(), and check the globs."


def _others(comparison: Comparison) -> Iterator[str]:
    """Without a culprit each entry stands for itself, so the next few are worth a line."""
    lead = lead_of(comparison)
    if len(faults := comparison.faults) > 1:
        yield f"{len(faults):,} modules differ on their own"
        for fault in faults[: 2 * _SHOWN]:
            yield f"  {_module(fault)}, {_PHASES[fault.cause]}: {difference(fault.finding)}"
        if len(faults) > 2 * _SHOWN:
            yield f"  and {len(faults) - 2 * _SHOWN:,} more; --json lists them all"
    if comparison.culprit is not None:
        return
    wanted = DIFFERENCES if lead else {"unchecked"}
    rest = [f for f in comparison.findings if f.status in wanted and f is not lead]
    rest = [found for found in rest if found.reason != "cut_short"]
    if rest:
        yield "Also" if lead else "Unchecked"
    for found in rest[:_SHOWN]:
        yield f"  step {found.step}, {entry_name(found)}: {difference(found)}"
    if len(rest) > _SHOWN:
        yield f"  and {len(rest) - _SHOWN:,} more; --json lists them all"


def _totals(comparison: Comparison) -> Iterator[str]:
    counts, before = Counter(comparison.counts), Counter(comparison.before)
    if lead := lead_of(comparison):
        after = counts - before - Counter([lead.status])
        close = f" and {before['close']:,} close" if before["close"] else ""
        parts = [
            f"{before['identical']:,} identical{close} before it",
            f"{after['different']:,} differ after it",
            *(f"{counts[status]:,} {status}" for status in ("missing", "extra") if counts[status]),
        ]
    elif comparison.findings:
        parts = [f"{counts['identical']:,} identical", f"{counts['close']:,} close"]
    else:
        return
    yield f"{', '.join(parts)}, {counts['unchecked']:,} unchecked."


def notes(comparison: Comparison) -> Iterator[str]:
    """Yield what the verdict does not cover."""
    counts, findings = comparison.counts, comparison.findings
    for side, reason in comparison.cut_short.items():
        yield f"The {side} was cut short: {plain(reason)}."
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
    for side, path in (("reference", comparison.reference), ("candidate", comparison.candidate)):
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
            yield f"  {plain(shlex.join(words), 2000)}"
        else:
            yield (
                f"  samerun.record({plain(repr(folder), 2000)}, steps=range({first}, "
                f"{lead.step + 1}))  # or --steps {first}:{lead.step + 1}"
            )


def _unobserved(comparison: Comparison) -> Iterator[str]:
    reasons = {
        "compiled": "inside compiled code (--eager looks inside)",
        "not_called": "never called",
        "outside": "called but not part of the model",
        "not_data": "not data",
        "none": "None in one run",
    }
    for reason, text in reasons.items():
        items = [item for item in comparison.unobserved if item.reason == reason]
        if items:
            runs = {item.run for item in items}
            where = f" in the {items[0].run}" if len(runs) == 1 and "both" not in runs else ""
            more = f" and {len(items) - 1:,} more" if len(items) > 1 else ""
            yield f"Unobserved{where}, {text}: {plain(items[0].name or items[0].model, 60)}{more}."
