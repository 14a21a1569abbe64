"""What `samerun show` prints."""

from collections.abc import Container, Iterator

from samerun.core.dtypes import by_name
from samerun.core.entry import Entry
from samerun.core.globs import Globs
from samerun.core.run import Run
from samerun.core.text import count, plain
from samerun.report.setup_text import render_setup
from samerun.report.wording import size

_ENTRIES_SHOWN = 1000


def render_listing(run: Run, steps: Container[int] | None, include: Globs) -> Iterator[str]:
    """Yield a summary, then the entries: those of `steps`, or by default the first thousand."""
    rows: list[str] = []
    entries = full = held = matching = 0
    for number, rank, step in run.iter_steps():
        entries += len(step.entries)
        for entry in step.entries:
            full += entry.full
            held += entry.size * by_name(entry.dtype).itemsize if entry.dtype and entry.full else 0
        listed = [e for e in step.entries if not include or e.name in include]
        listed = listed if steps is None or number in steps else []
        matching += len(listed)
        if listed and (steps is not None or len(rows) < _ENTRIES_SHOWN):
            rows.append(
                f"step {number}"
                + (
                    f", child process {run.children.index(rank) + 1}"
                    if rank in run.children
                    else f", rank {rank}" * (run.world_size > 1)
                )
            )
            rows += _table(listed if steps is not None else listed[:_ENTRIES_SHOWN])
    total = len({number for numbers in run.steps.values() for number in numbers})
    state = "complete" if run.complete else f"cut short, as {run.why_cut_short}"
    yield (
        f"{plain(str(run.path))}: "
        f"{f'{run.world_size} ranks, ' * (run.world_size > 1)}{count(total, 'step')}, "
        f"{count(entries, 'entry', 'entries')}, {plain(state)}"
    )
    yield f"{full:,} in full ({size(held)} with repeats), {entries - full:,} as digests or gaps"
    if run.coverage and run.coverage.dither is not None:
        yield "DITHERED: noise was added at each module, so this run only serves as --noise"
    if run.coverage and run.coverage.ops:
        yield f"operations recorded inside: {plain(' '.join(run.coverage.ops))}"
    yield from (plain(gap, 400) for gap in (run.coverage.gaps if run.coverage else ()))
    if losses := run.losses:
        yield f"loss at backward(): {losses[0][1]:.6g} first, {losses[-1][1]:.6g} last"
    yield from rows
    if (left := matching - sum(row.startswith(" ") for row in rows)) > 0:
        yield f"... and {left:,} more. Choose with --steps and --include."
    if run.unobserved or run.never_called:
        yield "unobserved"
    for name in run.never_called:
        yield f"  {plain(name)}: not called"
    for item in run.unobserved:
        yield f"  {plain(item.name or item.model)}: {item.reason.replace('_', ' ')}"
    if run.setup.tables and steps is None and not include:
        yield "setup"
        yield from (f"  {line}" for line in render_setup(run.setup))


def _table(entries: list[Entry]) -> list[str]:
    several = len({entry.model for entry in entries} - {None}) > 1
    cells = []
    for entry in entries:
        model = f"{entry.model}: " if several and entry.model else ""
        name = plain(model + entry.name) + (f" (call {entry.call})" if entry.call else "")
        shape = f"{entry.dtype}{list(entry.shape)}" if entry.dtype else ""
        if entry.shard and entry.shard.shape != entry.shape:
            shape += f" at {list(entry.shard.offset)} of {list(entry.shard.shape)}"
        cells.append((entry.kind, name, shape, _contents(entry)))
    widths = [min(max(len(row[column]) for row in cells), 70) for column in range(3)]
    return ["  " + "  ".join(map(str.ljust, row, [*widths, 0])).rstrip() for row in cells]


def _contents(entry: Entry) -> str:
    if entry.gap is not None:
        return f"not captured: {plain(entry.gap)}"
    if entry.constant is not None:
        kind, text = entry.constant
        return plain(repr(text) if kind == "str" else text or kind.capitalize(), 80)
    if entry.size == 1 and entry.full:
        return plain(str(entry.source.view(entry).reshape(-1)[0]), 80)
    if entry.digest is None or not entry.size:
        return ""
    digest = entry.digest
    nonfinite = f", {digest.nonfinite:,} not finite" if digest.nonfinite else ""
    return f"{digest.low:.4g} to {digest.high:.4g}{nonfinite}{'' if entry.full else ' (digest)'}"
