"""The loss and the learning rates, from what a run recorded around its module calls."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from string import ascii_uppercase

from samerun.core.run import Run
from samerun.core.text import count, plain
from samerun.report.charts import MOST_LINES
from samerun.report.run.curves import Curve, Point, curve

SCHEDULE = "schedule"
"""The anchor of the learning rates' chart."""
Weight = tuple[str | None, str]


@dataclass(eq=False)
class Rates:
    """The weights that had the same learning rate at every step, and those rates."""

    optimizer: str
    weights: dict[Weight, None]
    points: list[Point]

    @property
    def varies(self) -> bool:
        """Whether the rate changes during the run."""
        return any(rate != self.points[0][2] for _, _, rate in self.points)


def loss_curve(run: Run, logged: list[list[Point]]) -> Curve | None:
    """Draw what `backward` was called on, unless the script has logged the same."""
    losses = [loss for _, loss in run.losses]
    if not losses or any(losses == [value for _, _, value in points] for points in logged):
        return None
    calls, seen = Counter(step for step, _ in run.losses), Counter[int]()
    points = []
    for step, loss in run.losses:
        points.append((step, seen[step] / calls[step], loss))
        seen[step] += 1
    return curve("Loss at backward()", {"loss": points})


def read_rates(run: Run) -> list[Rates]:
    """Follow the lowest rank's optimizers. Weights stay in one group until their rates part."""
    groups: list[Rates] = []
    group_of: dict[Weight, Rates] = {}
    for step, share, given in _optimizer_steps(run):
        parts: dict[tuple[Rates | None, str, float], list[Weight]] = defaultdict(list)
        for weight, (optimizer, rate) in given.items():
            parts[group_of.get(weight), optimizer, rate].append(weight)
        for (group, optimizer, rate), weights in parts.items():
            if group is None or len(weights) < len(group.weights):
                earlier = group.points.copy() if group else []
                for weight in weights if group else ():
                    del group_of[weight].weights[weight]
                groups.append(group := Rates(optimizer, dict.fromkeys(weights), earlier))
                group_of.update(dict.fromkeys(weights, group))
            group.points.append((step, share, rate))
    order = {weight: at for at, weight in enumerate(group_of)}
    return sorted(groups, key=lambda group: order[next(iter(group.weights))])


def _optimizer_steps(run: Run) -> Iterator[tuple[int, float, dict[Weight, tuple[str, float]]]]:
    """Yield each update's step, its place in that, and each weight's optimizer and rate."""
    rank = min(run.steps, default=0)
    for step in run.steps.get(rank, ()):
        settings = [e for e in run.read_step(rank, step).entries if e.kind == "settings"]
        rates = {text: _rate(text) for text in {e.constant[1] for e in settings if e.constant}}
        calls: dict[int, dict[Weight, tuple[str, float]]] = defaultdict(dict)
        for entry in settings:
            if entry.constant and (rate := rates[entry.constant[1]]):
                calls[entry.call][entry.model, entry.name] = rate
        yield from ((step, call / len(calls), given) for call, given in calls.items())


def _rate(text: str) -> tuple[str, float] | None:
    """Some optimizers have no rate, or find their own."""
    settings = json.loads(text)
    rate = settings.get("lr")
    return (settings["class"], float(rate)) if isinstance(rate, int | float) else None


def rate_curve(groups: list[Rates]) -> Curve | None:
    """Draw the schedule, if there is one. Of many groups, draw some from first to last."""
    if not any(group.varies for group in groups):
        return None
    most = min(len(groups), MOST_LINES)
    places = (round(n * (len(groups) - 1) / max(most - 1, 1)) for n in range(most))
    chosen = {letter: groups[at] for letter, at in zip(ascii_uppercase, places, strict=False)}
    drawn = curve("Learning rate", {letter: group.points for letter, group in chosen.items()})
    lines = [f"{letter}: {_members(group)}" for letter, group in chosen.items() if most > 1]
    lines += [f"{count(len(groups) - most, 'more schedule')} left out"] * (len(groups) > most)
    return replace(drawn, caption="\n".join([drawn.caption, *lines]), anchor=SCHEDULE)


def _members(group: Rates) -> str:
    model, name = next(iter(group.weights))
    first = plain(name if model == "model" else f"{model}: {name}", 60)
    more = f" and {len(group.weights) - 1:,} more" * (len(group.weights) > 1)
    return f"{first}{more} ({plain(group.optimizer, 40)})"
