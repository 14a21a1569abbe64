"""How numbers and names read in every report."""

import math
import shlex
from collections.abc import Sequence
from itertools import takewhile

from samerun.comparison.result import Comparison, Culprit, Finding, Side, Value
from samerun.core.entry import HOLE
from samerun.core.text import plain, short

KINDS = {
    "gradient": "gradient of ",
    "input_gradient": "gradient of ",
    "parameter_gradient": "gradient of ",
    "optimizer_gradient": "optimizer's gradient of ",
    "optimizer_state": "optimizer's state for ",
    "settings": "optimizer's settings for ",
    "update": "update of ",
    "recomputed": "recomputed ",
}


def change(before: Value, after: Value) -> str:
    """Give two values with just enough digits to tell them apart."""
    if isinstance(before, float) and isinstance(after, float):
        digits = next((n for n in range(4, 17) if f"{before:.{n}g}" != f"{after:.{n}g}"), 16) + 1
        return f"{before:.{digits}g} -> {after:.{digits}g}"
    return f"{plain(str(before), 60)} -> {plain(str(after), 60)}"


def size(amount: float) -> str:
    """Give a number of bytes, as in 1.5 GB."""
    for unit in ("B", "KB", "MB", "GB"):
        if amount < 1024:
            return f"{amount:.0f} B" if unit == "B" else f"{amount:.1f} {unit}"
        amount /= 1024
    return f"{amount:.1f} TB"


def command_line(words: Sequence[str]) -> str:
    """Give a run's command as it was typed. That of `record --exec` is one word after the flag."""
    return plain(words[1] if len(words) == 2 and words[0] == "--exec" else shlex.join(words), 400)


def lead_of(comparison: Comparison) -> Finding | None:
    """Return the finding that a report leads with."""
    return comparison.culprit.finding if comparison.culprit else comparison.first


def error_size(found: Finding) -> float:
    """Return the relative error to draw or rank a finding by: infinite where there is no number,
    and that of the worst element where only that is over the limit."""
    if found.rel_l2 is None or math.isnan(found.rel_l2):
        return math.inf
    by_element = found.status == "different" and found.rel_l2 <= (found.limit or 0)
    return max(found.rel_l2, found.rel_max or 0) if by_element else found.rel_l2


def is_ranked(comparison: Comparison) -> bool:
    """Whether a finding's rank is worth naming. In a gathered run, rank 0 stands for them all."""
    if comparison.gathered:
        return bool((lead := lead_of(comparison)) and lead.rank)
    return max(comparison.world_sizes.values(), default=1) > 1 or bool(comparison.children)


def process_name(comparison: Comparison, rank: int) -> str:
    """Name a rank, as in "rank 3" or "child process 1"."""
    if rank in comparison.children:
        return f"child process {comparison.children.index(rank) + 1}"
    return f"rank {rank}" if max(comparison.world_sizes.values(), default=1) > 1 else "main process"


def entry_name(found: Finding) -> str:
    """Name a finding's entry, as in "gradient of fc.output (call 1)"."""
    call = f" (call {found.call})" if found.call else ""
    return f"{KINDS.get(found.kind, '')}{plain(found.name, 90)}{call}"


def holds(side: Side | None) -> str:
    """Say what one run has for an entry, as in float32[4, 8]."""
    if side is None:
        return "nothing"
    return f"{side.dtype}{list(side.shape)}" if side.dtype else plain(str(side.value), 60)


def difference(found: Finding) -> str:
    """Say in a few words how an entry differs."""
    reference, candidate = found.reference, found.candidate
    if found.reason == "not_replayed":
        return "the reference has no tensor to replay here"
    if found.reason == "cut_short":
        return f"the {'candidate' if candidate is None else 'reference'} did not get this far"
    if found.reason == "horizon":
        return "past the point where the runs parted"
    if found.name == HOLE and (side := reference or candidate):
        return f"not captured ({plain(str(side.value), 120)})"
    if reference is None or candidate is None:
        whole = ", as is all of this step" if found.reason == "no_step" else ""
        return f"only in the {'reference' if candidate is None else 'candidate'}{whole}"
    if found.reason == "gap" and reference and candidate:
        if reference.dtype and candidate.dtype:
            return "its NaNs and infinities cannot be checked against an earlier samerun's digest"
        gap = reference if reference.dtype is None and reference.value else candidate
        return f"not captured ({plain(str(gap.value), 120)})"
    if found.reason in ("shape", "dtype", "constant", "tie"):
        hint = _way_out(found) if reference.dtype is candidate.dtype is None else ""
        return f"{' -> '.join(_told_apart(reference, candidate))}{hint}"
    if found.reason == "nonfinite":
        return "NaN or infinity on one side only"
    if found.reason == "bits":
        return "other bits"
    if not reference.shape and isinstance(reference.value, int):
        return change(reference.value, candidate.value) + _way_out(found)
    if found.rel_l2 is None:
        return "other contents"
    error = f"relative error {'about ' if found.estimated else ''}{short(found.rel_l2)}"
    if (excess := found.excess) is None or excess.measure == "whole":
        return error if found.limit is None else f"{error} (limit {short(found.limit)})"
    value, limit = short(excess.value), f"(limit {short(excess.limit)})"
    if excess.measure == "update":
        return f"its change is off by {value} of its own size {limit}"
    if excess.measure == "scale":
        return f"{error}, of which {value} is a change of scale {limit}"
    row = "one row" if excess.row is None else f"row {list(excess.row)}"
    where = {"row": f"in {row}", "row_scale": f"in the scale of {row}"}
    where["term"] = "in the weight of one term of its sum"
    return f"{error}, but {value} {where.get(excess.measure, 'at the worst element')} {limit}"


def _told_apart(reference: Side, candidate: Side) -> list[str]:
    """Long texts lose their middle, which may be where they differ. Then start near there."""
    shown, texts = (
        [holds(reference), holds(candidate)],
        [str(reference.value), str(candidate.value)],
    )
    if shown[0] != shown[1] or texts[0] == texts[1]:
        return shown
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False))
    start = max(sum(1 for _ in shared) - 10, 0)
    return [f"...{plain(text[start : start + 50])}..." for text in texts]


def _way_out(found: Finding) -> str:
    """An argument such as `use_cache` may differ on purpose and change no number."""
    if found.kind != "input":
        return ""
    pattern = "*" + found.name[found.name.find("input.") :]
    return f" (--ignore {plain(pattern, 60)!r} leaves it out)"


def module_label(culprit: Culprit) -> str:
    """Return the culprit's module with its class."""
    name = culprit.module or culprit.model
    if culprit.module and culprit.model != "model":
        name = f"{culprit.model}: {name}"
    kind = culprit.module_type
    return plain(name, 90) + (f" ({plain(kind, 40)})" if kind and kind != name else "")
