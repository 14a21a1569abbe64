"""The terminal report of `precision`."""

from collections.abc import Iterator

from samerun.comparison.result import Comparison, Finding
from samerun.core.text import count, plain, short
from samerun.report.wording import entry_name, module_label

_SHOWN = 5


def render_precision(result: Comparison) -> str:
    """Return the report that `samerun precision` prints."""
    lines = list(_faults(result) if result.faults else _without_fault(result))
    lines += [f"The {side} was cut short: {plain(why)}." for side, why in result.cut_short.items()]
    if result.not_covered:
        lines += ["Not covered", *(f"  {plain(s, 600)}" for s in result.not_covered)]
    return "\n".join(lines)


def _without_fault(result: Comparison) -> Iterator[str]:
    modules = count(sum(result.counts.values()), "module")
    if result.verdict == "identical":
        yield f"IDENTICAL: none of {modules} computes in half precision"
    elif result.verdict == "close":
        yield f"CLOSE: none of {modules} loses more than {result.precision} explains"
    else:
        yield "INCONCLUSIVE: no loss of precision found, but not every module could be judged"
    for found in result.findings[:1]:
        yield f"  The largest error is in {entry_name(found)}: {_error(found)}."


def _faults(result: Comparison) -> Iterator[str]:
    first = result.faults[0]
    yield f"DIFFERENT from float32: {result.precision} is not enough in {module_label(first)}"
    found = first.finding
    yield f"  On the same inputs and weights, {entry_name(found)} has {_error(found)}."
    for line in first.lines:
        yield f"    {plain(line.file, 120)}:{line.line}   {plain(line.text, 160)}".rstrip()
    if first.cause == "backward":
        yield "  Cure: compute this in float32. In float16, also scale the loss with a GradScaler."
    else:
        yield "  Cure: compute this in float32, with autocast off, and cast only its result."
    if others := result.faults[1:]:
        yield "Also, worst first"
    for fault in others[:_SHOWN]:
        place = "".join(f", at {plain(at.file, 120)}:{at.line}" for at in fault.lines[:1])
        yield f"  {module_label(fault)}, {fault.cause} pass: {_error(fault.finding)}{place}"
    if len(others) > _SHOWN:
        yield f"  and {len(others) - _SHOWN:,} more; --json lists them all"
    cleared = result.counts["identical"] + result.counts["close"]
    yield f"{count(cleared, 'other module stays', 'other modules stay')} within the limit."


def _error(found: Finding) -> str:
    if found.reason == "nonfinite":
        return "NaN or infinity that float32 does not give"
    about = "about " if found.estimated else ""
    return (
        f"a relative error of {about}{short(found.rel_l2 or 0)} (limit {short(found.limit or 0)})"
    )
