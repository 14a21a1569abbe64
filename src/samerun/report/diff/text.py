"""The terminal report: one screen, with the answer on its first line."""

import math
from collections import Counter
from collections.abc import Iterator

from samerun.comparison.result import DIFFERENCES, Comparison, Culprit, Finding, Region
from samerun.core.description import Setup
from samerun.core.text import count, plain, short
from samerun.report.diff.lines import preface, source_lines
from samerun.report.diff.notes import notes
from samerun.report.diff.pairing import pairing
from samerun.report.health.precision import render_precision
from samerun.report.health.text import render_health
from samerun.report.setup_text import render_changes, render_setup
from samerun.report.wording import (
    change,
    difference,
    entry_name,
    error_size,
    is_ranked,
    lead_of,
    module_label,
    process_name,
)
from samerun.symptoms.result import Health

_SHOWN = 5
_FORWARD = ("input", "output", "value", "parameter")
_HORIZONS = {
    "near_limit": "There the error is too near its limit to clear or to blame: {how}.",
    "flipped": "There rounding has changed a discrete choice, such as a top-k or an argmax. "
    "What follows is no longer the same computation.",
    "drifted": "No call has added more than rounding, but the runs have now drifted too far apart "
    "to judge.",
}
_PHASES = {
    "input": "input data",
    "parameter": "initial weights",
    "forward": "forward pass",
    "backward": "backward pass",
    "update": "weight update",
    "structure": "model structure",
}


_UPDATES = {
    "settings": "In step {step} the optimizer had other settings for {name}",
    "gradient": "Backward agreed. In step {step} the optimizer got another gradient for {name}, "
    "as after other clipping or scaling",
    "state": "In step {step} the optimizer had another state for {name}, as after a bad resume",
    "rule": "In step {step} the optimizer got the same settings, state and gradient for {name}, "
    "and did something else",
    "outside": "In step {step} something other than an optimizer changed {name}",
}


def render_text(result: Comparison | Health | Setup) -> str:
    """Return the report that `samerun diff` or `samerun health` prints, or a setup's tables.

    Args:
        result: What `compare`, `health` or `describe` returned.

    Example:
        >>> print(samerun.render_text(samerun.assert_same([1, 2], [1, 2])))
        IDENTICAL: 2 entries match bit for bit
    """
    if isinstance(result, Health):
        return render_health(result)
    if isinstance(result, Setup):
        return "\n".join(render_setup(result))
    if result.precision is not None:
        return render_precision(result)
    sections = (preface, _answer, _why, faults, _others, _totals, _paired, notes, _not_covered)
    return "\n".join(line for section in sections for line in section(result))


def _why(comparison: Comparison) -> Iterator[str]:
    if comparison.setup:
        yield "Why, probably" if comparison.first else "The setup differs"
        yield from render_changes(comparison.setup)


def _paired(comparison: Comparison) -> Iterator[str]:
    if lines := list(pairing(comparison)):
        yield "Aligned"
        yield from (f"  {line}" for line in lines)


def _not_covered(comparison: Comparison) -> Iterator[str]:
    if comparison.not_covered:
        yield "Not covered"
        yield from (f"  {sentence}" for sentence in comparison.not_covered)


def _factor(factor: float) -> str:
    """Give a factor with three digits of its distance from 1."""
    digits = 3 - math.floor(math.log10(min(abs(factor - 1), 1.0) or 1.0))
    return f"{factor:.{max(digits, 5)}g}"


def _is_float32_rounding(found: Finding) -> bool:
    number = found.reference and found.reference.dtype == "float64" and not found.reference.shape
    return bool(number and found.limit and found.limit < 1e-9 < (found.rel_l2 or 0) < 1e-5)


def headline(comparison: Comparison) -> str:
    """Return the answer in one line, which starts with the verdict in capitals."""
    counts, culprit, lead = comparison.counts, comparison.culprit, lead_of(comparison)
    total = sum(counts.values())
    if lead is not None:
        rank = f", {process_name(comparison, lead.rank)}" if is_ranked(comparison) else ""
        start = f"DIFFERENT from step {(culprit or lead).step}{rank}"
        if culprit is None:
            return f"{start}, in {entry_name(lead)}"
        phase = _PHASES[culprit.cause]
        phase = "weights" if culprit.cause == "parameter" and culprit.step else phase
        return f"{start}, {phase}, in {module_label(culprit)}"
    if comparison.verdict == "different":
        return "DIFFERENT on another rank"
    if comparison.verdict == "identical":
        return f"IDENTICAL: {count(total, 'entry matches', 'entries match')} bit for bit"
    if comparison.verdict == "close":
        return f"CLOSE: {count(total, 'entry is', 'entries are')} within tolerance"
    if comparison.inquiry and comparison.inquiry.reference_differs_from_itself:
        return "INCONCLUSIVE: no difference was found that the candidate causes"
    if comparison.cut_short:
        return (
            "INCONCLUSIVE: no difference found, but the "
            f"{next(iter(comparison.cut_short))} was cut short"
        )
    if len(set(comparison.world_sizes.values())) > 1 and not comparison.gathered:
        return "INCONCLUSIVE: no difference found, but the runs have different numbers of ranks"
    if horizon := comparison.horizon:
        where = f"step {horizon.finding.step}, {entry_name(horizon.finding)}"
        return f"INCONCLUSIVE: cleared up to {where}"
    if comparison.alignment and comparison.alignment.doubts:
        return "INCONCLUSIVE: no difference found, but the runs could not be paired in full"
    if not counts["unchecked"] and total:
        return "INCONCLUSIVE: no difference found, but some of the work could not be seen"
    if not total:
        return "INCONCLUSIVE: there was nothing to compare"
    unchecked = count(counts["unchecked"], "entry", "entries")
    return f"INCONCLUSIVE: no difference found, but {unchecked} could not be judged"


def _answer(comparison: Comparison) -> Iterator[str]:
    yield headline(comparison)
    yield from (f"  {line}" for line in (*source_lines(comparison), *explanation(comparison)))


def explanation(comparison: Comparison) -> Iterator[str]:
    """Yield the sentences that back up the headline."""
    lead, culprit = lead_of(comparison), comparison.culprit
    doubts = comparison.alignment.doubts[:_SHOWN] if comparison.alignment else ()
    if lead is None and doubts:
        yield from doubts
        return
    if culprit and culprit.candidate_module not in (None, culprit.module):
        other = plain(culprit.candidate_module or "the model itself", 90)
        yield f"In the candidate, that is {other}."
    if lead is None:
        yield from _without_difference(comparison)
        return
    how = difference(lead)
    if comparison.across_ranks:
        yield f"This replica's {entry_name(lead)} is not the others': {how}."
    else:
        compared = not comparison.suggests_align
        yield f"{_story(culprit, compared)}: {how}." if culprit else f"{how[0].upper()}{how[1:]}."
    if lead.index is not None and lead.reference and lead.candidate:
        values = change(lead.reference.value, lead.candidate.value)
        yield f"Worst at {list(lead.index)}: {values}" if lead.index else f"Value: {values}"
    if where := _where(lead, comparison.region):
        yield where
    if (hint := comparison.hint) and hint.axes:
        yield f"It matches once its axes are permuted by {list(hint.axes)}, which --rename can do."
    elif hint and hint.shuffled is not None:
        what = {0: "rows", 1: "columns"}.get(hint.shuffled, f"slices along axis {hint.shuffled}")
        yield f"It is permuted: it has the same {what} in another order."
    elif hint and hint.factor is not None:
        yield f"It is the reference times a constant factor, {_factor(hint.factor)}."
    if lead.kind == "value" and _is_float32_rounding(lead):
        yield "A Python float is held to float64. Log the tensor, not its .item(), or give --rtol."
    if culprit and culprit.cause == "forward" and culprit.reason == "random":
        yield "It drew random numbers, from another generator state than the reference's."
    elif culprit and culprit.cause == "forward" and sum(culprit.draws) == 1:
        side = "reference" if culprit.draws[0] else "candidate"
        yield f"It drew random numbers only in the {side}."
    if culprit and culprit.reason == "overflow":
        yield "Its inputs are finite, and its result has left the range of its dtype."
    if comparison.across_ranks and culprit and culprit.cause == "update":
        yield (
            "They agreed before. Look for a skipped gradient sync, or "
            f"another update, in step {culprit.step - 1}."
        )
    first = comparison.first
    if culprit and first and lead.status == "unchecked":
        crossing = next(f for f in comparison.findings if f.status == "different")
        yield (
            "That is only a little over the limit. It is well over it at step "
            f"{crossing.step} in {entry_name(crossing)}."
        )
    elif culprit and first and first != lead and lead.kind != "optimizer_weight":
        yield f"Earlier, at step {first.step}, {entry_name(first)}: {difference(first)}."


def _story(culprit: Culprit, compared: bool) -> str:
    found = culprit.finding
    name = entry_name(found)
    if found.reason == "padding":
        return f"Only padded positions differ. {name}"
    if culprit.cause == "structure":
        return f"No number differs. {name}" if compared else f"Little could be compared. {name}"
    if culprit.cause == "input":
        return f"It was given other data. {name}"
    if culprit.reason == "tie":
        return f"Its weights are shared in one run only. {name}"
    if culprit.cause == "parameter":
        return f"It started with other weights. {name}"
    if culprit.cause == "update" and found.kind == "skipped":
        return f"In step {culprit.step - 1} a GradScaler found an overflow, and skipped the {name}"
    if culprit.cause == "update" and found.kind == "weight" and found.status != "different":
        return f"A model that is never called changes during training. {name}"
    if culprit.reason in _UPDATES:
        return _UPDATES[culprit.reason].format(step=culprit.step - 1, name=plain(found.name, 90))
    if culprit.reason == "recompute":
        return f"Under gradient checkpointing, the second forward pass is not the first. The {name}"
    if found.kind == "loss":
        return "The outputs agree. The loss at backward() does not"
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
    if horizon := comparison.horizon:
        yield _HORIZONS[horizon.reason].format(how=difference(horizon.finding))
    elif close:
        first, largest = close[0], max(close, key=lambda found: found.rel_l2 or 0)
        yield f"First inexact: step {first.step}, {entry_name(first)}, {difference(first)}."
        if largest is not first:
            yield (
                f"Largest error: step {largest.step}, {entry_name(largest)}, {difference(largest)}."
            )
        if scaled := next((f for f in close if f.scale and f.kind in _FORWARD), None):
            yield (
                f"At step {scaled.step}, {entry_name(scaled)} is the reference times a constant "
                f"factor, {_factor(scaled.scale or 1)}. A rounded constant can do that."
            )
        # A gradient that is zero in theory has a limit that says nothing about faults.
        judged = [f for f in close if f.kind in _FORWARD] or close
        if limits := sorted(f.limit for f in judged if f.limit and f.limit < 1):
            usual, most = short(limits[len(limits) // 2]), short(limits[-1])
            worst = f", or {most} where the limit was widest" if most != usual else ""
            hidden = f"A fault with a relative error under {usual} could have passed as rounding"
            yield f"{hidden}{worst}."
    elif not any(comparison.counts.values()) and comparison.across_ranks:
        yield "No two ranks hold the same weight of a watched model."
    elif not any(comparison.counts.values()):
        yield "Neither run has an entry. Call a torch module or samerun.log(), and check the globs."


def faults(comparison: Comparison) -> Iterator[str]:
    """Yield the quantised modules that lose most, and those of a replay that differ on their own,
    if there are several."""
    yield from quantised(comparison)
    if len(found := worst_first(comparison)) > 1:
        yield faults_title(comparison)
        yield from (f"  {fault_line(fault)}" for fault in found[: 2 * _SHOWN])
        if len(found) > 2 * _SHOWN:
            yield f"  and {len(found) - 2 * _SHOWN:,} more; --json lists them all"


def quantised(comparison: Comparison) -> Iterator[str]:
    """Yield the quantised modules that lose most."""
    if losses := comparison.losses:
        yield f"Of {count(len(losses), 'quantised module')}, these add the most relative error"
        for loss in losses[: 2 * _SHOWN]:
            about = "about " * loss.estimated
            yield f"  {plain(loss.module or loss.model, 80)}: {about}{short(loss.error)}"


def worst_first(comparison: Comparison) -> list[Culprit]:
    """Return a replay's faults by their error. Those with no number, such as a NaN, lead."""
    return sorted(comparison.faults, key=lambda fault: -error_size(fault.finding))


def faults_title(comparison: Comparison) -> str:
    """Return the heading of a replay's faults."""
    return f"{len(comparison.faults):,} modules differ on their own"


def fault_line(fault: Culprit) -> str:
    """Say where and how a module of a replay differs."""
    return f"{module_label(fault)}, {_PHASES[fault.cause]}: {difference(fault.finding)}"


def _others(comparison: Comparison) -> Iterator[str]:
    """Without a culprit each entry stands for itself, so the next few are worth a line."""
    lead = lead_of(comparison)
    if comparison.culprit is not None:
        return
    wanted = DIFFERENCES if lead else {"unchecked"}
    rest = [f for f in comparison.findings if f.status in wanted and f is not lead]
    rest = [found for found in rest if found.reason not in ("cut_short", "no_step", "horizon")]
    if rest:
        yield "Also" if lead else "Unchecked"
    for found in rest[:_SHOWN]:
        yield (
            f"  step {found.step}, "
            + f"{process_name(comparison, found.rank)}, " * is_ranked(comparison)
            + f"{entry_name(found)}: {difference(found)}"
        )
    if len(rest) > _SHOWN:
        yield f"  and {len(rest) - _SHOWN:,} more; --json lists them all"


def _totals(comparison: Comparison) -> Iterator[str]:
    counts, before = Counter(comparison.counts), Counter(comparison.before)
    if lead := lead_of(comparison):
        after = counts - before - Counter([lead.status])
        close = f" and {before['close']:,} close" if before["close"] else ""
        if comparison.stopped:
            yield (
                f"{before['identical']:,} identical{close} before it. The comparison stopped there."
            )
            return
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
