"""One run, or one description, as the document that the page and the PDF both set."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from samerun.comparison.coverage import left_out_of
from samerun.core.description import ENVIRONMENT, Setup
from samerun.core.dtypes import family
from samerun.core.entry import Entry
from samerun.core.run import Run
from samerun.core.text import count, plain
from samerun.report import charts
from samerun.report.objects import ShownTable, Span, Split, lineages, object_tables
from samerun.report.run.calls import call_tree
from samerun.report.run.curves import Curve, Point, curve
from samerun.report.run.dataflow import LEGEND, MOST_DIAGRAMS, Diagram, diagrams
from samerun.report.run.layers import Layer, described_layers, layer_table
from samerun.report.run.tables import tidied
from samerun.report.run.training import SCHEDULE, Rates, loss_curve, rate_curve, read_rates
from samerun.report.wording import command_line

_MOST_CURVES = 24
_MOST_NUMBERS = 500
_MOST_MODELS = 20
_KINDS = {
    "trainer": "Trainers",
    "model": "Modules",
    "optimizer": "Optimizers",
    "scheduler": "Schedulers",
    "data": "Data",
    "function": "Functions",
    "tensor": "Tensors",
    "other": "Other objects",
}
_ABOUT = {
    "Functions": "Code that the objects above hold, such as a module's forward, a schedule's "
    "formula or a collate function. Each is named by where it is held. A partial is a function "
    "with some arguments fixed.",
}


@dataclass(frozen=True)
class ShownModel:
    """A model's diagrams and layers."""

    name: str
    diagrams: list[Diagram]
    layers: list[Layer]


@dataclass
class Overview:
    """All of its text is printable, and of bounded length."""

    title: str
    facts: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_recorded: list[str] = field(default_factory=list)
    training: list[Curve] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    models: list[ShownModel] = field(default_factory=list)
    lineages: list[list[Split]] = field(default_factory=list)
    groups: list[tuple[str, list[ShownTable]]] = field(default_factory=list)
    environment: ShownTable | None = None
    legend: str = LEGEND
    about: dict[str, str] = field(default_factory=_ABOUT.copy)
    """What a group of objects is, by its title."""


class _Contents:
    """What one pass over a run's steps finds."""

    def __init__(self, run: Run | None) -> None:
        self.entries = 0
        self.unlisted = False
        self.numbers: dict[str, dict[int, list[Point]]] = {}
        """By name and rank."""
        self.models: dict[str, list[Entry]] = {}
        """Each model's entries in the first step that has any."""
        for step, rank, contents in run.iter_steps() if run else ():
            self.entries += len(contents.entries)
            fresh = defaultdict(list)
            numbers = [entry for entry in contents.entries if _is_number(entry)]
            calls = Counter(entry.name for entry in numbers)
            for entry in numbers:
                if entry.name in self.numbers or len(self.numbers) < _MOST_NUMBERS:
                    point = step, entry.call / calls[entry.name], float(entry.array().item())
                    self.numbers.setdefault(entry.name, {}).setdefault(rank, []).append(point)
                else:
                    self.unlisted = True
            for entry in contents.entries:
                if entry.model is not None and entry.model not in self.models:
                    fresh[entry.model].append(entry)
            self.models |= fresh


def overview(subject: Run | Setup) -> Overview:
    """Read a run, a step at a time, or take a description as it is."""
    run, setup = (None, subject) if isinstance(subject, Setup) else (subject, subject.setup)
    setup, contents, rates = tidied(setup), _Contents(run), read_rates(run) if run else []
    result = Overview(plain(str(run.path) if run else ", ".join(setup.roots), 120) or "Nothing")
    if run is not None:
        _add_run(result, run, contents)
        _add_curves(result, run, contents, rates)
    _add_models(result, setup, contents)
    result.lineages = lineages(setup)
    groups = defaultdict(list)
    for table in object_tables(setup):
        if run is not None and table.id == ENVIRONMENT:
            result.environment = table
        else:
            groups[table.kind].append(table)
        if table.kind == "optimizer":
            _point_to_schedule(table, rates)
    result.groups = [(title, groups[kind]) for kind, title in _KINDS.items() if kind in groups]
    result.facts.append(("Objects", f"{sum(map(len, groups.values())):,}"))
    return result


def _point_to_schedule(table: ShownTable, rates: list[Rates]) -> None:
    """Under warm-up, the rate that an optimizer's table holds is 0, and is not the run's rate."""
    rows = dict(table.rows)
    own = (one for one in rates if one.optimizer == table.type.rpartition(".")[2])
    if "lr" in rows and any(one.varies for one in own):
        rows["lr"] += [Span(" at first, and then "), Span("its schedule", SCHEDULE)]
    elif "lr" in rows and "initial_lr" in rows:
        rows["lr"] += [Span(" when first seen; a scheduler sets it from initial_lr")]


def _is_number(entry: Entry) -> bool:
    single = entry.kind == "value" and entry.size == 1 and entry.full
    return single and family(entry.dtype or "") in ("float", "integer")


def _add_run(result: Overview, run: Run, contents: _Contents) -> None:
    steps = sorted({step for steps in run.steps.values() for step in steps})
    span = f", from {steps[0]:,} to {steps[-1]:,}" if steps and steps[0] else ""
    reason = run.why_cut_short or ""
    result.facts += [("Command", command_line(run.command))] if run.command else []
    result.facts += [
        ("State", "complete" if run.complete else f"cut short: {plain(reason)}"),
        ("Steps", f"{len(steps):,}{span}"),
        *[("Ranks", f"{len(run.steps):,}")] * (len(run.steps) > 1),
        ("Entries", f"{contents.entries:,}"),
    ]
    if run.coverage and run.coverage.dither is not None:
        result.facts.append(
            ("Dithered", "noise was added at each module; it only serves as --noise")
        )
    if run.coverage:
        result.not_recorded = [plain(line, 400) for line in left_out_of(run.coverage)]


def _add_curves(result: Overview, run: Run, contents: _Contents, rates: list[Rates]) -> None:
    logged = [points for ranks in contents.numbers.values() for points in ranks.values()]
    result.training = [*filter(None, [loss_curve(run, logged), rate_curve(rates)])]
    if rates and not any(one.varies for one in rates):
        fixed = dict.fromkeys(f"{one.points[0][2]:.5g}" for one in rates)
        result.facts.append(("Learning rate", plain(", ".join(fixed))))
    if any(len(steps) > 1 for steps in run.steps.values()) and not (logged or run.losses):
        result.notes.append(
            "There is no loss curve: no call of torch's backward() was recorded, and no number "
            "was logged with samerun.log()."
        )
    room = _MOST_CURVES
    for name, ranks in contents.numbers.items():
        lines = {f"rank {rank}": ranks[rank] for rank in sorted(ranks)}
        result.curves.append(curve(name, lines, drawn=room > 0))
        room -= result.curves[-1].svg is not None
    if not contents.entries:
        result.notes.append("The run holds no entries.")
    if not room:
        result.notes.append(f"At most {_MOST_CURVES} logged numbers get a chart.")
    if contents.unlisted:
        result.notes.append(f"Only the first {_MOST_NUMBERS} logged numbers are listed.")
    if len(run.steps) > charts.MOST_LINES and result.curves:
        result.notes.append(f"Charts show the first {charts.MOST_LINES} ranks.")


def _add_models(result: Overview, setup: Setup, contents: _Contents) -> None:
    described = described_layers(setup)
    names = list(dict.fromkeys([*contents.models, *described]))
    for name in names[:_MOST_MODELS]:
        entries = contents.models.get(name, [])
        roots = call_tree(entries)
        weights = [entry for entry in entries if entry.kind == "parameter"]
        layers, drawn = (
            layer_table(name, described.get(name, {}), roots, weights),
            diagrams(name, roots),
        )
        result.models.append(ShownModel(plain(name), drawn[:MOST_DIAGRAMS], layers))
        if layers and layers[0].parameters:
            result.facts.append((f"Parameters of {plain(name, 40)}", f"{layers[0].parameters:,}"))
        if len(drawn) > MOST_DIAGRAMS:
            left = count(len(drawn) - MOST_DIAGRAMS, "more kind", "more kinds")
            result.notes.append(f"{plain(name)} has {left} of block than are drawn.")
    if len(names) > _MOST_MODELS:
        result.notes.append(f"Layers are listed for {_MOST_MODELS} of {len(names):,} models.")
