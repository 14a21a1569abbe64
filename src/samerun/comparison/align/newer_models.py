"""Meeting a run of the first release, which could not watch Flax, Equinox or ONNX Runtime."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from samerun.core.run import Run, RunView, Step
from samerun.core.text import plain


def as_recorded_with(run: Run, other: Run) -> Run:
    """Return `run` without the models that the recorder of `other` could not have seen."""
    if other.coverage is None and not other.flat and run.coverage and run.coverage.newer_models:
        return _WithoutNewerModels(run, other)
    return run


class _WithoutNewerModels(RunView):
    """The early recorder did not see optax end steps either, so it may have all in one."""

    def __init__(self, run: Run, early: Run) -> None:
        super().__init__(run)
        assert run.coverage is not None
        self._hidden = set(run.coverage.newer_models)
        sentence = f"An earlier samerun could not watch {plain(', '.join(sorted(self._hidden)))}."
        self.coverage = structs.replace(run.coverage, gaps=(sentence, *run.coverage.gaps))
        self._merges = all(steps == [0] for steps in early.steps.values())
        if self._merges:
            self.steps = {rank: steps[:1] for rank, steps in run.steps.items()}

    def read_step(self, rank: int, step: int) -> Step:
        numbers = self.run.steps[rank] if self._merges else [step]
        parts = [self.run.read_step(rank, number) for number in numbers]
        entries = [e for part in parts for e in part.entries if e.model not in self._hidden]
        if len(parts) > 1:
            calls: Counter[object] = Counter()
            for at, entry in enumerate(entries):
                key = entry.kind, entry.model, entry.name
                entries[at] = structs.replace(entry, step=step, position=at, call=calls[key])
                calls[key] += 1
        unobserved = [u for part in parts for u in part.unobserved if u.model not in self._hidden]
        return Step(entries, list(dict.fromkeys(unobserved)), parts[-1].finished)

    def read_stretches(self, rank: int, step: int) -> Iterator[Step]:
        yield self.read_step(rank, step)
