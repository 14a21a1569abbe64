"""The terminal report of `health`, with the answer on its first line."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samerun.core.text import count, plain, short
from samerun.symptoms.lines import can_have_lines
from samerun.symptoms.result import Growth, Health, Symptom

_TITLES = {
    "nonfinite": "NaN or infinity",
    "not_optimized": "not optimized",
    "lost_update": "lost update",
    "no_gradient": "no gradient",
    "spike": "spike",
}
_PHASES = {"forward": "forward pass", "backward": "backward pass", "update": "weight update"}
_OF_WEIGHTS = ("not_optimized", "lost_update", "no_gradient")
_OF_SCRIPT = {"data": "the data given to {}", "loss": "the script's code after {}"}
_SHOWN, _NAMED = 6, 4
_SENTENCE = 600


class Block(NamedTuple):
    """The words for a symptom, or for the same symptom in several modules."""

    symptoms: Sequence[Symptom]
    title: str
    seen: list[str]
    lines: list[str]
    """Lines of source, each with its place."""
    advice: list[str]
    commands: list[str]


def render_health(result: Health) -> str:
    """Return the report that `samerun health` prints."""
    found, lines = blocks(result), [] if result.faults else [headline(result)]
    for severity in ("fault", "note"):
        own = [block for block in found if block.symptoms[0].severity == severity]
        for block in own[:_SHOWN]:
            lines.append(f"{severity.capitalize() if lines else 'FAULT'} {block.title}")
            body = (*block.seen, *(f"  {line}" for line in block.lines), *block.advice)
            lines += (f"  {line}" for line in (*body, *(f"  {c}" for c in block.commands)))
        if rest := sum(len(block.symptoms) for block in own[_SHOWN:]):
            lines.append(f"{count(rest, f'more {severity}')}; --json lists them all.")
    for title, sentences in remarks(result):
        lines += [title, *(f"  {sentence}" for sentence in sentences)]
    return "\n".join([*lines, *filter(None, [totals(result)])])


def headline(result: Health) -> str:
    """Return the answer in one line, which starts with the verdict in capitals."""
    if result.faults:
        return f"FAULT {blocks(result)[0].title}"
    if not result.checked:
        return "INCONCLUSIVE: nothing could be checked"
    ending = ", as far as the run goes" if result.cut_short else ""
    return f"NO FAULT in {count(result.steps, 'step')}{ending}"


def totals(result: Health) -> str:
    """Say how much was looked at, and for what."""
    if not result.checked:
        return ""
    ranks = f" of {result.world_size:,} ranks" if result.world_size > 1 else ""
    skipped = f" A GradScaler skipped {result.skipped_steps:,}." if result.skipped_steps else ""
    return f"Checked {count(result.steps, 'step')}{ranks} for {', '.join(result.checked)}.{skipped}"


def remarks(result: Health) -> Iterator[tuple[str, list[str]]]:
    """Yield a title and sentences for each thing that limits the answer."""
    if result.cut_short:
        output = [plain(line, 300) for line in result.output.splitlines()]
        yield f"The run was cut short: {plain(result.cut_short)}.", output
    kinds: dict[str, list[str]] = {}
    for kind, why in result.not_checked.items():
        kinds.setdefault(why, []).append(kind)
    if kinds:
        yield "Not checked", [f"{', '.join(own)}: {why}." for why, own in kinds.items()]
    if result.not_covered:
        yield "Not covered", [plain(sentence, _SENTENCE) for sentence in result.not_covered]


def blocks(result: Health) -> list[Block]:
    """Word the symptoms, in order. A forgotten backbone is one block, not one for each layer."""
    groups: dict[object, list[Symptom]] = {}
    for s in result.symptoms:
        alike = s.kind, s.severity, s.reason, s.model, s.ranks
        groups.setdefault(alike if s.kind in _OF_WEIGHTS else id(s), []).append(s)
    return [_block(result, group) for group in groups.values()]


def title_of(symptom: Symptom, ranks: str = "", others: int = 0) -> str:
    """Say when, where and what, as in "at step 3, forward pass, in fc (Linear): spike"."""
    more = f" and {count(others, 'more module')}" if others else ""
    what = "overflow" if symptom.reason == "overflow" else _TITLES[symptom.kind]
    return (
        f"at step {symptom.step}{ranks}, {_PHASES[symptom.phase]}, "
        f"in {_place(symptom)}{more}: {what}"
    )


def _block(result: Health, group: list[Symptom]) -> Block:
    # The last module that a cut starves is the one nearest to it.
    first = group[-1] if group[0].reason == "cut" else group[0]
    seen = [plain(first.seen, _SENTENCE), *map(_growth, first.growth)]
    if first.kind in _OF_WEIGHTS:
        names = [name for s in (first, *(s for s in group if s is not first)) for name in s.names]
        seen.insert(0, f"Weights: {_listed(names)}")
    elif first.kind == "spike" and first.steps > 1:
        seen.append(f"It shows in {first.steps:,} steps.")
    lines = [
        f"{plain(line.file, 120)}:{line.line}   {plain(line.text, 160)}".rstrip()
        for line in first.lines
    ]
    advice, commands = [f"Cure: {first.cure}"], list(_commands(result, first))
    advice[:0] = [plain(first.operation, _SENTENCE)] if first.operation else []
    title = title_of(first, _ranks(result, first), len(group) - 1)
    return Block(group, title, seen, lines, advice, commands)


def _commands(result: Health, symptom: Symptom) -> Iterator[str]:
    """Yield the next moves for a fault, as shell commands."""
    if symptom.severity != "fault" or symptom.model is None:
        return
    if result.rerun and not symptom.lines and can_have_lines(symptom):
        words = ["samerun", "health", result.rerun]
        yield f"{plain(shlex.join(words), 2000)}   # names the line"
    if symptom.kept and result.run is not None:
        words = ["samerun", "isolate", result.run, symptom.module, "--step", str(symptom.step)]
        words += ["--call", str(symptom.call)] * bool(symptom.call)
        words += ["--model", symptom.model] * (symptom.model != "model")
        words += ["--rank", str(symptom.rank)] * bool(symptom.rank)
        yield f"{plain(shlex.join([*words, '-o', 'case']), 2000)}   # writes this call out"


def _place(symptom: Symptom) -> str:
    if symptom.model is None:
        return plain(symptom.names[0], 90)
    name = symptom.module or symptom.model
    if symptom.module and symptom.model != "model":
        name = f"{symptom.model}: {name}"
    if symptom.reason in _OF_SCRIPT:
        return _OF_SCRIPT[symptom.reason].format(plain(name, 90))
    kind = symptom.module_type
    call = f", call {symptom.call}" if symptom.call and symptom.kind not in _OF_WEIGHTS else ""
    return plain(name, 90) + (f" ({plain(kind, 40)}{call})" if kind and kind != name else "")


def _ranks(result: Health, symptom: Symptom) -> str:
    if symptom.rank in result.children:
        return f", child process {result.children.index(symptom.rank) + 1}"
    if result.world_size == 1:
        return ""
    if len(symptom.ranks) == result.world_size:
        return ", every rank"
    return f", rank{'s' * (len(symptom.ranks) > 1)} {_listed([*map(str, symptom.ranks)])}"


def _growth(growth: Growth) -> str:
    points = ", ".join(
        f"{short(peak)} {'at' if growth.name else 'in'} {plain(place, 80)}"
        for place, peak in zip(growth.places, growth.peaks, strict=True)
    )
    if growth.name is None:
        return f"The largest magnitude grew along the pass: {points}."
    return f"The largest magnitude in {plain(growth.name, 120)} grew: {points}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(plain(name, 90) for name in names[:_NAMED]) + more
