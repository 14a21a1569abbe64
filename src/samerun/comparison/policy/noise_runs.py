"""Widening a limit to what noise runs show that rounding does at the same place."""

from collections.abc import Sequence

from samerun.comparison.align.alignment import REBUILT
from samerun.comparison.align.entries import Identity, identity
from samerun.comparison.measure.errors import Bounds
from samerun.comparison.measure.measurement import Figures
from samerun.comparison.measure.pair import measure
from samerun.comparison.policy.limits import LIMITS, Limit
from samerun.core.entry import Entry
from samerun.core.run import Run


class NoiseRuns:
    """Reads the noise runs a step at a time, and only where an entry is over its limit."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self._loaded: tuple[int, int] | None = None
        self._steps: list[dict[Identity, Entry]] = []

    def distances(self, r: Entry, c: Entry) -> list[tuple[Figures, Figures]]:
        """Return each noise run's distance from the reference's entry and from the candidate's."""
        if r.file == REBUILT:  # the noise run's tensor has other rows
            return []
        if self._loaded != (r.rank, r.step):
            self._loaded = r.rank, r.step
            steps = (n.read_step(r.rank, r.step) for n in self.runs if n.has_step(r.rank, r.step))
            self._steps = [{identity(e): e for e in step.entries} for step in steps]
        found = []
        for entry in filter(None, (step.get(identity(r)) for step in self._steps)):
            one, other = (measure(side, entry, Bounds()) for side in (r, c))
            one, other = (m and (m.unmasked or m) for m in (one, other))
            if one and other and one.figures and other.figures and one.reason != "nonfinite":
                found.append((one.figures, other.figures))
        return found

    def widened(self, r: Entry, c: Entry, limit: Limit) -> Limit:
        """Return the limit with room for a few times the noise that was measured.

        Two roundings are independent, so a noise run lies as far from the candidate as from the
        reference. One that lies nearer shares the candidate's fault, and counts only that much.
        """
        distances = self.distances(r, c)

        def room(name: str, most: float) -> float:
            sizes = (min(abs(getattr(side, name)) for side in both) for both in distances)
            noise = LIMITS.over_noise * max(sizes, default=0.0)
            if name == "whole" and distances and limit.natural > distances[0][0].norm:
                noise *= distances[0][0].norm / limit.natural
            return max(most, min(noise, LIMITS.most_widening * most))

        names = ("whole", "row", "element", "scale", "row_scale")
        return limit._replace(**{name: room(name, getattr(limit, name)) for name in names})
